"""The comparison of the kernels with the torch path, which an engine on a GPU must pass before it starts."""

from __future__ import annotations

from itertools import accumulate

import torch

from . import PAGE_TOKENS, CannotServe, torch_path
from .layer import EngineStep, SixBitLayer

NEW_TOKENS = (1, 1, 2, 3, 4, 1)
LENGTHS = (1, PAGE_TOKENS, PAGE_TOKENS + 1, 3, 300, 1500)  # the edges of a page, and enough to be split and merged
MOST_ROUNDED_APART = 0.01  # of the values. The two rotations round differently, so one near a tie may take either code
LARGEST_STEP = 0.5  # between two neighbouring codes
MOST_ERROR = 0.02  # of one head's result, apart from V's centre


def compare_kernels(layer: SixBitLayer, query_heads: int, dtype: torch.dtype, device: torch.device) -> None:
    """Raise CannotServe unless both append the same codes and attend alike, with this layer's own shape and scales."""
    chance = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=chance, dtype=torch.float32, device="cpu").to(device)

    # All the requests read the same tokens, from shuffled pages.
    tokens, pages = max(LENGTHS), -(-max(LENGTHS) // PAGE_TOKENS)
    table = torch.randperm(pages, generator=chance, dtype=torch.int32, device="cpu").to(device)
    slots = (table[:, None].long() * PAGE_TOKENS + torch.arange(PAGE_TOKENS, device=device)).flatten()[:tokens]
    pools = torch.full((2, pages, *layer.page_shape(PAGE_TOKENS)), 255, dtype=torch.uint8, device=device)
    k, v = layer.sides(pools[0])
    new = [torch_path.restore(side, 2 * normal(tokens, layer.heads, layer.dim)).to(dtype) for side in (k, v)]
    for pool, use_kernels in zip(pools, (False, True), strict=True):
        layer.append(pool, EngineStep(slots, use_kernels, [], []), *new)
    apart = (torch_path.unpack(pools[0]) - torch_path.unpack(pools[1])).abs()
    if (share := float((apart > 0).float().mean())) > MOST_ROUNDED_APART or apart.max() > LARGEST_STEP:
        raise CannotServe(f"the append kernel and the torch path differ in {share:.3%} of the values.")

    # Scores of about 1 leave every token some weight, so that a lost or an extra one shows.
    group = query_heads // layer.heads
    key_size = 2 * (k.scale if k.balance is None else k.scale.mean(-1, keepdim=True) / k.balance)
    q = (normal(sum(NEW_TOKENS), query_heads, layer.dim) / key_size.repeat_interleave(group, dim=0)).to(dtype)
    starts, lengths = [0, *accumulate(NEW_TOKENS)], torch.tensor(LENGTHS, dtype=torch.int32, device=device)
    results = torch.full((2, *q.shape), torch.nan, dtype=dtype, device=device)
    for out, use_kernels in zip(results, (False, True), strict=True):
        step = EngineStep.of(starts, lengths, table.expand(len(LENGTHS), -1), slots, use_kernels)
        layer.attend(pools[0], step, q, layer.dim**-0.5, out)
    expected, given = results.float()
    centre = torch_path.restore(v, torch.zeros_like(v.scale)).repeat_interleave(group, dim=0)
    rounding = torch.finfo(dtype).eps * expected.norm(dim=-1)
    error = float((((given - expected).norm(dim=-1) - rounding) / (expected - centre).norm(dim=-1)).max())
    if not error <= MOST_ERROR:
        raise CannotServe(f"the decode kernel and the torch path differ by {error:.1%}.")
