"""Whole A/Bs on made-up figures, through the real rule and the real order of rounds."""

import math
import random
from statistics import fmean

from seatrial.ab.rule import DecisionRule, Sample, judge, next_round

METRICS = {"decode_tps": "higher", "agentic_wall_s": "lower"}
NOISE = 0.10  # of each arm's figure in each round
DRIFT = 0.01  # each turn is this much slower than the last, as on a box that warms up


def simulate(seed, gain=0.0, challengers=1, per_boot=0.0):
    """Returns the judgement, its rounds, and whether "10% better on two samples" adopts on the same figures.

    The challengers gain on decode_tps alone. `per_boot` is the share of the variance that lasts as long as a boot.
    """
    rng, arms = random.Random(seed), ["a", *(f"b{i}" for i in range(challengers))]
    rule, samples, number, turn, booted, luck = DecisionRule(arms, list(METRICS)), [], 0, 0, None, {}
    while order := next_round(number + 1, rule, judgement := judge(samples, rule)):
        number += 1
        for arm in order:
            if arm != booted:
                booted, luck = arm, {metric: rng.gauss(0, NOISE * math.sqrt(per_boot)) for metric in METRICS}
            turn += 1
            for metric, better in METRICS.items():
                speed = math.exp(luck[metric] + rng.gauss(0, NOISE * math.sqrt(1 - per_boot)) - DRIFT * turn)
                speed *= 1 + gain * (arm != "a" and metric == "decode_tps")
                samples.append(Sample(arm, number, metric, speed if better == "higher" else 1 / speed, better))

    def first_two(arm, metric):
        return fmean(s.value for s in samples if (s.arm, s.metric) == (arm, metric) and s.round <= 2)

    ratios = [
        (first_two(arm, metric) / first_two("a", metric)) ** (1 if better == "higher" else -1)
        for arm in arms[1:]
        for metric, better in METRICS.items()
    ]
    return judgement, number, max(ratios) >= 1.10


def shares(runs, **truth):
    """The share adopted, the share that the plain rule adopts, and the rounds of each run."""
    results = [simulate(seed, **truth) for seed in range(runs)]
    adopted = fmean(judgement.decision == "adopt" for judgement, *_ in results)
    return adopted, fmean(plain for *_, plain in results), [rounds for _, rounds, _ in results]
