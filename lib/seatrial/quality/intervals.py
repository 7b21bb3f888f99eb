"""Exact 95% intervals for a score, and for the difference of two scores on the same questions. Pure."""

import functools
import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, betaincinv, gammaln, xlog1py, xlogy

TAIL = 0.025  # the chance that the truth lies beyond one end
Z = 1.96
CHANGE_RATES = 60  # how many values of the unknown share of changed answers are tried
HALVINGS = 15


def score_interval(right: int, asked: int) -> tuple[float, float]:
    """Return the Clopper-Pearson interval."""
    low = betaincinv(right, asked - right + 1, TAIL) if right else 0
    high = betaincinv(right + 1, asked - right, 1 - TAIL) if right < asked else 1
    return float(low), float(high)


def difference_interval(better: int, worse: int, asked: int) -> tuple[float, float]:
    """Return the interval of (better - worse) / asked. It holds however many answers could have changed.

    The usual exact interval takes that number as fixed, and so calls two lanes equal after a few agreeing answers.
    """
    return _lower_bound(better, worse, asked), -_lower_bound(worse, better, asked)


@functools.lru_cache(maxsize=4096)
def _lower_bound(better: int, worse: int, asked: int) -> float:
    """Return Buehler's bound: the least difference at which an outcome this good or better has a chance over TAIL."""
    least_better = _least_better(_rank(np.array(better), np.array(worse), asked) - 1e-12, asked)
    low, high = -1.0, (better - worse) / asked
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if _highest_chance(middle, least_better, asked) > TAIL else (middle, high)
    return low


def _rank(better: NDArray[np.int64], worse: NDArray[np.int64], asked: int) -> NDArray[np.float64]:
    """Order the outcomes, by Bonett and Price's approximate lower bound."""
    up, down = (better + 1) / (asked + 2), (worse + 1) / (asked + 2)
    return np.asarray(up - down - Z * np.sqrt((up + down - (up - down) ** 2) / (asked + 2)))


def _least_better(rank: NDArray[np.float64], asked: int) -> NDArray[np.int64]:
    """Return, for each number of changed answers, how many must be better to reach the rank."""
    changed = np.arange(asked + 1)
    low, high = np.zeros_like(changed), changed + 1
    while (is_open := low < high).any():
        middle = np.minimum((low + high) // 2, changed)
        reaches = _rank(middle, changed - middle, asked) >= rank
        low, high = np.where(is_open & ~reaches, middle + 1, low), np.where(is_open & reaches, middle, high)
    return low


def _highest_chance(difference: float, least_better: NDArray[np.int64], asked: int) -> float:
    """Return the chance of reaching the rank, at the share of changed answers that makes it highest."""
    rates = (abs(difference) + (1 - abs(difference)) * np.linspace(0, 1, CHANGE_RATES) ** 2)[:, None].clip(1e-12, 1)
    reach = math.ceil(2.5 * math.sqrt(asked)) + 5  # five standard deviations
    around = np.rint(rates * asked).astype(int) + np.arange(-reach, reach + 1)
    changed = around.clip(0, asked)
    ways = gammaln(asked + 1) - gammaln(changed + 1) - gammaln(asked - changed + 1)
    weights = np.exp(ways + xlogy(changed, rates) + xlog1py(asked - changed, -rates)) * (changed == around)
    reached = bdtrc(least_better[changed] - 1, changed, ((rates + difference) / (2 * rates)).clip(0, 1))
    return float((weights * reached).sum(axis=1).max())
