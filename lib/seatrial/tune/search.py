"""Which settings to boot next, when to give a trial up, and which is best. It needs the `tune` extra."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from seatrial.tune.estimates import estimate, noise_of
from seatrial.tune.space import Point, Space

RANDOM_TRIALS = 5  # before there is anything to learn from
PROPOSALS = 4  # of the sampler, for each trial
OPTIMISM = 1.5  # in standard errors
HOPELESS = 2.0  # in standard errors below the best


@dataclass
class Search:
    """Scores are logarithms, and higher is better. No settings are proposed twice."""

    space: Space
    seed: int = 0
    scores: dict[Point, list[float]] = field(default_factory=dict)
    passed: set[Point] = field(default_factory=set)  # those that may be chosen
    failed: set[Point] = field(default_factory=set)  # ruled out, with a boot or without

    def next_point(self) -> Point | None:
        """Return the most promising of the sampler's proposals and their neighbours. None if all have been tried."""
        tried = {*self.scores, *self.failed}
        rng = random.Random(f"{self.seed} {len(tried)}")
        untried = [point for point in itertools.product(*map(range, self.space.sizes)) if point not in tried]
        if len(self.scores) < RANDOM_TRIALS or len(untried) <= 1:
            return self._least_tried(rng.sample(untried, min(len(untried), 2 * PROPOSALS)))
        near = {point for proposal in self._proposals(rng) for point in self._around(proposal)}
        candidates = sorted(near - tried) or rng.sample(untried, min(len(untried), 100))
        worth, error = estimate(self.space, self.scores, candidates)
        promise = worth + OPTIMISM * error + [math.log(self._chance_to_pass(point)) for point in candidates]
        return candidates[int(promise.argmax())]

    def add(self, point: Point, scores: list[float], *, has_passed: bool) -> None:
        self.scores[point] = scores
        self.passed |= {point} if has_passed else set()

    def is_hopeless(self, point: Point, scores: list[float]) -> bool:
        """Tell whether a trial's scores so far are clearly below those of the best that has passed."""
        if (best := self.best()) is None:
            return False
        error = noise_of(self.scores | {point: scores}) * math.sqrt(1 / len(scores) + 1 / len(self.scores[best]))
        return fmean(scores) + HOPELESS * error < fmean(self.scores[best])

    def best(self) -> Point | None:
        if not (points := sorted(self.passed)):
            return None
        return points[int(estimate(self.space, self.scores, points)[0].argmax())]

    def _proposals(self, rng: random.Random) -> Iterator[Point]:
        """Ask Optuna's tree-structured Parzen estimator. It is told that a failure is the worst result."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        kinds = optuna.distributions
        ranges: dict[str, Any] = {
            key: kinds.IntDistribution(0, size - 1) if is_ordered else kinds.CategoricalDistribution(range(size))
            for key, size, is_ordered in zip(self.space.values, self.space.sizes, self.space.is_ordered, strict=True)
        }
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=rng.randrange(2**32))
        study = optuna.create_study(direction="maximize", sampler=sampler)
        values = {point: fmean(scores) for point, scores in self.scores.items()}
        failures = rng.sample(sorted(self.failed), min(len(self.failed), 100))
        for point, value in (values | dict.fromkeys(failures, min(values.values()) - 1)).items():
            params = dict(zip(ranges, point, strict=True))
            study.add_trial(optuna.trial.create_trial(params=params, distributions=ranges, value=value))
        for _ in range(PROPOSALS):
            params = study.ask(ranges).params
            yield tuple(params[key] for key in ranges)

    def _around(self, point: Point) -> Iterator[Point]:
        for key, size in enumerate(self.space.sizes):
            yield from ((*point[:key], index, *point[key + 1 :]) for index in range(size))

    def _chance_to_pass(self, point: Point) -> float:
        """Judge by the point's riskiest value: one that has only ever failed is likely to fail again."""
        chances = [1.0]
        for key, index in enumerate(point):
            failures = sum(other[key] == index for other in self.failed)
            successes = sum(other[key] == index for other in self.scores if other not in self.failed)
            chances.append(1 if successes else 1 / (1 + failures))
        return min(chances)

    def _least_tried(self, candidates: list[Point]) -> Point | None:
        """Return the candidate with the most values that have not been tried, so that the first trials spread out."""

        def repeats(point: Point) -> float:
            seen = sum(a == b for other in self.scores for a, b in zip(point, other, strict=True))
            return (1 + seen) / self._chance_to_pass(point)

        return min(candidates, key=repeats, default=None)
