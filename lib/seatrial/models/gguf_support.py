"""Which checkpoints the GGUF writer converts correctly, told from their small files alone.

llama.cpp loads a wrong conversion without complaint and then answers a little worse. So whatever is not known for
certain, an architecture, a RoPE setting, an activation, a pooling or a tokenizer, is refused.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import read_json_value
from seatrial.models.checkpoint import INDEX

REMEDY = "Name a GGUF repository or a .gguf file as the lane's model instead."
LLAMA, BERT = "LlamaForCausalLM", "BertModel"
# llama.cpp has one activation for each architecture, and computes GELU by its tanh approximation.
ACTIVATIONS = {LLAMA: ("silu", "swish"), BERT: ("gelu", "gelu_new", "gelu_pytorch_tanh")}
POOLINGS = {"mean_tokens": "mean", "mean": "mean", "cls_token": "cls", "cls": "cls"}
SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")


@dataclass(frozen=True)
class CheckpointFiles:
    """A checkpoint in a folder or on the hub."""

    name: str
    names: Collection[str]
    read_json: Callable[[str], Any]

    @classmethod
    def in_folder(cls, folder: Path) -> CheckpointFiles:
        files = [*folder.glob("*"), *folder.glob("*/config.json")]
        names = {str(file.relative_to(folder)) for file in files if file.is_file()}
        return cls(str(folder), names, lambda name: read_json_value(folder / name, limit_mib=256))

    def required(self, name: str) -> Any:
        if name not in self.names:
            raise BadInput(f"{self.name}: not a whole checkpoint, since {name} is missing.")
        return self.read_json(name)


def require_convertible(files: CheckpointFiles) -> None:
    """Raise BadInput, with the reason, unless the checkpoint would be converted correctly."""
    try:
        config = files.required("config.json")
        kind = architecture(config)
        weight_files(files)
        if (activation := config.get("hidden_act", ACTIVATIONS[kind][0])) not in ACTIVATIONS[kind]:
            raise _refusal(f"a {kind} whose hidden_act is {activation!r}, since llama.cpp runs {ACTIVATIONS[kind][0]}")
        (_check_llama if kind == LLAMA else _check_bert)(files, config)
    except (AttributeError, TypeError, LookupError) as error:
        raise BadInput(
            f"{files.name}: its JSON files are not a checkpoint's ({type(error).__name__}: {error})."
        ) from None


def architecture(config: dict[str, Any]) -> str:
    name: str = (config.get("architectures") or ["an unnamed architecture"])[0]
    if name not in ACTIVATIONS:
        raise BadInput(f"Seatrial converts {' and '.join(ACTIVATIONS)} to GGUF, not {name}. {REMEDY}")
    ropes = _rope_tables(config)
    is_scaled = any(rope.get(key, "default") != "default" for rope in ropes for key in ("rope_type", "type"))
    if is_scaled or "quantization_config" in config:
        raise _refusal("a model with scaled RoPE or quantized weights")
    return name


def weight_files(files: CheckpointFiles) -> list[str]:
    """Return the safetensors files that make up the model. All of them must be there."""
    shards = sorted(name for name in files.names if SHARD.fullmatch(name))
    if "model.safetensors" in files.names and not (shards and INDEX in files.names):
        return ["model.safetensors"]
    if INDEX in files.names:
        shards = sorted(set(files.read_json(INDEX)["weight_map"].values()))
    counts = {int(found[1]) for name in shards if (found := SHARD.fullmatch(name))}
    missing = next((name for name in shards if name not in files.names), None)
    if missing or not shards or counts - {len(shards)}:
        what = missing or ("a shard of its weights" if shards else "model.safetensors")
        raise BadInput(f"{files.name}: not a whole checkpoint, since {what} is missing.")
    return shards


def rope_theta(config: dict[str, Any]) -> float:
    found = {table["rope_theta"] for table in (*_rope_tables(config), config) if table.get("rope_theta")}
    if len(found) != 1 or not isinstance(theta := found.pop(), int | float) or not 0 < theta < math.inf:
        raise BadInput(f"Seatrial does not guess rope_theta, and config.json does not give one value for it. {REMEDY}")
    return float(theta)


def pooling(files: CheckpointFiles) -> str:
    """Return `mean` or `cls`, if that and a normalization are all that follow the encoder."""
    folders = ["1_Pooling"]
    if "modules.json" in files.names:
        modules = [(module["type"].rpartition(".")[2], module["path"]) for module in files.read_json("modules.json")]
        if extra := [kind for kind, _ in modules if kind not in ("Transformer", "Pooling", "Normalize")]:
            raise _refusal(f"an embedder with a {extra[0]} layer in modules.json")
        folders = [path for kind, path in modules if kind == "Pooling"]
    name = f"{folders[0]}/config.json" if len(folders) == 1 else ""
    settings = files.read_json(name) if name in files.names else {}
    modes = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    named = settings.get("pooling_mode") or modes
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise _refusal(
            f"an embedder unless its pooling is mean or CLS alone, and this has {', '.join(modes) or 'none'}"
        )
    return POOLINGS[modes[0]]


def _check_llama(files: CheckpointFiles, config: dict[str, Any]) -> None:
    rope_theta(config)
    if any(table.get("partial_rotary_factor", 1) != 1 for table in (*_rope_tables(config), config)):
        raise _refusal("a model that rotates only a part of each head")
    tokenizer = files.required("tokenizer.json")
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != ["Digits", "ByteLevel"] or tokenizer.get("normalizer"):
        raise BadInput(f"Seatrial converts the SmolLM tokenizer, and this model has another. {REMEDY}")


def _check_bert(files: CheckpointFiles, config: dict[str, Any]) -> None:
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder"):
        raise _refusal("a BERT with relative positions or causal attention")
    pooling(files)
    if not (files.required("tokenizer.json").get("normalizer") or {}).get("lowercase"):
        raise _refusal("a cased BERT, since llama.cpp's WordPiece always lowers the case")


def _rope_tables(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config[key] for key in ("rope_scaling", "rope_parameters") if config.get(key)]


def _refusal(what: str) -> BadInput:
    return BadInput(f"Seatrial does not convert {what}. {REMEDY}")
