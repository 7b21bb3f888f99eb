"""The 6-bit cache in plain torch. A CPU uses it for everything, and a GPU for prefill.

The bytes are those that `kernel/bits.py` describes. As in the kernel, attention is computed on the codes themselves.
"""

from __future__ import annotations

import functools

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from .kernel.pages import Pages

MOST_VALUES = 2**24  # of K to unpack at a time, unless one head has more
SCRATCH_BYTES = 8  # at the peak, for each of those values
MOST_QUERY_TOKENS = 2048  # of one request at a time
QUERY_SCRATCH_BYTES = 24  # at the peak, for each value of their queries
SIGN = -0x8000


def append(pages: Pages, new: torch.Tensor, slots: torch.Tensor) -> None:
    """`new` is by token, KV head and channel. A slot of -1 skips its token."""
    values, slots, page_size = new[slots >= 0].float(), slots[slots >= 0], pages.data.shape[2]
    if pages.balance is not None:
        values = _rotate(values * pages.balance)
    pages.data[slots // page_size, :, slots % page_size] = _pack((values - pages.centre) / pages.scale)


def attend(q: torch.Tensor, k: Pages, v: Pages, table: torch.Tensor, length: int, softmax_scale: float) -> torch.Tensor:
    """Attend for one sequence. `q` holds its last tokens, by token, head and channel, and `table` its pages."""
    (kv_heads, dim), tokens = k.scale.shape, len(q)
    dtype = torch.float16 if q.is_cuda else torch.float32
    queries = q.float().unflatten(1, (kv_heads, -1))  # by token, KV head, query head and channel
    if k.balance is not None:
        queries = _rotate(queries / k.balance[:, None])
    queries = (queries * (k.scale[:, None] * softmax_scale)).permute(1, 2, 0, 3).to(dtype).contiguous()
    used = table[: -(-length // k.data.shape[2])].long()
    mask = causal_lower_right(1, 1)  # its constructor allocates 8 bytes for each pair of tokens, and never uses them
    mask.seq_len_q, mask.seq_len_kv = tokens, length

    def codes(pages: Pages, heads: slice) -> torch.Tensor:
        packed = pages.data[:, heads][used].transpose(0, 1).flatten(1, 2)[:, :length]
        return unpack(packed).to(dtype)[:, None].expand(-1, queries.shape[1], -1, -1)

    step, parts = max(MOST_VALUES // (length * dim), 1), []
    for heads in (slice(first, first + step) for first in range(0, kv_heads, step)):
        parts.append(scaled_dot_product_attention(queries[heads], codes(k, heads), codes(v, heads), mask, scale=1))
    return restore(v, torch.cat(parts).permute(2, 1, 0, 3).float()).transpose(1, 2).flatten(1, 2).to(q.dtype)


def restore(pages: Pages, codes: torch.Tensor) -> torch.Tensor:
    """Return what these codes stand for. Their last axes are KV head and channel."""
    values = codes * pages.scale + pages.centre
    return values if pages.balance is None else _rotate(values) / pages.balance


def scratch_bytes(q: torch.Tensor, context: int, kv_heads: int) -> int:
    """Return about the most that `attend` holds in a step with these queries."""
    dim = q.shape[-1]
    unpacked = max(min(MOST_VALUES, context * kv_heads * dim), context * dim)
    return SCRATCH_BYTES * unpacked + QUERY_SCRATCH_BYTES * int(q[:MOST_QUERY_TOKENS].numel())


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """Return the codes' values as float16. The last axis is one token's bytes."""
    planes = packed.view(torch.int16).unflatten(-1, (3, -1))
    tops = planes[..., 2:, :]
    tops = torch.cat([tops, tops >> 2], dim=-2)
    last = planes[..., :2, :] << 7 & 0x0780 | tops << 11 & 0x0800 | tops << 14 & SIGN
    pieces = [planes & (SIGN | 0x0F80), planes >> 3 & 0x0C00 | planes << 3 & (SIGN | 0x0380), last]
    return torch.cat(pieces, dim=-2).flatten(-2).view(torch.float16).mul_(2**14)  # the exponents' biases differ


def _pack(values: torch.Tensor) -> torch.Tensor:
    """Round to the nearest code, with ties toward zero, and lay the codes out in three planes."""
    size = values.abs().clamp(max=7.5)
    exponent = (size > 2).short() + (size > 4).short()
    steps = (size * (8 >> exponent) - 0.5).ceil().short()
    x, y, last = (values.signbit().short() << 5 | steps + 8 * exponent).unflatten(-1, (8, -1)).split(3, dim=-2)
    tops = last[..., :1, :] >> 4 | last[..., 1:, :] >> 4 << 2
    rest = torch.cat([last & 15, tops], dim=-2)
    planes = x >> 5 << 15 | (x & 31) << 7 | y >> 5 << 12 | (y & 24) << 10 | (y & 7) << 4 | rest
    return planes.flatten(-2).view(torch.uint8)


def _rotate(values: torch.Tensor) -> torch.Tensor:
    return values @ _hadamard(values.shape[-1], values.device)


@functools.cache
def _hadamard(dim: int, device: torch.device) -> torch.Tensor:
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device=device)
    return functools.reduce(torch.kron, [pair] * (dim.bit_length() - 1)) * dim**-0.5
