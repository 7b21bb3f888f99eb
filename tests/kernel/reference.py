"""Attention in float64, and a paged cache whose unused slots are poisoned."""

import numpy as np
import torch

from research.kernel.cache import Cache
from seatrial import e2m3
from tests.kernel.conftest import DEVICE

NO_PAGE = 2**30


def expected_codes(format, values, pages):
    """By the numpy codec and by torch's own fp8."""
    if format == "bf16":
        return values.bfloat16()
    scaled = (values.float() - pages.centre.cpu()) / pages.scale.cpu()
    if format == "fp8":
        return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return torch.from_numpy(e2m3.pack(e2m3.encode(scaled.numpy())))


def stored(format, values, pages):
    codes = expected_codes(format, values, pages)
    if format == "fp8":
        codes = codes.view(torch.float8_e4m3fn)
    elif format == "e2m3":
        codes = torch.from_numpy(e2m3.decode(e2m3.unpack(codes.numpy())))
    return codes.double() * pages.scale.cpu().double() + pages.centre.cpu().double()


def attention(q, k, v, scale=None):
    """One sequence. All are by token, head and channel."""
    tokens, heads, dim = q.shape
    k, v = (each.double().repeat_interleave(heads // k.shape[1], dim=1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (scale or dim**-0.5)
    scores[:, torch.arange(len(k)) > torch.arange(len(k) - tokens, len(k))[:, None]] = -np.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(0), v)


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
