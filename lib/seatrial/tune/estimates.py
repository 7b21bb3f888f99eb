"""What each setting is worth, given all the noisy measurements: a Gaussian process over the space. Pure.

The highest of twenty noisy means is mostly the luckiest. Here a setting's neighbours vouch for it, as far as the
measurements show that neighbours behave alike.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from seatrial.tune.space import Point, Space

Floats = NDArray[np.float64]

# The models that are averaged, each by how well it explains the measurements. All are in log units.
REACHES = (0.15, 0.4, 0.8, 1.5)  # how far along a key's range a value still says something
SPREADS = (0.03, 0.1, 0.3, 1.0)  # of the settings' true worth
BOOT_NOISE = 0.015  # lasts as long as a boot, so its repeats cannot show it
FIRST_NOISE = 0.1  # of one measurement, until repeats have shown it


def noise_of(measured: Mapping[Point, Sequence[float]]) -> float:
    """Return the standard deviation of one measurement. The first guess counts as one more repeat."""
    squares = sum((value - fmean(values)) ** 2 for values in measured.values() for value in values)
    return math.sqrt((squares + FIRST_NOISE**2) / (sum(len(values) - 1 for values in measured.values()) + 1))


def estimate(space: Space, measured: Mapping[Point, Sequence[float]], points: Sequence[Point]) -> tuple[Floats, Floats]:
    """Return the worth of each of the points, and its standard error."""
    means, noise = np.array([fmean(values) for values in measured.values()]), noise_of(measured)
    errors = np.diag([noise**2 / len(values) + BOOT_NOISE**2 for values in measured.values()])
    known, asked = np.array(list(measured)), np.array(points)
    pairs = ((known[:, None], known), (asked[:, None], known), (asked, asked))
    models = zip(*(_likeness(space, *pair) for pair in pairs), strict=True)
    fits, guesses, variances = [], [], []
    for model, spread in itertools.product(models, SPREADS):
        inner, outer, own = (spread**2 * likeness + 1 for likeness in model)  # the 1 leaves the overall level free
        inverse, centred = np.linalg.inv(inner + errors), means - means.mean()
        fits.append(-(centred @ inverse @ centred + np.linalg.slogdet(inner + errors)[1]) / 2)
        guesses.append(means.mean() + outer @ inverse @ centred)
        variances.append(own - ((outer @ inverse) * outer).sum(axis=1))
    weights = np.exp(np.array(fits) - max(fits))
    worth = np.average(guesses, axis=0, weights=weights)
    variance = np.average(np.array(variances) + (np.array(guesses) - worth) ** 2, axis=0, weights=weights)
    return worth, np.sqrt(variance.clip(0))


def _likeness(space: Space, first: NDArray[np.int64], second: NDArray[np.int64]) -> Iterator[Floats]:
    """Yield how alike each two settings are, under each model."""
    ranges = np.maximum(np.array(space.sizes) - 1, 1)
    a, b = first / ranges, second / ranges
    distances = np.where(space.is_ordered, np.abs(a - b), a != b)  # along each key, whose range is 1
    for reach in REACHES:
        by_key = np.exp(-((distances / reach) ** 2) / 2)
        yield from (by_key.mean(axis=-1), by_key.prod(axis=-1))  # the keys' effects add up, or depend on each other
    products = (2 * a - 1) * (2 * b - 1)
    yield np.where(space.is_ordered, (products + products**2) / 2, a == b).mean(axis=-1)  # a parabola along each key
