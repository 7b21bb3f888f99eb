"""Scales, the expected bytes, and a paged cache whose unused slots are poisoned."""

import numpy as np
import torch

from research.float64 import attention as attention
from research.float64 import hadamard
from research.kernel.cache import Cache
from seatrial import e2m3
from tests.kernel.conftest import DEVICE

NO_PAGE = 2**30
X_BITS, Y_BITS = (7, 8, 9, 10, 11, 15), (4, 5, 6, 13, 14, 12)  # of a word, for each bit of a code from the lowest


def scales(heads, dim, size=1, is_rotated=False):
    def side(size):
        scale, centre = size * (0.1 + torch.rand(heads, dim)), size * torch.randn(heads, dim)
        grids = {"scale": scale.tolist(), "centre": centre.tolist()}
        rotated = grids | {"balance": (0.5 + torch.rand(heads, dim)).tolist()} if is_rotated else None
        return grids | {"amax": (9 * scale).tolist(), "rotated": rotated}

    return {"k": side(size), "v": side(1 / size)}


def scaled(values, pages):
    if pages.balance is not None:
        values = values.double() * pages.balance.cpu() @ hadamard(values.shape[-1])
    return (values.float() - pages.centre.cpu()) / pages.scale.cpu()


def expected_codes(format, values, pages):
    """By the numpy codec and by torch's own fp8."""
    if format == "bf16":
        return values.bfloat16()
    if format == "fp8":
        return scaled(values, pages).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return in_planes(e2m3.encode(scaled(values, pages).numpy()))


def in_planes(codes):
    """Lay the codes out as research/kernel/bits.py draws it, one bit at a time."""
    pieces = codes.reshape(*codes.shape[:-1], 8, codes.shape[-1] // 8).astype(np.uint16)
    planes = np.zeros((*codes.shape[:-1], 3, pieces.shape[-1]), np.uint16)
    places = [[(plane, bit) for bit in bits] for bits in (X_BITS, Y_BITS) for plane in range(3)]
    places += [[*((plane, bit) for bit in range(4)), (2, 2 * plane), (2, 2 * plane + 1)] for plane in range(2)]
    for piece, own in enumerate(places):
        for number, (plane, bit) in enumerate(own):
            planes[..., plane, :] |= (pieces[..., piece, :] >> number & 1) << bit
    return torch.from_numpy(planes.reshape(*codes.shape[:-1], 3 * pieces.shape[-1]).view(np.uint8))


def stored(format, values, pages):
    codes = expected_codes(format, values, pages)
    if format == "fp8":
        codes = codes.view(torch.float8_e4m3fn)
    elif format == "e2m3":
        codes = torch.from_numpy(e2m3.decode(e2m3.encode(scaled(values, pages).numpy())))
    held = codes.double() * pages.scale.cpu().double() + pages.centre.cpu().double()
    return held if pages.balance is None else held @ hadamard(held.shape[-1]) / pages.balance.cpu()


def paged(format, ks, vs, page_size, layer=None):
    """The cache, its table of shuffled pages, and the lengths."""
    counts = [-(-len(k) // page_size) for k in ks]
    cache = Cache.empty(format, sum(counts) + 2, page_size, *ks[0].shape[1:], DEVICE, layer)
    free = (1 + torch.randperm(sum(counts) + 1)).split([*counts, 1])  # page 0 stays poisoned
    table = torch.full((len(ks), max(counts) + 1), NO_PAGE, dtype=torch.int32)
    for pages, sequences in ((cache.k, ks), (cache.v, vs)):
        pages.data.view(torch.uint8).fill_(255)  # NaN in bf16 and fp8, and the largest size in e2m3
        for number, values in enumerate(sequences):
            table[number, : counts[number]], at = free[number], torch.arange(len(values))
            pages.data[free[number][at // page_size], :, at % page_size] = expected_codes(format, values, pages).to(
                DEVICE
            )
    return cache, table.to(DEVICE), torch.tensor([len(k) for k in ks], dtype=torch.int32, device=DEVICE)


def assert_close(out, expected, tolerance):
    """For each query and head by itself, so that a wrong one cannot hide among the others."""
    error = (out.cpu().double() - expected).norm(dim=-1)
    assert (error <= tolerance * expected.norm(dim=-1)).all(), (error / expected.norm(dim=-1)).nan_to_num(0).max()
