"""Decode attention. Each program takes one stretch of one KV head, for all the query heads that share it.

No cached value is ever scaled. Its bits are moved into a float16 and multiplied as they are: K's rotation and
scale are folded into Q, softmax ignores K's centre, and V's scale, centre and rotation are applied to the output.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .bits import INTERPRETED, channels_of, e2m3_pieces, fp8_pieces
from .cache import BITS, Cache
from .rotation import rotate, rotate_pieces

MAX_QUERY_TOKENS = 4
REGISTERS = 255  # for each thread. Left to itself, ptxas spills a few to fit more programs than are launched
WARPS_PER_SM = 8  # as many as those registers allow
MERGED_CHANNELS = 32  # by one program, unless it must rotate the whole head
MERGED_VALUES = 1024  # at a time, by each warp


class Tiling(NamedTuple):
    rows: int  # of queries, in one program
    tile: int  # tokens in one step
    warps: int
    stages: int
    programs_per_sm: int


def tiling(bits: int, dim: int) -> Tiling:
    """Choose how to split the work. With more than 16 rows, Triton's warps would each unpack the same codes."""
    warps = 1 if bits == 6 and dim < 256 else 4
    tile = 32 if bits == 16 and dim == 256 else max(16 * warps, 32)
    return Tiling(rows=16, tile=tile, warps=warps, stages=3, programs_per_sm=WARPS_PER_SM // warps)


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
    plan, (processors, overlaps) = tiling(bits, dim), _chip(q.device)
    blocks = cache.heads * triton.cdiv(group * tokens, plan.rows)
    room = page_table.shape[1] * cache.page_size  # known without asking the GPU for the lengths
    filling = plan.programs_per_sm * processors // max(batch * blocks, 1)
    splits = splits or max(min(filling, room // plan.tile), 1)

    parts = torch.empty(batch, tokens, heads, splits, dim, dtype=torch.float32, device=q.device)
    sums = torch.empty(batch, tokens, heads, splits, dtype=torch.float32, device=q.device)
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    k, v = (each.data if bits == 16 else each.data.view(torch.int16) for each in (cache.k, cache.v))
    _attend[blocks, splits, batch](
        q.contiguous(), k, v, cache.k.scale, cache.k.balance, page_table.int().contiguous(), lengths.int().contiguous(),
        parts, sums, float(dim**-0.5 if softmax_scale is None else softmax_scale),
        tokens, group, cache.heads, page_table.shape[1], k.stride(0),
        BITS=bits, DIM=dim, PAGE=cache.page_size, ROWS=plan.rows, TILE=plan.tile, OVERLAPS=overlaps,
        num_warps=plan.warps, num_stages=plan.stages, maxnreg=REGISTERS,
    )  # fmt: skip
    channels, warps = (MERGED_CHANNELS, 4) if cache.v.balance is None else (dim, 8)
    _merge[batch * tokens, heads, dim // channels](
        parts, sums, cache.v.scale, cache.v.centre, cache.v.balance, out, splits, group,
        BITS=bits, DIM=dim, CHANNELS=channels, BLOCK=warps * MERGED_VALUES // channels, OVERLAPS=overlaps,
        num_warps=warps, launch_pdl=overlaps,
    )  # fmt: skip
    return out


@functools.cache
def _chip(device: torch.device) -> tuple[int, bool]:
    """Return its multiprocessors, and whether it can launch a kernel while the one before still runs."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    return processors, not INTERPRETED and triton.runtime.driver.active.get_current_target().arch >= 90


@triton.jit(do_not_specialize=["tokens", "group", "kv_heads", "table_width"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_scale: tl.tensor, k_balance: tl.tensor,
    page_table: tl.tensor, lengths: tl.tensor, parts: tl.tensor, sums: tl.tensor, softmax_scale: tl.tensor,
    tokens: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, table_width: tl.tensor, page_stride: tl.tensor,
    BITS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    PIECES: tl.constexpr = 8 if BITS == 6 else 16 // BITS
    WIDTH: tl.constexpr = DIM // PIECES
    KEY_WIDTH: tl.constexpr = 16 if WIDTH < 16 else WIDTH  # the least that a product sums over. Q is padded with zeros
    # Moving a code's bits into a float16 leaves it this much too small, since the exponents' biases differ.
    GAIN: tl.constexpr = 1.0 if BITS == 16 else 256.0 if BITS == 8 else 16384.0
    if OVERLAPS:
        gdc_launch_dependents()
    split, splits, sequence = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    head, rows = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads * ROWS + tl.arange(0, ROWS)
    token, is_real = rows // group, rows < group * tokens
    query_at = ((sequence * tokens + token) * kv_heads + head) * group + rows % group
    length = tl.load(lengths + sequence)
    steps = tl.cdiv(length, TILE)
    begin, end = steps * split // splits * TILE, tl.minimum(steps * (split + 1) // splits * TILE, length)
    last_seen, table = length - tokens + token, page_table + sequence * table_width
    within = tl.arange(0, TILE)[:, None] if PAGE < TILE else 0  # else the whole tile lies in one page
    page = tl.load(table + (begin + within) // PAGE, mask=begin + within < end, other=0)

    q += query_at[:, None] * DIM
    queries, peak = _queries(q, is_real, k_scale, k_balance, head * DIM, BITS, PIECES, WIDTH, KEY_WIDTH)
    factor = peak * (1.4426950408889634 * GAIN) * softmax_scale  # for exp2
    top = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that a row which sees nothing makes no NaN
    totals, weighted = tl.zeros((ROWS, TILE), tl.float32), ()
    for _ in tl.static_range(PIECES):
        weighted += (tl.zeros((ROWS, WIDTH), tl.float32),)
    for start in range(begin, end, TILE):
        at = start + tl.arange(0, TILE)
        first_word = page.to(tl.int64) * page_stride + (head * PAGE + start % PAGE) * (DIM * BITS // 16)
        words = first_word + (tl.arange(0, TILE) % PAGE)[:, None] * (DIM * BITS // 16)
        ahead = start + TILE + within  # its page is looked up now, so that no load waits for another
        page = tl.load(table + ahead // PAGE, mask=ahead < end, other=0)
        keys = _pieces(k + words + tl.arange(0, KEY_WIDTH) % WIDTH, at < end, BITS, WIDTH, True)
        scores = tl.zeros((ROWS, TILE), tl.float32)
        for piece in tl.static_range(PIECES):
            scores = _dot(queries[piece], keys[piece], scores)
        scores = tl.where(at[None, :] <= last_seen[:, None], scores * factor[:, None], float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        # Weights run up to 2^14, not 1, so that a long context's many small ones keep their precision in float16.
        weights, fade = tl.exp2(scores - new_top[:, None] + 14), tl.exp2(top - new_top)[:, None]
        values, added = _pieces(v + words + tl.arange(0, WIDTH), at < end, BITS, WIDTH, False), ()
        narrow = weights.to(values[0].dtype)
        for piece in tl.static_range(PIECES):
            added += (_dot(narrow, values[piece], weighted[piece] * fade),)
        weighted, totals, top = added, totals * fade + weights, new_top

    total = tl.sum(totals, axis=1)
    part_at, divisor = query_at * splits + split, tl.maximum(total, 1.0)
    for piece in tl.static_range(PIECES):
        places = part_at[:, None] * DIM + piece * WIDTH + tl.arange(0, WIDTH)
        tl.store(parts + places, weighted[piece] * (GAIN / divisor)[:, None], mask=is_real[:, None])
    tl.store(sums + part_at, tl.where(total > 0, top + tl.log2(divisor), float("-inf")), mask=is_real)


@triton.jit(do_not_specialize=["splits", "group"])
def _merge(
    parts: tl.tensor, sums: tl.tensor, v_scale: tl.tensor, v_centre: tl.tensor, v_balance: tl.tensor,
    out: tl.tensor, splits: tl.tensor, group: tl.tensor,
    BITS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Each split is weighed by its log-sum-exp. A part has its channels piece by piece."""
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    places = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    channels = places % (DIM // 2) * 2 + places // (DIM // 2) if BITS == 8 else places
    scale_at = tl.program_id(1) // group * DIM + channels
    scale, centre = tl.load(v_scale + scale_at), tl.load(v_centre + scale_at)
    if OVERLAPS:
        gdc_wait()
    top, total, merged = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    for start in range(0, splits, BLOCK):
        at = start + tl.arange(0, BLOCK)
        logs = tl.load(sums + row * splits + at, mask=at < splits, other=float("-inf"))
        part = tl.load(parts + (row * splits + at)[:, None] * DIM + places, mask=(at < splits)[:, None], other=0.0)
        new_top = tl.maximum(top, tl.max(logs))
        weights, fade = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        merged = merged * fade + tl.sum(part * weights[:, None], axis=0)
        total, top = total * fade + tl.sum(weights), new_top
    result = merged / tl.maximum(total, 1.0) * scale + centre
    if v_balance is not None:
        result = rotate(result, DIM) / tl.load(v_balance + scale_at)
    tl.store(out + row * DIM + channels, tl.where(total == 0, 0.0, result))


@triton.jit
def _queries(
    q: tl.tensor, is_real: tl.tensor, k_scale: tl.tensor, k_balance: tl.tensor, first_scale: tl.tensor,
    BITS: tl.constexpr, PIECES: tl.constexpr, WIDTH: tl.constexpr, KEY_WIDTH: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:  # fmt: skip
    """Return Q's pieces with K's rotation and scale in them, and each row's divisor, which keeps it within float16."""
    places, scaled, queries = tl.arange(0, KEY_WIDTH), (), ()
    is_used = is_real[:, None] & (places < WIDTH)
    if BITS == 16:
        queries = (tl.load(q + places, mask=is_used, other=0.0).to(tl.bfloat16),)
        peak = tl.full(is_real.shape, 1.0, tl.float32)
    else:
        sizes, loaded = tl.full(is_used.shape, 1e-30, tl.float32), ()
        for piece in tl.static_range(PIECES):
            channels = channels_of(piece, places % WIDTH, BITS, WIDTH)
            values = tl.load(q + channels, mask=is_used, other=0.0).to(tl.float32)
            loaded += (values if k_balance is None else values / tl.load(k_balance + first_scale + channels),)
        if k_balance is not None:
            loaded = rotate_pieces(loaded, WIDTH, KEY_WIDTH)
        for piece in tl.static_range(PIECES):
            scaled += (
                loaded[piece] * tl.load(k_scale + first_scale + channels_of(piece, places % WIDTH, BITS, WIDTH)),
            )
            sizes = tl.maximum(sizes, tl.abs(scaled[piece]))
        peak = tl.max(sizes, axis=1)
        for piece in tl.static_range(PIECES):
            queries += ((scaled[piece] * (1 / peak)[:, None]).to(tl.float16),)
    return queries, peak


@triton.jit
def _pieces(
    at: tl.tensor, is_used: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr, TURNED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """By token and channel, or turned. Only bf16 needs a mask: whatever an unused slot holds, a code is finite."""
    if BITS == 16:
        pieces = (_turned(tl.load(at, mask=is_used[:, None], other=0.0), TURNED),)
    elif BITS == 8:
        pieces = fp8_pieces(_turned(tl.load(at), TURNED))
    else:
        a, b, c = tl.load(at), tl.load(at + WIDTH), tl.load(at + 2 * WIDTH)
        pieces = e2m3_pieces(_turned(a, TURNED), _turned(b, TURNED), _turned(c, TURNED))
    return pieces


@triton.jit
def _turned(words: tl.tensor, TURNED: tl.constexpr) -> tl.tensor:
    return tl.trans(words) if TURNED else words


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    if INTERPRETED:  # Triton's interpreter multiplies the bits of a bf16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, onto)
