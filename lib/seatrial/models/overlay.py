"""An overlay: a checkpoint of links to a model's files, plus the fp8 cache scales where stock vLLM looks for them."""

import copy
import json
import math
import os
import re
import shutil
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import MIB, read_json, write_json, write_whole
from seatrial.models.checkpoint import CACHE_SCALE, INDEX, Checkpoint, Tensor
from seatrial.models.scales import FILE, Scales

SCALES_SHARD = "model-kv-scales.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"
OTHER_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|gguf|index\.json)|params\.json")  # vLLM might prefer them
ATTENTION = re.compile(r"((?:.*\.)?layers\.(\d+)\.(?:self_attn|mixer))\.(?:k|qkv)_proj\.")
OTHER_TOWERS = re.compile(r"vision|visual|audio|mtp|encoder")
# vLLM 0.32's source hands these their quantization config. Others, such as lfm2 and jamba, drop scales in silence.
LOADS_SCALES = re.compile(
    r"llama4?|mistral|mixtral|phi3|phimoe|qwen[23](_5)?(_moe|_next)?|gemma[234]?|nemotron(_h)?|granite(moe(hybrid)?)?"
    r"|glm4(_moe)?|cohere2?|exaone4?|gpt_oss|olmoe|minimax_m2|apertus|stablelm|ernie4_5_moe|falcon_h1"
)
SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


def attention_modules(checkpoint: Checkpoint) -> dict[int, str]:
    """Return the name of each attention module of the language model, by layer."""
    matches = (ATTENTION.match(name) for name in checkpoint.tensors if not OTHER_TOWERS.search(name))
    return {int(match[2]): match[1] for match in matches if match}


def vllm_layer_names(checkpoint: Checkpoint, scales: Scales) -> dict[int, str]:
    modules, names = attention_modules(checkpoint), {}
    for number in scales.layers:
        module = re.sub(r"^backbone\.", "model.", modules.get(number, f"model.layers.{number}.self_attn"))
        names[number] = re.sub(r"^model\.language_model\.", "language_model.model.", module) + ".attn"
    return names


def scale_tensors(checkpoint: Checkpoint, scales: Scales) -> dict[str, float]:
    modules = attention_modules(checkpoint)
    if checkpoint.text_config.get("kv_lora_rank"):
        raise BadInput(f"{checkpoint.name}: vLLM caches its latent vectors (MLA), which these scales do not describe.")
    if unknown := scales.layers.keys() - modules.keys():
        raise BadInput(
            f"{checkpoint.name}: layer {min(unknown)} has no k_proj, so vLLM's name for its scale is unknown."
        )
    tensors = {}
    for (number, side), measured in scales.sides().items():
        module = f"{modules[number]}.{side}_proj" if modules[number].endswith(".mixer") else modules[number]
        tensors[f"{module}.{side}_scale"] = measured.fp8_scale
    return tensors


def doubt(checkpoint: Checkpoint) -> str | None:
    kind = str(checkpoint.text_config.get("model_type")).removesuffix("_text")
    return None if LOADS_SCALES.fullmatch(kind) else f"vLLM is not known to load cache scales for {kind} models"


def merged_configs(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Return the config files that declare the scales, by name. vLLM reads no scales without that."""
    config = copy.deepcopy(checkpoint.config)
    files = {"config.json": config}
    if (checkpoint.folder / MODELOPT_CONFIG).exists():
        files[MODELOPT_CONFIG] = read_json(checkpoint.folder / MODELOPT_CONFIG, 16)
        _announce(files[MODELOPT_CONFIG], "modelopt", checkpoint.name)
    found = [table.get("quantization_config") for table in (config, config.get("text_config") or {})]
    if existing := next(filter(None, [*found, config.get("compression_config")]), None):
        _announce(existing, str(existing.get("quant_method", "modelopt")), checkpoint.name)
    elif MODELOPT_CONFIG not in files:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "quantization_status": "frozen",
            "config_groups": {},
            "ignore": [],
            "kv_cache_scheme": SCHEME,
        }
    return files


def require_match(checkpoint: Checkpoint, scales: Scales) -> None:
    if scales.fingerprint != checkpoint.fingerprint:
        raise BadInput(
            f"the scales are for {scales.model} (weights {scales.fingerprint}), and this is {checkpoint.name} "
            f"(weights {checkpoint.fingerprint}). Run `seatrial calibrate` on this model."
        )


def write_overlay(checkpoint: Checkpoint, scales: Scales, folder: Path) -> None:
    """Write the overlay in a draft folder, and rename it into place."""
    require_match(checkpoint, scales)
    tensors, configs = scale_tensors(checkpoint, scales), merged_configs(checkpoint)
    draft = folder.with_name(f".{folder.name}.{os.getpid()}.part")
    draft.mkdir(parents=True)
    try:
        places = _lay_weights(checkpoint, draft) | dict.fromkeys(tensors, SCALES_SHARD)
        _write_scales_shard(tensors, draft / SCALES_SHARD)
        for name, content in {**configs, INDEX: {"metadata": {}, "weight_map": places}}.items():
            write_json(draft / name, content)
        write_whole(draft / FILE, scales.model_dump_json())
        for path in checkpoint.folder.iterdir():
            if path.is_file() and not (OTHER_WEIGHTS.fullmatch(path.name) or (draft / path.name).exists()):
                (draft / path.name).symlink_to(path)
        remove_overlay(folder)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def foreign_files(folder: Path) -> list[Path]:
    """List the files that `write_overlay` did not put there, and would delete."""
    if folder.is_symlink() or (folder.exists() and not (folder / FILE).exists()):
        return [folder]
    ours = ("config.json", MODELOPT_CONFIG, INDEX, FILE)
    others = (path for path in folder.glob("*") if path.name not in ours)
    return [path for path in others if not (path.is_symlink() or path.suffix == ".safetensors")]


def remove_overlay(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)  # it does not follow the links


def verify_overlay(folder: Path, scales: Scales) -> None:
    """Verify that the links lead to the weights that were measured, and that it holds and declares these scales."""
    overlay = Checkpoint("the overlay's model", folder)
    require_match(overlay, scales)
    for name, scale in scale_tensors(overlay, scales).items():
        if name not in overlay.tensors or overlay.tensors[name].read(8) != struct.pack("<f", scale):
            raise BadInput(f"{folder}: {name} is not the scale that was measured.")
    if any(read_json(folder / name, 16) != content for name, content in merged_configs(overlay).items()):
        raise BadInput(f"{folder}: its config does not declare the scales, so vLLM would not load them.")


def _announce(quantization: dict[str, Any], method: str, model: str) -> None:
    if isinstance(quantization.get("quantization"), dict):  # ModelOpt's older form
        quantization["quantization"]["kv_cache_quant_algo"] = "FP8"
    elif method.replace("_", "-") == "compressed-tensors" or method.startswith("modelopt"):
        quantization["kv_cache_scheme"] = SCHEME
    elif method != "fp8":  # which always looks for them
        raise BadInput(f"{model}: vLLM loads no cache scales beside {method} weights. Use a compressed-tensors copy.")


def _lay_weights(checkpoint: Checkpoint, folder: Path) -> dict[str, str]:
    """Link each shard. One with older scales is copied without them, since vLLM may load shards in any order."""
    places: dict[str, str] = {}
    for file in sorted({tensor.file for tensor in checkpoint.tensors.values()}):
        held = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.file == file}
        kept = {name: tensor for name, tensor in held.items() if not _is_superseded(name, tensor)}
        if len(kept) == len(held):
            (folder / file.name).symlink_to(file)
        elif kept:
            _copy_tensors(kept, folder / file.name)
        places |= dict.fromkeys(kept, file.name)
    return places


def _is_superseded(name: str, tensor: Tensor) -> bool:
    match = CACHE_SCALE.search(name)
    return bool(match and (match[1] != "q" or math.prod(tensor.shape) > 1))


def _copy_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Copy tensors as bytes, in pieces: a shard may be larger than the free memory, and of types that numpy lacks."""
    ordered, entries, end = sorted(tensors.items(), key=lambda item: item[1].start), {}, 0
    for name, tensor in ordered:
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end := end + tensor.size]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as target, ordered[0][1].file.open("rb") as source:
        target.write(struct.pack("<Q", len(header)) + header)
        for _, tensor in ordered:
            source.seek(tensor.start)
            for done in range(0, tensor.size, 16 * MIB):
                target.write(source.read(min(16 * MIB, tensor.size - done)))
        os.fsync(target)


def _write_scales_shard(tensors: Mapping[str, float], path: Path) -> None:
    import numpy as np
    from safetensors.numpy import save

    arrays = {name: np.array([scale], np.float32) for name, scale in tensors.items()}
    write_whole(path, save(arrays, metadata={"format": "pt"}))
