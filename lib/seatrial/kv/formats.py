"""What each cache format does to K and V."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import scipy.linalg
import torch

from seatrial import e2m3
from seatrial.kv.tap import Place
from seatrial.models.scales import FP8_MAX, Rotated, Scales, Side

Grid = tuple[torch.Tensor, torch.Tensor]  # the centre and the scale


def round_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


def round_e2m3(values: torch.Tensor) -> torch.Tensor:
    """Compute `e2m3.decode(e2m3.encode(values))` on the values' own device, several times as fast as a search."""
    size = values.abs().clamp_(max=e2m3.MAX)
    step = torch.where(size > 4, 0.5, torch.where(size > 2, 0.25, 0.125))
    return size.div_(step).sub_(0.5).ceil_().mul_(step).copysign_(values)


def rotate(values: torch.Tensor, most_channels: int = 1024) -> torch.Tensor:
    """Apply the Hadamard transform, which is its own inverse, to blocks of the largest power of two that fits."""
    dim = values.shape[-1]
    size = min(dim & -dim, most_channels)
    return (values.unflatten(-1, (-1, size)) @ _hadamard(size, values.device)).flatten(-2)


@functools.cache
def _hadamard(size: int, device: torch.device) -> torch.Tensor:
    return torch.tensor(scipy.linalg.hadamard(size) * size**-0.5, dtype=torch.float32, device=device)


class CacheFormat(Protocol):
    @property
    def bits(self) -> float:
        """For each value, with its share of any scales that the cache holds."""

    def round_trip(self, place: Place, values: torch.Tensor) -> torch.Tensor: ...

    def count_saturated(self, place: Place, values: torch.Tensor) -> int: ...


@dataclass(frozen=True)
class Format:
    """A format whose scales are fixed by calibration."""

    bits: int
    largest: float
    rounding: Callable[[torch.Tensor], torch.Tensor]
    grids: dict[Place, Grid]
    balances: dict[Place, torch.Tensor] = field(default_factory=dict)  # of the places that are rotated

    def scaled(self, place: Place, values: torch.Tensor) -> torch.Tensor:
        centre, scale = self.grids[place]
        return ((rotate(values * self.balances[place]) if place in self.balances else values) - centre) / scale

    def round_trip(self, place: Place, values: torch.Tensor) -> torch.Tensor:
        centre, scale = self.grids[place]
        stored = self.rounding(self.scaled(place, values)) * scale + centre
        return rotate(stored) / self.balances[place] if place in self.balances else stored

    def count_saturated(self, place: Place, values: torch.Tensor) -> int:
        return int((self.scaled(place, values).abs() > self.largest).sum())


def formats(scales: Scales, device: torch.device, *, with_unrotated: bool = False) -> dict[str, Format]:
    def grid(values: float | list[list[float]]) -> torch.Tensor:
        tensor = torch.tensor(values, dtype=torch.float32, device=device)
        return tensor[:, None] if tensor.dim() else tensor

    def grids(rule: Callable[[Side], Grid]) -> dict[Place, Grid]:
        return {place: rule(side) for place, side in scales.sides().items()}

    def six_bit(stored: Side | Rotated) -> Grid:
        return grid(stored.centre), grid(stored.scale)

    fp8, six = (8, FP8_MAX, round_fp8), (e2m3.BITS, e2m3.MAX, round_e2m3)
    balances = {place: grid(side.rotated.balance) for place, side in scales.sides().items() if side.rotated}
    return {
        "fp8": Format(*fp8, grids(lambda side: (grid(0), grid(1)))),
        "fp8-calibrated": Format(*fp8, grids(lambda side: (grid(0), grid(side.fp8_scale)))),
        "e2m3-amax": Format(*six, grids(lambda side: six_bit(Side.by_amax(side.amax)))),
        **({"e2m3-unrotated": Format(*six, grids(six_bit))} if with_unrotated else {}),
        "e2m3": Format(*six, grids(lambda side: six_bit(side.rotated or side)), balances),
    }
