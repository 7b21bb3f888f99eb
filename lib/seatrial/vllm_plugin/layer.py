"""One attention layer on the engine's pool: which requests of a step take the kernel, and which the torch path."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from . import CannotServe, torch_path
from .kernel.pages import Pages, e2m3_grids

KERNEL_TOKENS = range(1, 5)  # of one request in one step


def has_kernels(device: torch.device) -> bool:
    """Tell whether Triton runs there. Its interpreter lets tests take a GPU's route on a CPU."""
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


@dataclass(frozen=True)
class KernelRequests:
    """Requests with the same number of new tokens, for one call of the kernel."""

    tokens: torch.Tensor | slice  # their places in the step
    table: torch.Tensor
    lengths: torch.Tensor


@dataclass(frozen=True)
class TorchRequest:
    tokens: slice
    table: torch.Tensor
    length: int


@dataclass(frozen=True)
class EngineStep:
    """What every layer needs to know of one step of the engine."""

    slots: torch.Tensor
    appends_by_kernel: bool
    by_kernel: list[KernelRequests]
    by_torch: list[TorchRequest]

    @classmethod
    def of(
        cls, starts: Sequence[int], lengths: torch.Tensor, table: torch.Tensor, slots: torch.Tensor, use_kernels: bool
    ) -> EngineStep:
        """`starts` are where each request's new tokens begin, and where the last one's end."""
        counts, by_kernel = [end - start for start, end in pairwise(starts)], []
        taken = sorted(set(counts) & set(KERNEL_TOKENS)) if use_kernels else []
        for count in taken:
            rows = [row for row, own in enumerate(counts) if own == count]
            if len(rows) == len(counts):  # the usual decode step, which must not wait for the GPU
                by_kernel.append(KernelRequests(slice(0, starts[-1]), table[: len(rows)].contiguous(), lengths))
            else:
                tokens = [starts[row] + offset for row in rows for offset in range(count)]
                by_kernel.append(KernelRequests(torch.tensor(tokens, device=table.device), table[rows], lengths[rows]))
        rest = [row for row, count in enumerate(counts) if count and count not in taken]
        known = lengths.tolist() if rest else []
        by_torch = []
        for row in rest:  # a long prefill goes in parts, each as if the request ended there
            end = starts[row + 1]
            for first, last in pairwise([*range(starts[row], end, torch_path.MOST_QUERY_TOKENS), end]):
                by_torch.append(TorchRequest(slice(first, last), table[row], known[row] - (end - last)))
        return cls(slots[: starts[-1]], use_kernels, by_kernel, by_torch)


class SixBitLayer:
    """The pool is by page, then K's heads and V's, then token and byte."""

    def __init__(
        self, layer: Mapping[str, Any], heads: int, dim: int, rank: int, ranks: int, device: torch.device
    ) -> None:
        """Take this rank's `heads` from a layer of the scales. With more ranks than heads, neighbours share one."""
        self.heads, self.dim, self._grids = heads, dim, []
        for side in "kv":
            grids = e2m3_grids(layer[side], device)
            total, channels = grids["scale"].shape
            if channels != dim or max(total // ranks, 1) != heads:
                raise CannotServe(f"the scales are for {total} KV heads of {channels} channels, unlike the model's.")
            first = rank * total // ranks
            self._grids.append({name: grid[first : first + heads].clone() for name, grid in grids.items()})

    def page_shape(self, page_size: int) -> tuple[int, int, int]:
        return 2 * self.heads, page_size, self.dim * 6 // 8

    def sides(self, pool: torch.Tensor) -> tuple[Pages, Pages]:
        return Pages(pool[:, : self.heads], **self._grids[0]), Pages(pool[:, self.heads :], **self._grids[1])

    def append(self, pool: torch.Tensor, step: EngineStep, keys: torch.Tensor, values: torch.Tensor) -> None:
        (k, v), count = self.sides(pool), len(step.slots)
        if step.appends_by_kernel:
            from .kernel.cache import Cache

            Cache("e2m3", k, v).append(keys[:count], values[:count], step.slots)
        else:
            torch_path.append(k, keys[:count], step.slots)
            torch_path.append(v, values[:count], step.slots)

    def attend(self, pool: torch.Tensor, step: EngineStep, q: torch.Tensor, scale: float, out: torch.Tensor) -> None:
        """`q` and `out` are by token, head and channel."""
        k, v = self.sides(pool)
        for group in step.by_kernel:
            from .kernel.attention import decode_attention
            from .kernel.cache import Cache

            queries = q[group.tokens].unflatten(0, (len(group.table), -1))
            result = decode_attention(queries, Cache("e2m3", k, v), group.table, group.lengths, scale)
            out[group.tokens] = result.flatten(0, 1)
        for request in step.by_torch:
            out[request.tokens] = torch_path.attend(q[request.tokens], k, v, request.table, request.length, scale)
