"""One side of a paged cache, with its scales. This file needs no Triton."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

HEAD_DIMS = (64, 128, 256)


@dataclass(frozen=True)
class Pages:
    """K or V. A channel's value is `centre + scale * code`.

    With a `balance`, that is the value after the rotation: `(values * balance) @ hadamard`.
    """

    # By page, KV head and token: bf16, or else the codes' bytes as `bits.py` lays them out. Pages may lie apart.
    data: torch.Tensor
    scale: torch.Tensor  # float32, by KV head and channel
    centre: torch.Tensor
    balance: torch.Tensor | None = None


def e2m3_grids(side: Mapping[str, Any], device: str | torch.device) -> dict[str, torch.Tensor]:
    """Read the `scale`, the `centre` and any `balance` of one side of a layer of a kv_scales.json."""
    stored = side.get("rotated") or side
    keys = [key for key in ("scale", "centre", "balance") if key in stored]
    return {key: torch.tensor(stored[key], dtype=torch.float32, device=device) for key in keys}
