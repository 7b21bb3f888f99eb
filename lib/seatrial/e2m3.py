"""The reference codec of the 6-bit cache. A code is a sign (bit 5), two exponent bits (bias 1) and three of mantissa.

A channel's value is `centre + scale * decode(code)`.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

BITS = 6
SIGN = 0b100000
MAX = 7.5
MAGNITUDES = np.concatenate([np.arange(0, 2, 0.125), np.arange(2, 4, 0.25), np.arange(4, 8, 0.5)]).astype(np.float32)
MIDPOINTS = (MAGNITUDES[:-1] + MAGNITUDES[1:]) / 2


def encode(values: ArrayLike) -> NDArray[np.uint8]:
    """Round to the nearest code, with ties toward zero, saturating."""
    values = np.asarray(values)
    if np.isnan(values).any():
        raise ValueError("e2m3 has no code for NaN")
    return np.asarray(np.searchsorted(MIDPOINTS, np.abs(values), side="left") | np.signbit(values) * SIGN, np.uint8)


def decode(codes: ArrayLike) -> NDArray[np.float32]:
    return np.asarray(np.concatenate([MAGNITUDES, -MAGNITUDES])[_checked(codes)])


def pack(codes: ArrayLike) -> NDArray[np.uint8]:
    """Pack codes along the last axis. Code i takes bits 6i to 6i+5 of a little-endian stream: four fill three bytes."""
    return _regroup(_checked(codes), BITS, 8)


def unpack(packed: ArrayLike) -> NDArray[np.uint8]:
    return _regroup(np.asarray(packed, np.uint8), 8, BITS)


def _checked(codes: ArrayLike) -> NDArray[np.uint8]:
    codes = np.asarray(codes)
    if ((codes < 0) | (codes >= 2**BITS)).any():
        raise ValueError("an e2m3 code is from 0 to 63")
    return codes.astype(np.uint8)


def _regroup(items: NDArray[np.uint8], old_bits: int, new_bits: int) -> NDArray[np.uint8]:
    *outer, count = items.shape
    if count * old_bits % 24:
        raise ValueError(f"the last axis has {count} items, and needs a multiple of {24 // old_bits}")
    groups = items.reshape(*outer, count * old_bits // 24, 24 // old_bits).astype(np.uint32)
    words = np.bitwise_or.reduce(groups << np.arange(0, 24, old_bits, dtype=np.uint32), axis=-1)
    parts = words[..., None] >> np.arange(0, 24, new_bits, dtype=np.uint32) & (2**new_bits - 1)
    return np.asarray(parts.reshape(*outer, count * old_bits // new_bits), np.uint8)
