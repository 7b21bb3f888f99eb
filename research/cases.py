"""What the sweeps time. Each function takes L, and returns the call to time and the bytes of cache that it must read.

L counts the tokens of the whole batch. All hold the same values, which each format stores exactly, so their results can
be compared.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from float64 import hadamard
from kernel.attention import decode_attention
from kernel.cache import BITS, Cache
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

Case = tuple[Callable[[], Any], int]


@dataclass
class Problem:
    length: int
    query_tokens: int = 1
    query_heads: int = 24
    kv_heads: int = 4
    dim: int = 256
    page_size: int = 128
    device: str = "cuda"
    batch: int = 1

    def __post_init__(self) -> None:
        chance = torch.Generator(self.device).manual_seed(self.length)
        normal = partial(torch.randn, generator=chance, device=self.device, dtype=torch.bfloat16)
        self.tokens = self.length // self.batch  # of each sequence
        self.q = normal(self.batch, self.query_tokens, self.query_heads, self.dim)
        self.k, self.v = (
            normal(self.batch * self.tokens, self.kv_heads, self.dim).mul_(4).round_().clamp_(-15, 15) / 4 for _ in "kv"
        )
        self.pages = torch.randperm(
            self.batch * -(-self.tokens // self.page_size), generator=chance, device=self.device
        ).int()
        self.table, self.lengths = self.pages.view(self.batch, -1), self.integers(*[self.tokens] * self.batch)

    def cache(self, format: str) -> Cache:
        cache = Cache.empty(format, len(self.pages), self.page_size, self.kv_heads, self.dim, self.device)
        at = torch.arange(self.tokens, device=self.device)
        slots = self.table[:, at // self.page_size].long() * self.page_size + at % self.page_size
        cache.append(self.k, self.v, slots.flatten())
        return cache

    def cache_bytes(self, format: str) -> int:
        return 2 * self.k.numel() * BITS[format] // 8

    def integers(self, *values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass
class RotatedResult:
    """A result that is rotated back only when it is compared, which is outside the timing."""

    out: torch.Tensor

    def tolist(self) -> Any:
        return _rotated(self.out).tolist()


def _rotated(values: torch.Tensor) -> torch.Tensor:
    return values.double() @ hadamard(values.shape[-1]).to(values.device)


def _ours(format: str, length: int, **shape: Any) -> Case:
    given = Problem(length, **shape)
    return partial(decode_attention, given.q, given.cache(format), given.table, given.lengths), given.cache_bytes(
        format
    )


bf16, fp8 = (partial(_ours, format) for format in ("bf16", "fp8"))


def e2m3(length: int, **shape: Any) -> Case:
    """With the rotation, as it is served. The codes stand for the rotated K and V, so Q is rotated to match."""
    given = Problem(length, **shape)
    plain, q = given.cache("e2m3"), _rotated(given.q).bfloat16()
    cache = Cache("e2m3", *(replace(pages, balance=torch.ones_like(pages.scale)) for pages in (plain.k, plain.v)))
    attend = partial(decode_attention, q, cache, given.table, given.lengths)
    return lambda: RotatedResult(attend()), given.cache_bytes("e2m3")


def sdpa(length: int, **shape: Any) -> Case:
    """PyTorch's, on bf16 that is contiguous: it is spared the pages."""
    given = Problem(length, **shape)
    k, v = (each.unflatten(0, (given.batch, -1)) for each in (given.k, given.v))
    q, k, v = (each.transpose(1, 2).contiguous() for each in (given.q, k, v))
    mask = causal_lower_right(given.query_tokens, given.tokens) if given.query_tokens > 1 else None
    attend = partial(scaled_dot_product_attention, q, k, v, mask, enable_gqa=True)
    return lambda: attend().transpose(1, 2), given.cache_bytes("bf16")


def flashinfer_fp8(length: int, **shape: Any) -> Case:
    import flashinfer

    given = Problem(length, **shape)
    cache, workspace = given.cache("fp8"), torch.zeros(2**28, dtype=torch.uint8, device=given.device)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
    edges = given.integers(*range(given.batch + 1))
    wrapper.plan(
        edges * given.query_tokens,
        edges * given.table.shape[1],
        given.pages,
        (given.lengths - 1) % given.page_size + 1,
        given.query_heads,
        given.kv_heads,
        given.dim,
        given.page_size,
        causal=True,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.float8_e4m3fn,
    )
    pages = tuple(each.data.view(torch.float8_e4m3fn) for each in (cache.k, cache.v))
    return partial(wrapper.run, given.q.flatten(0, 1), pages), given.cache_bytes("fp8")
