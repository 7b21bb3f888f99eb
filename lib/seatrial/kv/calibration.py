"""Each channel's range, balance, centre and scale, from two passes over the text. Only running totals are kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from seatrial import e2m3
from seatrial.kv import tap
from seatrial.kv.corpus import Window
from seatrial.kv.formats import rotate, round_e2m3
from seatrial.models.scales import LEAST_AMAX, Layer, Rotated, Side

CLIPPINGS = (0.7, 0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.2)  # of a channel's widest swing from its mean
HEADROOM = 1.15  # the same, once rotated. Other text swings wider, and a float loses little by room to spare
LEAST_SIZE = 0.05  # of a head's median channel. One that is nearly still in this text may not be in another


@dataclass
class Channels:
    """The running totals of one layer's K or V. Each tensor is by KV head, one, and channel."""

    low: torch.Tensor
    high: torch.Tensor
    total: torch.Tensor
    first_total: torch.Tensor
    tokens: int = 0
    windows: int = 0
    squares: torch.Tensor | float = 0

    @classmethod
    def like(cls, values: torch.Tensor) -> Channels:
        first = values[:, :1]
        return cls(first.clone(), first.clone(), torch.zeros_like(first).double(), torch.zeros_like(first).double())

    def add(self, values: torch.Tensor) -> None:
        self.low = torch.minimum(self.low, values.amin(1, keepdim=True))
        self.high = torch.maximum(self.high, values.amax(1, keepdim=True))
        self.total += values.sum(1, keepdim=True)
        self.squares += values.double().square().sum(1, keepdim=True)
        self.first_total += values[:, :1]
        self.tokens += values.shape[1]
        self.windows += 1

    def deviation(self) -> torch.Tensor:
        return (self.squares / self.tokens - (self.total / self.tokens).square()).clamp(min=0).sqrt().float()

    def candidates(self, clippings: Iterable[float] = CLIPPINGS) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a centre and a scale for each clipping. The centre is the mean, moved so the first token is exact."""
        mean, first = (self.total / self.tokens).float(), (self.first_total / self.windows).float()
        swing = torch.maximum(self.high - mean, mean - self.low).clamp(min=LEAST_AMAX)
        scales = torch.stack([swing * clipping / e2m3.MAX for clipping in clippings])
        return first - round_e2m3((first - mean) / scales) * scales, scales


def calibrate(model: Any, windows: Callable[[], Iterable[Window]]) -> dict[int, Layer]:
    channels, balances = _ranges_and_balances(model, windows())
    candidates = {place: ranges.candidates() for place, ranges in channels.items()}
    errors: dict[tap.Place, torch.Tensor] = {}
    rotated: dict[tap.Place, Channels] = {}

    def try_scales(place: tap.Place, values: torch.Tensor) -> torch.Tensor:
        by_clipping = [_error(values, centre, scale) for centre, scale in zip(*candidates[place], strict=True)]
        errors[place] = errors.get(place, 0) + torch.stack(by_clipping).double()
        turned = rotate(values * balances[place])
        rotated.setdefault(place, Channels.like(turned)).add(turned)
        return values

    for window in windows():
        tap.run(model, window, try_scales)

    def side(place: tap.Place) -> Side:
        (centre,), (scale,) = rotated[place].candidates([HEADROOM])
        served = Rotated(balance=_grid(balances[place]), centre=_grid(centre), scale=_grid(scale))
        centre, scale = (options.gather(0, errors[place].argmin(0, keepdim=True))[0] for options in candidates[place])
        amax = torch.maximum(channels[place].high, -channels[place].low)
        return Side(amax=_grid(amax), centre=_grid(centre), scale=_grid(scale), rotated=served)

    return {layer: Layer(k=side((layer, "k")), v=side((layer, "v"))) for layer in sorted(dict(channels.keys()))}


def _ranges_and_balances(
    model: Any, windows: Iterable[Window]
) -> tuple[dict[tap.Place, Channels], dict[tap.Place, torch.Tensor]]:
    """Make the first pass. A channel's balance is the root of Q's size in it over its own deviation.

    The rotation spreads the error evenly over a head's channels, and this balance makes that cost the scores least.
    Without it, one huge channel of K would drown the rest. Nothing is known of what reads V, so there Q counts as 1.
    """
    channels: dict[tap.Place, Channels] = {}
    query_squares: dict[tap.Place, torch.Tensor] = {}
    unread: list[tap.Place] = []  # the K that was just cached, until its layer attends

    def gather(place: tap.Place, values: torch.Tensor) -> torch.Tensor:
        channels.setdefault(place, Channels.like(values)).add(values)
        unread[:] = [(place[0], "k")]
        return values

    def gather_queries(queries: torch.Tensor) -> None:
        if unread:
            heads, _, dim = channels[place := unread.pop()].low.shape
            squares = queries.reshape(heads, -1, dim).square().sum(1, keepdim=True)
            query_squares[place] = query_squares.get(place, 0) + squares

    with tap.QueryTap(gather_queries):
        for window in windows:
            tap.run(model, window, gather)
    balances = {}
    for place, ranges in channels.items():
        query_size = _relative(query_squares[place].sqrt()) if place in query_squares else 1
        balances[place] = (query_size / _relative(ranges.deviation())).sqrt()
    return channels, balances


def _relative(sizes: torch.Tensor) -> torch.Tensor:
    sizes = sizes.clamp(min=LEAST_AMAX)
    return (sizes / sizes.median(-1, keepdim=True).values).clamp(min=LEAST_SIZE)


def cache_shapes(model: Any) -> dict[tap.Place, tuple[int, int]]:
    """Return the number of KV heads and of channels in each layer's K and V."""
    shapes = {}

    def note(place: tap.Place, values: torch.Tensor) -> torch.Tensor:
        shapes[place] = (values.shape[0], values.shape[2])
        return values

    tap.run(model, Window([0, 1]), note)
    return shapes


def _error(values: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Sum the squared error. The first token counts as much as all the others, since it draws as much attention.

    It is often an outlier too. Weighed like any other, it is clipped, and the result is no better than plain amax.
    """
    scaled = (values - centre) / scale
    squares = round_e2m3(scaled).sub_(scaled).square_()
    return (squares.sum(1, keepdim=True) + squares[:, :1] * values.shape[1]) * scale.square()


def _grid(values: torch.Tensor) -> list[list[float]]:
    return [[float(f"{value:.7g}") for value in head] for head in values[:, 0].tolist()]
