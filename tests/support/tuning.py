"""Whole tuning runs on made-up figures, through the real search and the real A/B rule."""

import itertools
import math
import random
from statistics import fmean

from seatrial.ab.rule import DecisionRule, Sample, judge, next_round
from seatrial.tune.search import Search
from seatrial.tune.space import Space
from seatrial.tune.trial_runner import MEASUREMENTS

SIZES, BOOTS, NOISE = (3, 4, 5), 20, 0.10
SPACE = Space.of({f"args.{name}": list(range(size)) for name, size in zip("abc", SIZES, strict=True)})
POINTS = list(itertools.product(*map(range, SIZES)))


def bowl(rng):
    """A quadratic whose best is 1 and whose worst is 0.5. Its top lies anywhere, and the keys matter unequally."""
    top, weights = [rng.randrange(size) for size in SIZES], [rng.uniform(0.5, 2) / (size - 1) ** 2 for size in SIZES]
    return scaled({p: -sum(w * (at - t) ** 2 for w, at, t in zip(weights, p, top, strict=True)) for p in POINTS})


def centred_bowl(rng):
    """The same with its top in the middle, and each step counting alike. The fewest settings are near its best."""
    top = [rng.choice([(size - 1) // 2, size // 2]) for size in SIZES]
    return scaled({p: -sum((at - t) ** 2 for at, t in zip(p, top, strict=True)) for p in POINTS})


def rough(rng):
    """No bowl: each value of each key has an effect of its own, and two keys interact."""
    own = [[rng.gauss(0, 1) for _ in range(size)] for size in SIZES]
    pair = {both: rng.gauss(0, 0.7) for both in itertools.product(*map(range, SIZES[:2]))}
    return scaled({p: sum(own[key][at] for key, at in enumerate(p)) + pair[p[:2]] for p in POINTS})


def flat(rng):
    return dict.fromkeys(POINTS, 1.0)


def scaled(heights):
    low, high = min(heights.values()), max(heights.values())
    return {point: 0.5 + 0.5 * (height - low) / (high - low) for point, height in heights.items()}


def measured(truth, rng):
    return truth * max(rng.gauss(1, NOISE), 0.01)


def tuned(truth, rng, seed):
    """Return the incumbent, the best point, and how many measurements it took. The incumbent has the first boot."""
    search, incumbent = Search(SPACE, seed), rng.choice(POINTS)
    for boot in range(BOOTS):
        point = search.next_point() if boot else incumbent
        scores = []
        while len(scores) < MEASUREMENTS and not (scores and search.is_hopeless(point, scores)):
            scores.append(math.log(measured(truth[point], rng)))
        search.add(point, scores, has_passed=len(scores) == MEASUREMENTS)
    return incumbent, search.best(), sum(map(len, search.scores.values()))


def randomly_searched(truth, rng):
    means = {p: fmean(measured(truth[p], rng) for _ in range(MEASUREMENTS)) for p in rng.sample(POINTS, BOOTS)}
    return max(means, key=means.get)


def is_adopted(truth, incumbent, best, rng):
    """Run the A/B that ends a tuning run, on fresh measurements."""
    rule, arms = DecisionRule(["incumbent", "best"], ["decode_tps"]), {"incumbent": incumbent, "best": best}
    samples, number = [], 0
    while best != incumbent and (order := next_round(number := number + 1, rule, judge(samples, rule))):
        samples += [Sample(arm, number, "decode_tps", measured(truth[arms[arm]], rng), "higher") for arm in order]
    return best != incumbent and judge(samples, rule).decision == "adopt"


def simulate(landscape, seed):
    rng = random.Random(f"{landscape.__name__} {seed}")
    truth = landscape(rng)
    incumbent, best, measurements = tuned(truth, rng, seed)
    return {
        "is_near": truth[best] >= 0.95,
        "random_is_near": truth[randomly_searched(truth, rng)] >= 0.95,
        "is_adopted": is_adopted(truth, incumbent, best, rng),
        "measurements": measurements,
    }


def shares(landscape, seeds):
    runs = [simulate(landscape, seed) for seed in seeds]
    return {key: fmean(run[key] for run in runs) for key in runs[0]}
