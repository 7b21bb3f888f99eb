"""What a model keeps for each request, read from its config.json or its GGUF header."""

import io
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from seatrial.base.errors import BadInput
from seatrial.base.files import read_text

STATE_BYTES = 4  # recurrent states are float32 unless an engine is told otherwise
# Where every Nth layer has full attention and the rest a sliding window, but the model's files do not say so.
IMPLIED_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "gpt-oss": 2, "cohere2": 4}


@dataclass(frozen=True)
class Geometry:
    """A model's cache sizes in values, so that the cache's type can multiply them."""

    full_values: int = 0  # a token, over the layers that keep every token
    sliding_values: int = 0  # a token, over those that keep only a window
    window: int = 0
    state_bytes: int = 0  # a request, over Mamba and linear-attention layers
    is_latent: bool = False
    max_context: int | None = field(default=None, compare=False)

    @property
    def why_estimated(self) -> str:
        return "" if self.is_plain else "engines pad and group such layers"

    def on_one_gpu(self, tensor_parallel: int, pipeline_parallel: int = 1) -> "Geometry":
        return replace(self, full_values=self.full_values // (tensor_parallel * pipeline_parallel))

    @property
    def is_plain(self) -> bool:
        """Whether engines are known to allocate exactly this. They pad and group the other kinds."""
        return self.full_values > 0 and not (self.sliding_values or self.state_bytes or self.is_latent)

    def request_bytes(self, value_bytes: float, context: int, batch_tokens: int) -> tuple[int, int]:
        """Return the bytes for each token, and the fixed bytes of one request."""
        kept = min(self.window + batch_tokens, context)  # a window also holds the batch in progress
        return round(self.full_values * value_bytes), round(self.sliding_values * value_bytes * kept) + self.state_bytes


def read_geometry(model: Path) -> Geometry | None:
    """Read a checkpoint's folder or a GGUF file. Return None if it is missing or not understood."""
    try:
        if model.is_dir():
            return from_config(json.loads(read_text(model / "config.json", limit_mib=16)))
        with model.open("rb") as file:
            return from_gguf(gguf_header(file))
    except (OSError, BadInput, ValueError, LookupError, TypeError, ArithmeticError, struct.error):
        return None


def geometry_of(config_or_header: Mapping[str, Any]) -> Geometry | None:
    try:
        return (from_gguf if "general.architecture" in config_or_header else from_config)(config_or_header)
    except (ValueError, LookupError, TypeError, ArithmeticError):
        return None


def max_context(config: Mapping[str, Any]) -> int | None:
    return config.get("max_position_embeddings")


def from_config(config: Mapping[str, Any]) -> Geometry:
    config = config.get("text_config") or config.get("llm_config") or config
    if any("Bert" in name for name in config.get("architectures") or []):
        return Geometry()  # an encoder keeps nothing
    kinds = _layer_kinds(config)
    kinds = kinds[: len(kinds) - (config.get("num_kv_shared_layers") or 0)]
    heads = config.get("num_attention_heads") or 1
    if rank := config.get("kv_lora_rank"):  # MLA keeps one latent vector, shared by K, V and all heads
        values = rank + config["qk_rope_head_dim"]
    else:
        head_dim = config.get("head_dim") or config.get("attention_head_dim") or config["hidden_size"] // heads
        values = 2 * (config.get("num_key_value_heads") or heads) * head_dim
    return Geometry(
        full_values=values * kinds.count("full"),
        sliding_values=values * kinds.count("sliding"),
        window=config.get("sliding_window") or config.get("attention_chunk_size") or 0,
        state_bytes=kinds.count("recurrent") * _state_values(config) * STATE_BYTES if "recurrent" in kinds else 0,
        is_latent=bool(rank),
    )


def _layer_kinds(config: Mapping[str, Any]) -> list[str]:
    names = {"*": "full", "attention": "full", "full_attention": "full"}
    names |= {"sliding_attention": "sliding", "chunked_attention": "sliding"}
    names |= {"M": "recurrent", "mamba": "recurrent", "linear_attention": "recurrent"}
    if listed := config.get("hybrid_override_pattern") or config.get("layer_types") or config.get("layers_block_type"):
        return [names.get(kind, "other") for kind in listed]
    layers = range(config["num_hidden_layers"])
    if period := config.get("attn_layer_period"):
        return ["full" if i % period == config.get("attn_layer_offset", 0) else "recurrent" for i in layers]
    if period := config.get("full_attention_interval"):
        return ["recurrent" if (i + 1) % period else "full" for i in layers]
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return ["full"] * len(layers)
    period = config.get("sliding_window_pattern") or IMPLIED_PERIODS.get(config.get("model_type", ""))
    return ["sliding" if not period or (i + 1) % period else "full" for i in layers]


def _state_values(config: Mapping[str, Any]) -> int:
    """Count the values of one recurrent layer's state, with its convolution's history."""

    def first(*keys: str, default: int = 0) -> int:
        return int(next((config[key] for key in keys if config.get(key)), default))

    if heads := first("linear_num_value_heads"):  # gated delta net
        key_dim, values = first("linear_key_head_dim"), heads * first("linear_value_head_dim")
        conv_width = 2 * first("linear_num_key_heads") * key_dim + values
        return values * key_dim + (first("linear_conv_kernel_dim", default=4) - 1) * conv_width
    inner = first("mamba_num_heads", "mamba_n_heads") * first("mamba_head_dim", "mamba_d_head")
    inner = inner or first("mamba_expand", "expand", default=2) * first("hidden_size")
    size = first("ssm_state_size", "mamba_d_state", "state_size")
    conv_width = inner + 2 * first("n_groups", "mamba_n_groups") * size
    return inner * size + (first("conv_kernel", "mamba_d_conv", default=4) - 1) * conv_width


def from_gguf(header: Mapping[str, Any]) -> Geometry:
    arch = header["general.architecture"]
    own = {key.removeprefix(f"{arch}."): value for key, value in header.items()}
    if own.get("attention.causal") is False:
        return Geometry()
    count = own["block_count"]

    def by_layer(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * count

    heads = max(by_layer(own.get("attention.head_count", 0))) or 1
    kv_heads = by_layer(own.get("attention.head_count_kv", own.get("attention.head_count", 0)))
    if period := own.get("full_attention_interval"):
        kv_heads = [0 if (i + 1) % period else count_kv for i, count_kv in enumerate(kv_heads)]
    key_dim = own.get("attention.key_length") or own["embedding_length"] // heads
    values = [count_kv * (key_dim + own.get("attention.value_length", key_dim)) for count_kv in kv_heads]
    if rank := own.get("attention.kv_lora_rank"):
        values = [size and rank + own["rope.dimension_count"] for size in values]
    window = own.get("attention.sliding_window", 0)
    pattern = own.get("attention.sliding_window_pattern") or IMPLIED_PERIODS.get(arch, 1)
    slides = pattern if isinstance(pattern, list) else [(i + 1) % pattern for i in range(count)]
    sliding = sum(size for size, does in zip(values, slides, strict=True) if does and window)
    # Nemotron-H also has layers with neither attention nor a state. They alone list a feed-forward width.
    widths = own.get("feed_forward_length")
    others = sum(map(bool, widths)) if isinstance(widths, list) and arch.startswith("nemotron_h") else 0
    inner, size = own.get("ssm.inner_size", 0), own.get("ssm.state_size", 0)
    state = inner * size + (own.get("ssm.conv_kernel", 1) - 1) * (inner + 2 * own.get("ssm.group_count", 0) * size)
    return Geometry(
        sum(values) - sliding, sliding, window, (values.count(0) - others) * state * STATE_BYTES, bool(rank)
    )


def gguf_header(file: BinaryIO) -> dict[str, Any]:
    """Read a GGUF file's keys, up to its tokenizer. The gguf library would take seconds to read every token."""
    formats = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}

    def number(code: str) -> Any:
        return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]

    def value(kind: int) -> Any:
        if kind in formats:
            return number(formats[kind])
        inner, length = number("I") if kind == 9 else None, number("Q")
        if length > 2**24 or inner == 9:
            raise ValueError("not a GGUF header")
        return file.read(length).decode(errors="replace") if inner is None else [value(inner) for _ in range(length)]

    if file.read(4) != b"GGUF":
        raise ValueError("not a GGUF file")
    file.seek(12, io.SEEK_CUR)  # its version and its number of tensors
    header: dict[str, Any] = {}
    for _ in range(number("Q")):
        key = value(8)
        if key == "tokenizer.ggml.tokens" and f"{header.get('general.architecture')}.block_count" in header:
            break
        header[key] = value(number("I"))
    return header
