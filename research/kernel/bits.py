"""How codes lie in 16-bit words, and how their bits are moved into float16s. No value is ever converted or scaled.

A token's channels are read as several pieces, each from the same words. fp8 has two: its even and its odd channels.
e2m3 has eight, each of DIM / 8 channels in a row, in three planes a, b and c of DIM / 8 words. A word's bits are:

    15     14 13    12     11 10 9 8 7    6 5 4       3 2 1 0
    sign   exp      sign   exp, mantissa  mantissa    a, b: the low four bits of pieces 6 and 7. c: their top two
    x      y        y      x              y

x is piece 0, 1 or 2, and already lies where a float16 has it. y is piece 3, 4 or 5.
"""

from __future__ import annotations

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def fp8_pieces(word: tl.tensor) -> tuple[tl.tensor, ...]:
    even, odd = _moved(word, 7, 0x3F80, _moved(word, 8, 0x8000)), _moved(word, -1, 0x3F80, _moved(word, 0, 0x8000))
    return _half(even), _half(odd)


@triton.jit
def e2m3_pieces(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tuple[tl.tensor, ...]:
    sixth = _moved(a, 7, 0x0780, _moved(c, 11, 0x0800, _moved(c, 14, 0x8000)))
    seventh = _moved(b, 7, 0x0780, _moved(c, 9, 0x0800, _moved(c, 12, 0x8000)))
    return _x(a), _x(b), _x(c), _y(a), _y(b), _y(c), _half(sixth), _half(seventh)


@triton.jit
def e2m3_planes(codes: tl.tuple) -> tuple[tl.tensor, ...]:
    """The reverse, from each piece's six-bit codes."""
    tops = codes[6] >> 4 | codes[7] >> 4 << 2
    return _word(codes[0], codes[3], codes[6]), _word(codes[1], codes[4], codes[7]), _word(codes[2], codes[5], tops)


@triton.jit
def channels_of(PIECE: tl.constexpr, places: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return places * 2 + PIECE if BITS == 8 else places + PIECE * WIDTH


@triton.jit
def _word(x: tl.tensor, y: tl.tensor, rest: tl.tensor) -> tl.tensor:
    return (x >> 5 << 15 | (x & 31) << 7 | y >> 5 << 12 | (y & 24) << 10 | (y & 7) << 4 | rest & 15).to(tl.int16)


@triton.jit
def _x(word: tl.tensor) -> tl.tensor:
    return _half(_moved(word, 0, 0x8F80))


@triton.jit
def _y(word: tl.tensor) -> tl.tensor:
    return _half(_moved(word, -3, 0x0C00, _moved(word, 3, 0x8380)))


@triton.jit
def _half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float16, bitcast=True)


@triton.jit
def _moved(word: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, onto: tl.tensor = None) -> tl.tensor:
    """`word << SHIFT & MASK | onto`. Compiled, one instruction serves two words, which Triton's own would not."""
    if INTERPRETED:
        wide = word.to(tl.int32)
        moved = ((wide << SHIFT if SHIFT >= 0 else wide >> -SHIFT) & MASK).to(tl.int16)
        moved = moved if onto is None else moved | onto
    elif onto is None:
        moved = tl.inline_asm_elementwise(move_in_ptx(SHIFT, MASK, "0"), "=r,r", [word], tl.int16, True, 2)
    else:
        moved = tl.inline_asm_elementwise(move_in_ptx(SHIFT, MASK, "$2"), "=r,r,r", [word, onto], tl.int16, True, 2)
    return moved


@triton.constexpr_function
def move_in_ptx(shift: int, mask: int, onto: str) -> str:
    if mask & ((1 << shift) - 1 if shift >= 0 else -1 << 16 + shift):
        raise ValueError("the mask must drop the bits that come in from the register's other word")
    shifting = f"{'shl' if shift >= 0 else 'shr'}.b32 t, $1, {abs(shift)}"
    return f"{{.reg .b32 t; {shifting}; lop3.b32 $0, t, {mask * 0x10001:#x}, {onto}, 0xEA;}}"  # 0xEA: a & b | c
