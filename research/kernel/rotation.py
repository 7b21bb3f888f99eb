"""The Hadamard transform of a head's channels. It is its own inverse, and it is done as two smaller ones."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def rotate(values: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Rotate one head."""
    square = tl.reshape(values, (DIM // 16, 16))
    square = tl.sum(square[:, :, None] * _signs(16)[None, :, :], axis=1)
    square = tl.sum(square[:, None, :] * _signs(DIM // 16)[:, :, None], axis=0)
    return tl.reshape(square, (DIM,)) * DIM**-0.5


@triton.jit
def rotate_pieces(pieces: tl.tuple, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Rotate rows that come as eight pieces of WIDTH channels. A piece may have zeros after them, up to PADDED."""
    for _ in tl.static_range(3):
        a, b, c, d, e, f, g, h = pieces
        pieces = (a + b, c + d, e + f, g + h, a - b, c - d, e - f, g - h)
    signs, rotated = tl.where(tl.arange(0, PADDED) < WIDTH, _signs(PADDED), 0.0), ()
    for piece in tl.static_range(8):
        rotated += (tl.dot(pieces[piece], signs, input_precision="tf32x3") * (8 * WIDTH) ** -0.5,)
    return rotated


@triton.jit
def _signs(SIZE: tl.constexpr) -> tl.tensor:
    """Sylvester's matrix, of up to 256 rows: -1 where the row and the column share an odd number of bits."""
    shared = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)
    shared ^= shared >> 4
    shared ^= shared >> 2
    shared ^= shared >> 1
    return tl.where(shared & 1 == 1, -1.0, 1.0)
