"""Decode attention. Each program takes one stretch of one KV head, for all the query heads that share it.

No cached value is ever scaled. Its bits are moved into a float16 and multiplied as they are: K's scale is folded
into Q, softmax ignores K's centre, and V's scale and centre are applied to the merged output.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl

from .cache import BITS, Cache

MAX_QUERY_TOKENS = 4
LEAST_SPLIT_TOKENS = 256  # a shorter stretch costs more to merge than it gains
PROGRAMS_PER_SM = 2
# Triton 3.6's compiler stops with "Illegal shared layout" on 64 rows of e2m3 for sm_90.
MOST_E2M3_ROWS = 32 if triton.__version__.startswith("3.6.") else 64
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def decode_attention(
    q: torch.Tensor,
    cache: Cache,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    softmax_scale: float | None = None,
    splits: int | None = None,
) -> torch.Tensor:
    """`q` and the result are by sequence, query token, head and channel.

    The query tokens are the last of their sequence's `lengths`, and are in the cache already. `page_table` lists each
    sequence's pages; entries past its length are never read. A query with nothing to see gives zeros.
    """
    batch, tokens, heads, dim = q.shape
    if not 1 <= tokens <= MAX_QUERY_TOKENS or heads % cache.heads or dim != cache.dim:
        raise ValueError(f"q needs 1 to {MAX_QUERY_TOKENS} tokens, a multiple of {cache.heads} heads, dim {cache.dim}")
    if page_table.dim() != 2 or len(page_table) != batch or lengths.shape != (batch,):
        raise ValueError(f"page_table needs a row, and lengths a number, for each of the {batch} sequences")
    group, bits = heads // cache.heads, BITS[cache.format]
    most_rows = 32 if dim == 256 else MOST_E2M3_ROWS if bits == 6 else 64
    rows = min(max(triton.next_power_of_2(group * tokens), 16), most_rows)
    blocks = cache.heads * triton.cdiv(group * tokens, rows)
    room = page_table.shape[1] * cache.page_size  # known without asking the GPU for the lengths
    filling = PROGRAMS_PER_SM * _processors(q.device) // max(batch * blocks, 1)
    splits = splits or max(min(filling, room // LEAST_SPLIT_TOKENS), 1)

    parts = torch.empty(batch, tokens, heads, splits, dim, dtype=torch.float32, device=q.device)
    sums = torch.empty(batch, tokens, heads, splits, dtype=torch.float32, device=q.device)
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    k, v = (each.data.view(torch.int32) if bits == 6 else each.data for each in (cache.k, cache.v))
    _attend[splits, blocks, batch](
        q.contiguous(), k, v, cache.k.scale, page_table.int().contiguous(), lengths.int().contiguous(), parts, sums,
        float(dim**-0.5 if softmax_scale is None else softmax_scale),
        tokens, group, cache.heads, page_table.shape[1], cache.page_size.bit_length() - 1,
        BITS=bits, DIM=dim, ROWS=rows, TILE=32 if dim == 256 else 64, num_warps=4, num_stages=3,
    )  # fmt: skip
    _merge[batch * tokens, heads](parts, sums, cache.v.scale, cache.v.centre, out, splits, group, DIM=dim, BLOCK=16)
    return out


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@triton.jit(do_not_specialize=["tokens", "group", "kv_heads", "table_width", "page_shift"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_scale: tl.tensor, page_table: tl.tensor, lengths: tl.tensor,
    parts: tl.tensor, sums: tl.tensor, softmax_scale: tl.tensor,
    tokens: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, table_width: tl.tensor, page_shift: tl.tensor,
    BITS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    split, splits, sequence = tl.program_id(0), tl.num_programs(0), tl.program_id(2).to(tl.int64)
    head, rows = tl.program_id(1) % kv_heads, tl.program_id(1) // kv_heads * ROWS + tl.arange(0, ROWS)
    token, is_real, channels = rows // group, rows < group * tokens, tl.arange(0, DIM)
    query_at = ((sequence * tokens + token) * kv_heads + head) * group + rows % group
    length = tl.load(lengths + sequence)
    stretch = tl.cdiv(tl.cdiv(length, TILE), splits) * TILE
    end = tl.minimum((split + 1) * stretch, length)
    last_seen = length - tokens + token

    # Moving a code's bits into a float16 leaves it this much too small, since the exponents' biases differ.
    GAIN: tl.constexpr = 1.0 if BITS == 16 else 256.0 if BITS == 8 else 16384.0
    query = tl.load(q + query_at[:, None] * DIM + channels, mask=is_real[:, None], other=0.0).to(tl.float32)
    factor = tl.full((ROWS,), 1.4426950408889634 * GAIN, tl.float32) * softmax_scale  # for exp2
    if BITS == 16:
        query = query.to(tl.bfloat16)
    else:
        query *= tl.load(k_scale + head * DIM + channels)
        peak = tl.maximum(tl.max(tl.abs(query), axis=1), 1e-30)  # so that no scale can overflow a float16
        query, factor = (query / peak[:, None]).to(tl.float16), factor * peak

    top = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that a row which sees nothing makes no NaN
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, DIM), tl.float32)
    for start in range(split * stretch, end, TILE):
        at = start + tl.arange(0, TILE)
        page = tl.load(page_table + sequence * table_width + (at >> page_shift), mask=at < end, other=0)
        slots = ((page.to(tl.int64) * kv_heads + head) << page_shift) + (at & ((1 << page_shift) - 1))
        scores = _dot(query, tl.trans(_load(k, slots, at < end, BITS, DIM))) * factor[:, None]
        scores = tl.where(at[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        # Weights run up to 2^14, not 1, so that a long context's many small ones keep their precision in float16.
        weights, fade = tl.exp2(scores - new_top[:, None] + 14), tl.exp2(top - new_top)
        values = _load(v, slots, at < end, BITS, DIM)
        weighted = _dot(weights.to(values.dtype), values, weighted * fade[:, None])
        total, top = total * fade + tl.sum(weights, axis=1), new_top

    part_at, divisor = query_at * splits + split, tl.maximum(total, 1.0)
    tl.store(parts + part_at[:, None] * DIM + channels, weighted * (GAIN / divisor)[:, None], mask=is_real[:, None])
    tl.store(sums + part_at, tl.where(total > 0, top + tl.log2(divisor), float("-inf")), mask=is_real)


@triton.jit(do_not_specialize=["splits", "group"])
def _merge(
    parts: tl.tensor, sums: tl.tensor, v_scale: tl.tensor, v_centre: tl.tensor, out: tl.tensor,
    splits: tl.tensor, group: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each split is weighed by its log-sum-exp."""
    row, channels = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, DIM)
    top, total, merged = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((DIM,), tl.float32)
    for start in range(0, splits, BLOCK):
        at = start + tl.arange(0, BLOCK)
        logs = tl.load(sums + row * splits + at, mask=at < splits, other=float("-inf"))
        part = tl.load(parts + (row * splits + at)[:, None] * DIM + channels, mask=(at < splits)[:, None], other=0.0)
        new_top = tl.maximum(top, tl.max(logs))
        weights, fade = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        merged = merged * fade + tl.sum(part * weights[:, None], axis=0)
        total, top = total * fade + tl.sum(weights), new_top
    scale_at = tl.program_id(1) // group * DIM + channels
    result = merged / tl.maximum(total, 1.0) * tl.load(v_scale + scale_at) + tl.load(v_centre + scale_at)
    tl.store(out + row * DIM + channels, tl.where(total == 0, 0.0, result))


@triton.jit
def _load(data: tl.tensor, slots: tl.tensor, is_used: tl.tensor, BITS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """By token and channel."""
    slots, is_used = slots[:, None], is_used[:, None]
    if BITS == 16:
        values = tl.load(data + slots * DIM + tl.arange(0, DIM), mask=is_used, other=0.0)
    elif BITS == 8:
        codes = tl.load(data + slots * DIM + tl.arange(0, DIM), mask=is_used, other=0)
        signed = codes.to(tl.int8, bitcast=True).to(tl.int16)
        values = (signed << 7 & -0x4080).to(tl.float16, bitcast=True)  # 0xBF80: the sign, and seven bits
    else:  # three words hold four groups of four codes
        at = data + slots * (DIM * 3 // 16) + tl.arange(0, DIM // 16) * 3
        first = tl.load(at, mask=is_used, other=0)
        second = tl.load(at + 1, mask=is_used, other=0)
        third = tl.load(at + 2, mask=is_used, other=0)
        groups = _weave(first, first >> 24 & 0xFF | second << 8, second >> 16 & 0xFFFF | third << 16, third >> 8)
        values = _weave(_e2m3(groups << 26), _e2m3(groups << 20), _e2m3(groups << 14), _e2m3(groups << 8))
    return values


@triton.jit
def _e2m3(word: tl.tensor) -> tl.tensor:
    """The code in the word's top six bits. The shift carries its sign along."""
    return (word >> 19 & 0x8F80).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _weave(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    if INTERPRETED:  # Triton's interpreter multiplies the bits of a bf16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, onto)
