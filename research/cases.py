"""What the sweeps time. Each function takes L, and returns the call to time and the bytes of cache that it must read.

All hold the same values, which each format stores exactly, so their results can be compared.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from kernel.attention import decode_attention
from kernel.cache import BITS, Cache
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

Case = tuple[Callable[[], torch.Tensor], int]


@dataclass
class Problem:
    length: int
    query_tokens: int = 1
    query_heads: int = 24
    kv_heads: int = 4
    dim: int = 256
    page_size: int = 128
    device: str = "cuda"

    def __post_init__(self) -> None:
        chance = torch.Generator(self.device).manual_seed(self.length)
        normal = partial(torch.randn, generator=chance, device=self.device, dtype=torch.bfloat16)
        self.q = normal(1, self.query_tokens, self.query_heads, self.dim)
        self.k, self.v = (
            normal(self.length, self.kv_heads, self.dim).mul_(4).round_().clamp_(-15, 15) / 4 for _ in "kv"
        )
        self.pages = torch.randperm(-(-self.length // self.page_size), generator=chance, device=self.device).int()

    def cache(self, format: str) -> Cache:
        cache = Cache.empty(format, len(self.pages), self.page_size, self.kv_heads, self.dim, self.device)
        at = torch.arange(self.length, device=self.device)
        cache.append(self.k, self.v, self.pages[at // self.page_size].long() * self.page_size + at % self.page_size)
        return cache

    def cache_bytes(self, format: str) -> int:
        return 2 * self.k.numel() * BITS[format] // 8

    def integers(self, *values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _ours(format: str, length: int, **shape: int) -> Case:
    given = Problem(length, **shape)
    call = partial(decode_attention, given.q, given.cache(format), given.pages[None], given.integers(length))
    return call, given.cache_bytes(format)


bf16, fp8, e2m3 = (partial(_ours, format) for format in ("bf16", "fp8", "e2m3"))


def sdpa(length: int, **shape: int) -> Case:
    """PyTorch's, on bf16 that is contiguous: it is spared the pages."""
    given = Problem(length, **shape)
    q, k, v = (each.transpose(1, 2).contiguous() for each in (given.q, given.k[None], given.v[None]))
    mask = causal_lower_right(given.query_tokens, length) if given.query_tokens > 1 else None
    attend = partial(scaled_dot_product_attention, q, k, v, mask, enable_gqa=True)
    return lambda: attend().transpose(1, 2), given.cache_bytes("bf16")


def flashinfer_fp8(length: int, **shape: int) -> Case:
    import flashinfer

    given = Problem(length, **shape)
    cache, workspace = given.cache("fp8"), torch.zeros(2**28, dtype=torch.uint8, device=given.device)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
    wrapper.plan(
        given.integers(0, given.query_tokens),
        given.integers(0, len(given.pages)),
        given.pages,
        given.integers((length - 1) % given.page_size + 1),
        given.query_heads,
        given.kv_heads,
        given.dim,
        given.page_size,
        causal=True,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.float8_e4m3fn,
    )
    pages = tuple(each.data.view(torch.float8_e4m3fn) for each in (cache.k, cache.v))
    return partial(wrapper.run, given.q[0], pages), given.cache_bytes("fp8")
