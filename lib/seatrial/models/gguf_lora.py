"""A LoRA adapter as llama.cpp's GGUF."""

import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors import safe_open

from seatrial.base.errors import BadInput
from seatrial.base.files import read_json
from seatrial.models.adapter_folder import WEIGHTS, AdapterFolder
from seatrial.models.gguf_header import gguf_header
from seatrial.models.gguf_writer import interleave_rotary

# llama.cpp's name for each model type. Its converter fuses or reorders the weights of other types in their own ways.
ARCHITECTURES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3")}
ARCHITECTURES |= {"mistral": "llama", "gemma3_text": "gemma3"}
TARGETS = {
    **{f"self_attn.{side}_proj": f"attn_{side}" for side in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{side}_proj": f"ffn_{side}" for side in ("gate", "up", "down")},
}
TENSOR = re.compile(r"base_model\.model\.(?:model\.|language_model\.)+layers\.(\d+)\.(.+)\.lora_([AB])\.weight")


def write_lora(adapter: AdapterFolder, base: Path, out: Path) -> None:
    """Write the adapter as GGUF. `base` is the model's GGUF file, or its Hugging Face folder."""
    architecture, heads = _attention(base)
    rotary = heads if architecture == "llama" else {}
    writer = gguf.GGUFWriter(out, architecture, use_temp_file=False)
    try:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        # llama.cpp scales by alpha / rank, and rank-stabilized LoRA by alpha / sqrt(rank).
        alpha = adapter.config["lora_alpha"] * (math.sqrt(adapter.rank) if adapter.config.get("use_rslora") else 1)
        writer.add_float32("adapter.lora.alpha", alpha)
        file: Any = safe_open(adapter.path / WEIGHTS, framework="numpy")
        for name in file.keys():  # noqa: SIM118  (not a dict)
            match = TENSOR.fullmatch(name)
            if match is None or match[2] not in TARGETS:
                raise BadInput(f"{adapter.path}: Seatrial cannot convert {name} to GGUF. Serve it on vLLM.")
            layer, target, side = match[1], TARGETS[match[2]], match[3].lower()
            tensor = file.get_tensor(name).astype(np.float32)
            if side == "b" and target in rotary:
                if len(tensor) % (2 * rotary[target]):
                    raise BadInput(f"{adapter.path}: {name} does not fit {base.name}. Is that its base?")
                tensor = interleave_rotary(tensor, rotary[target])
            writer.add_tensor(f"blk.{layer}.{target}.weight.lora_{side}", tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _attention(base: Path) -> tuple[str, dict[str, int]]:
    if base.is_dir():
        config = read_json(base / "config.json", 16)
        name, text = config.get("model_type"), config.get("text_config") or config
        heads, kv_heads = text.get("num_attention_heads"), text.get("num_key_value_heads")
    else:
        try:
            with base.open("rb") as file:
                header = gguf_header(file)
        except (OSError, ValueError):
            raise BadInput(f"{base}: neither a model's folder nor a GGUF file.") from None
        name = header.get("general.architecture")
        heads, kv_heads = (header.get(f"{name}.attention.head_count{end}") for end in ("", "_kv"))
    if name not in ARCHITECTURES or not isinstance(heads, int):
        raise BadInput(f"Seatrial writes GGUF adapters for Llama, Qwen and Gemma, not {name}. Serve it on vLLM.")
    return ARCHITECTURES[name], {"attn_q": heads, "attn_k": kv_heads or heads}
