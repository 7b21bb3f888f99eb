"""Chart layout. Positions are in percent of the frame, so a chart fits any width and its text keeps its size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

Point = tuple[float, float]

TICKS = 4
# Where a dot's label may go, best first: the offset of its middle, in pixels.
LABEL_OFFSETS = ((0, -13), (0, 13), (-13, 0), (13, 0))
LABEL_ROOM_PX = 10
NARROWEST_FRAME_PX = 250  # on a phone


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float
    label: Callable[[float], str]

    @classmethod
    def around(cls, values: Iterable[float], label: Callable[[float], str] = "{:,.6g}".format) -> Axis:
        """Fit an axis around the values, with its ends and ticks at round numbers."""
        values = list(values)
        low, high = min(values), max(values)
        least_step = (high - low) / TICKS or abs(high) / 100 or 1
        power = 10 ** math.floor(math.log10(least_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
        first = math.floor(low / step)
        return cls(first * step, max(math.ceil(high / step), first + 1) * step, step, label)

    def at(self, value: float) -> float:
        return round(100 * min(max((value - self.low) / (self.high - self.low), 0), 1), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (self.low + self.step * i for i in range(round((self.high - self.low) / self.step) + 1))
        return [(self.at(value), self.label(round(value, 12) + 0.0)) for value in values]


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    label: str = ""
    is_doubtful: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    dots: Sequence[Dot] = ()


@dataclass(frozen=True)
class Chart:
    title: str  # of the y axis
    x_title: str
    x: Axis
    y: Axis
    series: list[Series]
    limit: float | None = None
    bands: list[tuple[float, float, str, str]] = field(default_factory=list)  # from, to, kind, name

    def path(self, series: Series) -> str:
        return " ".join(f"{self.x.at(x):g},{100 - self.y.at(y):g}" for x, y in series.points)

    def labels(self, height_px: int) -> list[tuple[Dot, int, int]]:
        """Return each labelled dot with its label's offset. A label is left out if it would cover a dot or a label."""
        dots = [dot for series in self.series for dot in series.dots]
        places = [(self.x.at(dot.x) * NARROWEST_FRAME_PX / 100, -self.y.at(dot.y) * height_px / 100) for dot in dots]
        taken, placed = list(places), []
        for dot, (x, y) in zip(dots, places, strict=True):
            for dx, dy in LABEL_OFFSETS if dot.label else ():
                if all(math.dist((x + dx, y + dy), other) >= LABEL_ROOM_PX for other in taken):
                    taken.append((x + dx, y + dy))
                    placed.append((dot, dx, dy))
                    break
        return placed


def thinned(points: Sequence[Point], most: int, worst: Callable[..., Point]) -> list[Point]:
    """Reduce the points to `most`. Each is the `worst` (min or max) of its stretch, so that no peak is lost."""
    stride = math.ceil(len(points) / most) or 1
    return [worst(points[at : at + stride], key=lambda point: point[1]) for at in range(0, len(points), stride)]
