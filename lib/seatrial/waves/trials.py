"""From queues to trials, and from a trial's attempts to its state. Pure."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal

from seatrial.base.console import plain
from seatrial.base.files import content_hash
from seatrial.fleet.targetfile import PLACEHOLDER, SEED, Purge, Queue, TargetSpec

State = Literal["done", "pending", "failed", "quarantined"]
Params = dict[str, Any]


@dataclass(frozen=True)
class Attempt:
    figures: dict[str, float]
    error: str | None
    worker: str
    seconds: float
    ended: float


@dataclass
class Trial:
    id: str
    queue: str
    spec: Queue
    params: Params
    purge: Purge
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def argv(self) -> list[str]:
        """The command, filled in in one pass, so that a value that looks like a placeholder stays as it is."""
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in self.params.items()}
        texts["trial"] = self.id
        words = self.spec.command or []
        return [PLACEHOLDER.sub(lambda found: texts[found[2]] if found[2] else found[0][1:-1], word) for word in words]

    @property
    def result(self) -> dict[str, float] | None:
        return next((attempt.figures for attempt in self.attempts if self.fault(attempt) is None), None)

    @property
    def value(self) -> float:
        return (self.result or {})[str(self.spec.metric)]

    @property
    def state(self) -> State:
        if self.result is not None:
            return "done"
        fault = self.fault(self.attempts[-1]) if len(self.attempts) >= self.purge.max_attempts else None
        return fault[0] if fault else "pending"

    def fault(self, attempt: Attempt) -> tuple[State, str] | None:
        """Judge an attempt. This is done on reading, so that a changed rule applies to stored results too."""
        if attempt.error:
            return "failed", attempt.error
        for name, value in attempt.figures.items():
            low, high = self.purge.plausible[name].bounds if name in self.purge.plausible else (-math.inf, math.inf)
            if not (math.isfinite(value) and low <= value <= high):
                return "quarantined", f"its {name} is {value:g}"
        if self.spec.metric not in attempt.figures:
            return "failed", f"its last line is not a JSON object with a number for {self.spec.metric!r}"
        return None


@dataclass(frozen=True)
class Config:
    """The trials that differ only in their seed."""

    params: Params
    done: list[Trial]
    is_whole: bool  # no seed of it failed

    def mean(self, figure: str) -> float | None:
        values = [(trial.result or {}).get(figure) for trial in self.done]
        return None if None in values else sum((value or 0) / len(values) for value in values)

    @property
    def value(self) -> float:
        return sum(trial.value / len(self.done) for trial in self.done)


def read_figures(last_line: str) -> dict[str, float]:
    try:
        printed = json.loads(last_line, parse_int=float)
        return {
            plain(name): float(value)
            for name, value in printed.items()
            if type(value) is float or str(value).lower() in ("nan", "inf", "-inf", "infinity", "-infinity")
        }
    except (ValueError, AttributeError, RecursionError):
        return {}


def expand(target: TargetSpec, attempts: Mapping[str, list[Attempt]]) -> dict[str, list[Trial]]:
    """Return each queue's trials. A battery has none until the queue that it reruns has ended."""
    queues: dict[str, list[Trial]] = {}
    for name in sorted(target.queue, key=lambda name: bool(target.queue[name].battery_of)):
        spec = target.resolved(name)
        if not spec.battery_of:
            points = [dict(zip(spec.grid, values, strict=True)) for values in product(*spec.grid.values())]
            configs = [config | point for config in spec.configs or [{}] for point in points]
        elif any(trial.state == "pending" for trial in queues[spec.battery_of]):
            configs = []
        else:
            configs = [config.params for config in ranked(queues[spec.battery_of])[: spec.top]]
        trials = {trial.id: trial for trial in _seeded(name, spec, configs, target.purge)}
        for trial in trials.values():
            trial.attempts = list(attempts.get(trial.id, ()))
        queues[name] = list(trials.values())
    return {name: queues[name] for name in target.queue}


def ranked(trials: Sequence[Trial]) -> list[Config]:
    """Rank configs by their mean over seeds, best first. One that lost a seed comes after all that did not."""
    if not any(trial.state == "done" for trial in trials):
        return []
    import pandas as pd

    keys, rows = [json.dumps(_without_seed(trial.params), sort_keys=True) for trial in trials], []
    for _, group in pd.Series(list(trials), dtype=object).groupby(keys, sort=False):
        if done := [trial for trial in group if trial.state == "done"]:
            config = Config(_without_seed(done[0].params), done, len(done) == len(group))
            # Not pandas' mean, which rounds otherwise: a tie would change sides, and a stored battery its configs.
            rows.append((config, not config.is_whole, config.value * sign(done[0].spec.better)))
    table = pd.DataFrame(rows, columns=["config", "lost_a_seed", "score"])
    return list(table.sort_values(["lost_a_seed", "score"], kind="stable")["config"])


def sign(better: str | None) -> int:
    """Return the factor that makes lower better for a figure."""
    return -1 if better == "higher" else 1


def shown(params: Params) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items()) or "no parameters"


def _seeded(name: str, spec: Queue, configs: Iterable[Params], purge: Purge) -> Iterator[Trial]:
    recipe = content_hash([name, spec.command, spec.env])
    for config in configs:
        for params in [config | {SEED: seed} for seed in spec.seeds] if spec.seeds else [config]:
            yield Trial(content_hash([recipe, params]), name, spec, params, purge)


def _without_seed(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != SEED}
