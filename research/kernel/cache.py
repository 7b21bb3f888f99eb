"""The paged cache, and the kernel that quantizes new tokens into it. Neither uses an fp8 instruction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from .bits import e2m3_planes
from .pages import HEAD_DIMS as HEAD_DIMS
from .pages import Pages as Pages
from .pages import e2m3_grids
from .rotation import rotate

BITS = {"bf16": 16, "fp8": 8, "e2m3": 6}
PAGE_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class Cache:
    format: str
    k: Pages
    v: Pages

    def __post_init__(self) -> None:
        if not (self.k.data[:1].is_contiguous() and self.k.data.stride() == self.v.data.stride()):
            raise ValueError("each page must be contiguous, and K's pages as far apart as V's")
        if self.format != "e2m3" and not (self.k.balance is None and self.v.balance is None):
            raise ValueError("only e2m3 is rotated")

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
            grids = {"scale": torch.ones(heads, dim, device=device), "centre": torch.zeros(heads, dim, device=device)}
            if layer and format == "fp8":
                grids["scale"] *= max(*map(max, layer[name]["amax"]), 1e-6) / 448
            elif layer and format == "e2m3":
                grids = e2m3_grids(layer[name], device)
            if any(grid.shape != (heads, dim) for grid in grids.values()):
                raise ValueError(f"the scales are not for {heads} KV heads of {dim} channels")
            width, dtype = (dim, torch.bfloat16) if format == "bf16" else (dim * BITS[format] // 8, torch.uint8)
            return Pages(torch.empty(pages, heads, page_size, width, dtype=dtype, device=device), **grids)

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
            data = pages.data.view(torch.int16) if self.format == "e2m3" else pages.data
            _append[len(slots), self.heads](
                new, slots.long().contiguous(), data, pages.scale, pages.centre, pages.balance,
                self.page_size, data.stride(0), BITS=BITS[self.format], DIM=self.dim, num_warps=max(self.dim // 128, 1),
            )  # fmt: skip


@triton.jit(do_not_specialize=["page_size"])
def _append(
    new: tl.tensor, slots: tl.tensor, data: tl.tensor, scale: tl.tensor, centre: tl.tensor, balance: tl.tensor,
    page_size: tl.tensor, page_stride: tl.tensor, BITS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    token, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    slot = tl.load(slots + token)
    if slot >= 0:
        ROW: tl.constexpr = 3 * DIM // 8 if BITS == 6 else DIM
        data += slot // page_size * page_stride + (head * page_size + slot % page_size) * ROW
        channels = tl.arange(0, DIM)
        values = tl.load(new + (token * heads + head) * DIM + channels)
        if BITS == 16:
            tl.store(data + channels, values)
        else:
            at, values = head * DIM + channels, values.to(tl.float32)
            if balance is not None:
                values = rotate(values * tl.load(balance + at), DIM)
            scaled = tl.div_rn(values - tl.load(centre + at), tl.load(scale + at))
            sign = scaled.to(tl.int32, bitcast=True) >> 31 & 1
            if BITS == 8:
                tl.store(data + channels, (sign << 7 | _fp8_code(tl.abs(scaled))).to(tl.uint8))
            else:
                _store_planes(data, sign << 5 | _e2m3_code(tl.abs(scaled)), DIM // 8)


@triton.jit
def _store_planes(data: tl.tensor, codes: tl.tensor, WIDTH: tl.constexpr) -> None:
    by_piece, pieces = tl.reshape(codes, (8, WIDTH)), ()
    for piece in tl.static_range(8):
        pieces += (tl.sum(tl.where(tl.arange(0, 8)[:, None] == piece, by_piece, 0), axis=0),)
    planes = e2m3_planes(pieces)
    for plane in tl.static_range(3):
        tl.store(data + plane * WIDTH + tl.arange(0, WIDTH), planes[plane])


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
