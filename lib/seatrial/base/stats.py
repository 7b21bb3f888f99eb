"""Student's t-interval, for every verdict that rests on noisy figures. SciPy is imported on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95
TRIALS = 200_000
LEAST_ROUNDS = 3  # two say almost nothing about the noise


def t_half_width(standard_error: float, degrees_of_freedom: float, tail: float = (1 - CONFIDENCE) / 2) -> float:
    """Return half the width of a t-interval. `tail` is the chance that the truth lies beyond one given end."""
    from scipy.special import stdtrit

    return -float(stdtrit(degrees_of_freedom, tail)) * standard_error


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float | None
    high: float | None
    count: int

    @classmethod
    def of(cls, values: Sequence[float], weights: Sequence[float] | None = None) -> Interval:
        """Return the weighted mean with its two-sided 95% interval, which needs at least two values."""
        shares = [weight / sum(weights) for weight in weights] if weights else [1 / len(values)] * len(values)
        mean = sum(share * value for share, value in zip(shares, values, strict=True))
        count = 1 / sum(share**2 for share in shares)  # the effective sample size
        if count < 1.99:
            return cls(mean, None, None, len(values))
        variance = sum(share * (value - mean) ** 2 for share, value in zip(shares, values, strict=True))
        half = t_half_width(math.sqrt(variance / (count - 1)), count - 1)
        return cls(mean, mean - half, mean + half, len(values))

    def __str__(self) -> str:
        return f"{self.mean:+.3f}" + ("" if self.low is None else f" ({self.low:+.3f} to {self.high:+.3f})")


@functools.cache
def tail_at_each_look(overall: float, rounds: int) -> float:
    """Return the one-sided level for each round at which equal arms cross, in any round, with the chance `overall`.

    This is Pocock's bound for the t-test. It has no closed form, so it comes from seeded trials.
    """
    import numpy as np
    from scipy.special import stdtr, stdtrit

    rng = np.random.RandomState(0)  # the one generator whose numbers numpy promises never to change
    total, squares, least = np.zeros(TRIALS), np.zeros(TRIALS), np.ones(TRIALS)
    looks = max(rounds, LEAST_ROUNDS)
    for count in range(1, looks + 1):
        draw = rng.standard_normal(TRIALS)
        total, squares = total + draw, squares + draw**2
        if count >= LEAST_ROUNDS:
            t = total / np.sqrt((count * squares - total**2) / (count - 1))
            near = t > -stdtrit(count - 1, 2 * overall)  # the rest cannot matter, and the t distribution is slow
            least[near] = np.minimum(least[near], stdtr(count - 1, -t[near]))
    # Bonferroni's bound stands in where the trials are too few to tell.
    return float(np.quantile(least, overall)) if overall * TRIALS >= 100 else overall / (looks - LEAST_ROUNDS + 1)
