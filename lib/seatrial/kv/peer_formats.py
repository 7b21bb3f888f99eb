"""The cache formats that a user could pick instead. They need no calibration: each token has scales of its own."""

from dataclasses import dataclass

import gguf
import torch

from seatrial.kv.formats import CacheFormat, rotate
from seatrial.kv.tap import Place

LLAMACPP_TYPES = ("q8_0", "q5_1", "q4_0")
LLAMACPP_BLOCK = 32  # values that share a scale
LLAMACPP_ROTATION = 64  # points of its Hadamard transform


@dataclass(frozen=True)
class Int8:
    """One float32 scale for each token and head, as in vLLM's `int8_per_token_head`."""

    bits: float

    def round_trip(self, place: Place, values: torch.Tensor) -> torch.Tensor:
        scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return (values / scale).round() * scale

    def count_saturated(self, place: Place, values: torch.Tensor) -> int:
        return 0


@dataclass(frozen=True)
class LlamacppType:
    """llama.cpp's own codec, after its Hadamard rotation."""

    kind: gguf.GGMLQuantizationType

    @property
    def bits(self) -> float:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return 8 * size / values

    def round_trip(self, place: Place, values: torch.Tensor) -> torch.Tensor:
        codes = gguf.quantize(rotate(values, LLAMACPP_ROTATION).cpu().numpy(), self.kind)
        return rotate(torch.from_numpy(gguf.dequantize(codes, self.kind)).to(values.device), LLAMACPP_ROTATION)

    def count_saturated(self, place: Place, values: torch.Tensor) -> int:
        return 0


def peer_formats(head_dims: set[int]) -> dict[str, CacheFormat]:
    """Return those that can hold heads of these sizes."""
    peers: dict[str, CacheFormat] = {"int8": Int8(8 + 32 / min(head_dims))}
    if not any(dim % LLAMACPP_BLOCK for dim in head_dims):
        peers |= {name: LlamacppType(gguf.GGMLQuantizationType[name.upper()]) for name in LLAMACPP_TYPES}
    return peers
