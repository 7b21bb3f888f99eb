"""How often `quality --against` is wrong."""

import itertools
import random
from statistics import fmean

from bench.measure import at_least, at_most
from seatrial.quality.answers import DEFAULT_MARGIN, paired_difference, verdict_of

RUNS = 2000
SIZES, CHANGES = (40, 100, 400, 1000), (0.05, 0.25, 0.6)


def percent_called(verdict, asked, changes, loss, margin=DEFAULT_MARGIN):
    """Each answer changes with the chance `changes`, and `loss` more of all get worse than better."""
    rng, chances = random.Random(f"{asked} {changes} {loss}"), [(changes - loss) / 2, (changes + loss) / 2, 1 - changes]
    draws = (rng.choices((1, -1, 0), chances, k=asked) for _ in range(RUNS))
    differences = (paired_difference(draw.count(1), draw.count(-1), asked) for draw in draws)
    return 100 * fmean(verdict_of(difference, margin) == verdict for difference in differences)


def an_equal_lane():
    """The worst of 12 cases, each with 2,000 seeded runs: 40, 100, 400 or 1,000 questions, of which 5%, 25% or 60%
    change. The first figure allows no margin at all."""
    cases = list(itertools.product(SIZES, CHANGES))
    sentence = "{value:.1f}% (target: at most {target:g}%)"
    worse = max(percent_called("fail", *case, loss=0, margin=0) for case in cases)
    yield at_most("quality.equal", "Comparisons that call an equal lane worse", worse, 5, sentence)
    passed = max(percent_called("pass", *case, loss=DEFAULT_MARGIN) for case in cases)
    yield at_most("quality.at_the_margin", "Comparisons that pass a lane that loses the margin", passed, 5, sentence)


def a_worse_lane():
    """2,000 seeded runs of 400 questions, of which a quarter change."""
    found = percent_called("fail", 400, 0.25, loss=0.10)
    sentence = "{value:.1f}% (target: at least {target:g}%)"
    yield at_least("quality.loss_of_10", "Comparisons that find a loss of 10 points", found, 90, sentence)


BENCHMARKS = [an_equal_lane, a_worse_lane]
