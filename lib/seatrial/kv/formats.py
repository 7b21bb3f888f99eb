"""What each cache format does to K and V."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from seatrial import e2m3
from seatrial.kv.tap import Place
from seatrial.models.scales import FP8_MAX, Scales, Side

Grid = tuple[torch.Tensor, torch.Tensor]  # the centre and the scale


def round_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


def round_e2m3(values: torch.Tensor) -> torch.Tensor:
    """Compute `e2m3.decode(e2m3.encode(values))` on the values' own device, several times as fast as a search."""
    size = values.abs().clamp_(max=e2m3.MAX)
    step = torch.where(size > 4, 0.5, torch.where(size > 2, 0.25, 0.125))
    return size.div_(step).sub_(0.5).ceil_().mul_(step).copysign_(values)


@dataclass(frozen=True)
class Format:
    bits: int
    largest: float
    rounding: Callable[[torch.Tensor], torch.Tensor]
    grids: dict[Place, Grid]

    def scaled(self, place: Place, values: torch.Tensor) -> torch.Tensor:
        centre, scale = self.grids[place]
        return (values - centre) / scale

    def round_trip(self, place: Place, values: torch.Tensor) -> torch.Tensor:
        centre, scale = self.grids[place]
        return self.rounding(self.scaled(place, values)) * scale + centre


def formats(scales: Scales, device: torch.device) -> dict[str, Format]:
    def grid(values: float | list[list[float]]) -> torch.Tensor:
        tensor = torch.tensor(values, dtype=torch.float32, device=device)
        return tensor[:, None] if tensor.dim() else tensor

    def grids(rule: Callable[[Side], Grid]) -> dict[Place, Grid]:
        return {place: rule(side) for place, side in scales.sides().items()}

    fp8, six = (8, FP8_MAX, round_fp8), (e2m3.BITS, e2m3.MAX, round_e2m3)
    return {
        "fp8": Format(*fp8, grids(lambda side: (grid(0), grid(1)))),
        "fp8-calibrated": Format(*fp8, grids(lambda side: (grid(0), grid(side.fp8_scale)))),
        "e2m3-amax": Format(*six, grids(lambda side: (grid(0), grid(Side.by_amax(side.amax).scale)))),
        "e2m3": Format(*six, grids(lambda side: (grid(side.centre), grid(side.scale)))),
    }
