"""Each cache format against the unquantized model, on held-out text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from seatrial.kv import tap
from seatrial.kv.corpus import Window
from seatrial.kv.formats import CacheFormat

SCORED = 1024  # positions of a window. All logits of a long one would not fit in memory
SLICE = 128
WORST = 3


@dataclass
class Tally:
    positions: int = 0
    kl: float = 0
    agreed: int = 0
    values: dict[tap.Place, torch.Tensor] = field(default_factory=lambda: defaultdict(lambda: torch.zeros(4).double()))

    def round_trip(self, form: CacheFormat, place: tap.Place, values: torch.Tensor) -> torch.Tensor:
        cached, clipped = form.round_trip(place, values), form.count_saturated(place, values)
        spread = (values - values.mean(1, keepdim=True)).square().sum()  # attention cannot tell tokens apart by a mean
        self.values[place] += torch.tensor([values.numel(), clipped, (cached - values).square().sum(), spread])
        return cached

    def compare(self, reference: torch.Tensor, logits: torch.Tensor) -> None:
        self.positions += len(logits)
        self.agreed += int((reference.argmax(-1) == logits.argmax(-1)).sum())
        self.kl += float(kl_by_position(reference, logits).sum())

    def figures(self, bytes_per_token: int) -> dict[str, Any]:
        places = {place: totals.tolist() for place, totals in self.values.items()}
        layers = [
            {"layer": layer, "side": side, "error": math.sqrt(error / (spread or 1)), "saturation": clipped / count}
            for (layer, side), (count, clipped, error, spread) in places.items()
        ]
        return {
            "kl": max(self.kl / self.positions, 0.0),
            "top1": self.agreed / self.positions,
            "saturation": sum(totals[1] for totals in places.values()) / sum(totals[0] for totals in places.values()),
            "bytes_per_token": bytes_per_token,
            "worst_layers": sorted(layers, key=lambda layer: layer["error"], reverse=True)[:WORST],
        }


def kl_by_position(reference: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    parts = []
    for pair in zip(reference.split(SLICE), logits.split(SLICE), strict=True):
        true, given = (side.float().log_softmax(-1) for side in pair)
        parts.append((true.exp() * (true - given)).nan_to_num(0).sum(-1, dtype=torch.float64))  # 0 x -inf is 0
    return torch.cat(parts)


def score(
    model: Any, windows: Iterable[Window], formats: Mapping[str, CacheFormat], values_per_token: int
) -> dict[str, dict[str, Any]]:
    tallies = {name: Tally() for name in formats}
    for window in windows:
        reference = tap.run(model, window, lambda _, values: values, SCORED)
        for name, tally in tallies.items():
            tally.compare(reference, tap.run(model, window, partial(tally.round_trip, formats[name]), SCORED))
    return {name: tally.figures(int(values_per_token * formats[name].bits / 8)) for name, tally in tallies.items()}
