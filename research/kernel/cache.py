"""The paged cache, and the kernel that quantizes new tokens into it. Neither uses an fp8 instruction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

BITS = {"bf16": 16, "fp8": 8, "e2m3": 6}
HEAD_DIMS = (64, 128, 256)
PAGE_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class Pages:
    """K or V. A channel's value is `centre + scale * code`."""

    data: torch.Tensor  # by page, KV head, token and channel: bf16, or else the codes' bytes
    scale: torch.Tensor  # float32, by KV head and channel
    centre: torch.Tensor


@dataclass(frozen=True)
class Cache:
    format: str
    k: Pages
    v: Pages

    @classmethod
    def empty(
        cls,
        format: str,
        pages: int,
        page_size: int,
        heads: int,
        dim: int,
        device: str | torch.device,
        layer: Mapping[str, Any] | None = None,
    ) -> Cache:
        """`layer` is one of the `layers` of a kv_scales.json. Without it, the scale is 1."""
        if format not in BITS or dim not in HEAD_DIMS or page_size not in PAGE_SIZES:
            raise ValueError(f"the formats are {list(BITS)}, the dims {HEAD_DIMS} and the page sizes {PAGE_SIZES}")

        def side(name: str) -> Pages:
            scale, centre = torch.ones(heads, dim), torch.zeros(heads, dim)
            if layer and format == "fp8":
                scale *= max(*map(max, layer[name]["amax"]), 1e-6) / 448
            elif layer and format == "e2m3":
                scale, centre = (torch.tensor(layer[name][key], dtype=torch.float32) for key in ("scale", "centre"))
            if not scale.shape == centre.shape == (heads, dim):
                raise ValueError(f"the scales are not for {heads} KV heads of {dim} channels")
            width, dtype = (dim, torch.bfloat16) if format == "bf16" else (dim * BITS[format] // 8, torch.uint8)
            data = torch.empty(pages, heads, page_size, width, dtype=dtype, device=device)
            return Pages(data, scale.to(device), centre.to(device))

        return cls(format, side("k"), side("v"))

    @property
    def heads(self) -> int:
        return self.k.scale.shape[0]

    @property
    def dim(self) -> int:
        return self.k.scale.shape[1]

    @property
    def page_size(self) -> int:
        return self.k.data.shape[2]

    def append(self, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        """`k` and `v` are by token, KV head and channel. A slot is page x page_size + offset; -1 skips its token."""
        if not k.shape == v.shape == (len(slots), self.heads, self.dim):
            raise ValueError(f"k and v must be {len(slots)} x {self.heads} x {self.dim}")
        for pages, new in ((self.k, k), (self.v, v)) if len(slots) else ():
            new = (new.bfloat16() if self.format == "bf16" else new).contiguous()
            _append[len(slots), self.heads](
                new, slots.long().contiguous(), pages.data, pages.scale, pages.centre, self.page_size,
                BITS=BITS[self.format], DIM=self.dim, num_warps=1,
            )  # fmt: skip


@triton.jit(do_not_specialize=["page_size"])
def _append(
    new: tl.tensor, slots: tl.tensor, data: tl.tensor, scale: tl.tensor, centre: tl.tensor, page_size: tl.tensor,
    BITS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    token, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    slot = tl.load(slots + token)
    if slot >= 0:
        row = (slot // page_size * heads + head) * page_size + slot % page_size
        channels = tl.arange(0, DIM)
        values = tl.load(new + (token * heads + head) * DIM + channels)
        if BITS == 16:
            tl.store(data + row * DIM + channels, values)
        else:
            at = head * DIM + channels
            scaled = tl.div_rn(values.to(tl.float32) - tl.load(centre + at), tl.load(scale + at))
            sign = scaled.to(tl.int32, bitcast=True) >> 31 & 1
            if BITS == 8:
                tl.store(data + row * DIM + channels, (sign << 7 | _fp8_code(tl.abs(scaled))).to(tl.uint8))
            else:
                codes = tl.reshape(sign << 5 | _e2m3_code(tl.abs(scaled)), (DIM // 4, 4))
                part = tl.arange(0, 4)[None, :]
                words = tl.sum(codes << part * 6, axis=1)[:, None]
                bytes_at = row * (DIM * 3 // 4) + tl.arange(0, DIM // 4)[:, None] * 3 + part
                tl.store(data + bytes_at, (words >> part * 8 & 255).to(tl.uint8), mask=part < 3)


@triton.jit
def _fp8_code(size: tl.tensor) -> tl.tensor:
    """e4m3, to nearest with ties to even."""
    size = tl.minimum(size, 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last bit is worth 2^-9
    return tl.where(size < 0.015625, subnormal, normal)


@triton.jit
def _e2m3_code(size: tl.tensor) -> tl.tensor:
    """To nearest with ties toward zero."""
    size = tl.minimum(size, 7.5)
    steps = tl.where(size > 4, size * 2, tl.where(size > 2, size * 4, size * 8))
    return tl.ceil(steps - 0.5).to(tl.int32) + tl.where(size > 4, 16, tl.where(size > 2, 8, 0))
