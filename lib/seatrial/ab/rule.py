"""The rule that decides an A/B. Pure. docs/ab.md gives its reasons.

Gain is the relative improvement, and positive is always better: 30% is 1.3 times the rate, or the time over 1.3.
"""

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from seatrial.base.stats import LEAST_ROUNDS, t_half_width, tail_at_each_look
from seatrial.base.verdict import Finding

Decision = Literal["adopt", "keep", "inconclusive"]
Better = Literal["higher", "lower"]

FALSE_ADOPTION = 0.05  # the chance, over a whole A/B, of adopting any challenger that is no better
BALANCED_ROUNDS = 4  # a run does not stop by choice before each order has run twice
PLANNED_ROUNDS = 8
MAX_ROUNDS = 1000


@dataclass(frozen=True)
class Sample:
    arm: str
    round: int
    metric: str
    value: float
    better: Better


@dataclass(frozen=True)
class DecisionRule:
    arms: list[str]  # the incumbent first
    deciding: list[str]
    min_gain: float = 0.10
    rounds: int = PLANNED_ROUNDS  # the most that would be run

    def __str__(self) -> str:
        gain = f"{self.min_gain * 100:g}%"
        return (
            f"Rule: {self.arms[0]} stays, unless {' or '.join(self.arms[1:])} passes every check, gains at least "
            f"{gain} on {' or '.join(self.deciding)} with an interval above zero, and is not shown {gain} worse "
            f"on a deciding metric. At most {self.rounds} rounds. The intervals allow for each challenger, each "
            f"deciding metric and stopping early: the chance of adopting an equal arm is {FALSE_ADOPTION:.0%} at most."
        )


@dataclass(frozen=True)
class Gain:
    deciding: bool
    rounds: int  # in which both arms have it
    incumbent: float | None = None  # geometric means
    challenger: float | None = None
    gain: float | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.gain is None:
            return "not measured"
        return f"{self.gain:+.1%}" + ("" if self.low is None else f" ({self.low:+.1%} to {self.high:+.1%})")


@dataclass(frozen=True)
class Challenger:
    decision: Decision
    reason: str
    metrics: dict[str, Gain]
    rounds_needed: int | None = None  # in all, if the gains and the noise stay as they are

    @property
    def mean_log_gain(self) -> float:
        ratios = (max(1 + (gain.gain or 0), 1e-9) for gain in self.metrics.values() if gain.deciding)
        return statistics.fmean(map(math.log, ratios))


@dataclass
class Judgement:
    decision: Decision
    winner: str | None  # the arm to serve
    rounds_needed: int | None
    challengers: dict[str, Challenger]


def judge(samples: Iterable[Sample], rule: DecisionRule, acceptance: Mapping[str, Finding] | None = None) -> Judgement:
    """Decide the A/B. `acceptance` has each challenger's checks. Without it, the samples alone decide."""
    values: dict[str, dict[str, dict[int, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    signs = dict.fromkeys(rule.deciding, 1)
    for sample in samples:
        values[sample.metric][sample.arm][sample.round].append(sample.value)
        signs[sample.metric] = 1 if sample.better == "higher" else -1
    incumbent, *others = rule.arms
    rounds = max([rule.rounds, *(len(by_arm[incumbent]) for by_arm in values.values())])
    tail = tail_at_each_look(FALSE_ADOPTION / len(others) / len(rule.deciding), rounds)
    challengers = {}
    for arm in others:
        gains = {
            metric: _gain(values[metric][incumbent], values[metric][arm], sign, tail, metric in rule.deciding)
            for metric, sign in signs.items()
        }
        finding = None if acceptance is None else acceptance.get(arm, Finding("inconclusive", "it was never tried"))
        challengers[arm] = _decide(gains, finding, rule.min_gain, tail)
    if adopted := [arm for arm, challenger in challengers.items() if challenger.decision == "adopt"]:
        return Judgement("adopt", max(adopted, key=lambda arm: challengers[arm].mean_log_gain), None, challengers)
    needs = [challenger.rounds_needed for challenger in challengers.values() if challenger.decision == "inconclusive"]
    if not needs:
        return Judgement("keep", incumbent, None, challengers)
    return Judgement("inconclusive", None, None if None in needs else max(filter(None, needs)), challengers)


def level_of(values: Iterable[float]) -> float:
    """Return the geometric mean, or the plain one if a value is zero."""
    listed = list(values)
    return statistics.geometric_mean(listed) if all(listed) else statistics.fmean(listed)


def levels_of(samples: Iterable[Sample]) -> dict[str, float]:
    """Return the level of each metric that the samples have."""
    values = defaultdict(list)
    for sample in samples:
        values[sample.metric].append(sample.value)
    return {metric: level_of(figures) for metric, figures in values.items()}


def next_round(number: int, rule: DecisionRule, judgement: Judgement, barred: Iterable[str] = ()) -> list[str]:
    """Return the arms to measure in this round, in order. The list is empty once the A/B is over."""
    undecided = [
        arm
        for arm, challenger in judgement.challengers.items()
        if arm not in barred and (challenger.decision == "inconclusive" or number <= BALANCED_ROUNDS)
    ]
    if number > rule.rounds or not undecided:
        return []
    return [rule.arms[0], *undecided][:: 1 if number % 2 else -1]  # AB, BA: a steady drift cancels


def _gain(a: Mapping[int, list[float]], b: Mapping[int, list[float]], sign: int, tail: float, deciding: bool) -> Gain:
    # Repeats within a round share its boot and its heat, so they count as one sample.
    pairs = [(level_of(a[number]), level_of(b[number])) for number in a if number in b]
    if not pairs:
        return Gain(deciding, 0)
    levels = [level_of(side) for side in zip(*pairs, strict=True)]
    # A goodput of zero has no ratio. It counts as half the least that was measured, which understates the gap.
    floor = min((value for pair in pairs for value in pair if value), default=1) / 2
    steps = [sign * (math.log(new or floor) - math.log(old or floor)) for old, new in pairs]
    mean, count = statistics.fmean(steps), len(steps)
    if count < LEAST_ROUNDS:
        return Gain(deciding, count, levels[0], levels[1], _as_gain(mean))
    half = float(np.std(steps, ddof=1)) * _half_width(count, tail)
    return Gain(deciding, count, levels[0], levels[1], _as_gain(mean), _as_gain(mean - half), _as_gain(mean + half))


def _decide(gains: dict[str, Gain], finding: Finding | None, min_gain: float, tail: float) -> Challenger:
    if finding and finding.verdict == "fail":
        return Challenger("keep", f"it failed a check: {finding.detail}", gains)
    deciding = {metric: gain for metric, gain in gains.items() if gain.deciding}
    decision, reason = _by_intervals(deciding, min_gain)
    if decision != "keep" and finding and finding.verdict != "pass":
        return Challenger("inconclusive", f"its checks are inconclusive ({finding.detail})", gains)
    needed = _rounds_needed(deciding, min_gain, tail) if decision == "inconclusive" else None
    return Challenger(decision, reason, gains, needed)


def _by_intervals(gains: Mapping[str, Gain], min_gain: float) -> tuple[Decision, str]:
    known = {
        metric: (gain.low, gain.gain, gain.high)
        for metric, gain in gains.items()
        if gain.low is not None and gain.gain is not None and gain.high is not None
    }
    min_loss = _as_gain(-math.log1p(min_gain))  # at which the incumbent gains `min_gain`
    if worse := [metric for metric, (_, gain, high) in known.items() if gain <= min_loss and high < 0]:
        return "keep", f"it is shown worse on {worse[0]}, {gains[worse[0]]}"
    if few := [metric for metric in gains if metric not in known]:
        return (
            "inconclusive",
            f"{few[0]} has {gains[few[0]].rounds} of the {LEAST_ROUNDS} rounds that an interval needs",
        )
    if all(gain.incumbent == gain.challenger == 0 for gain in gains.values()):
        return "keep", "no request of either arm met the latency target"
    if better := [metric for metric, (low, gain, _) in known.items() if gain >= min_gain and low > 0]:
        return "adopt", f"it gains on {better[0]}, {gains[better[0]]}"
    if undecided := [metric for metric, (_, _, high) in known.items() if high >= min_gain]:
        return "inconclusive", f"{undecided[0]} may or may not gain {min_gain * 100:g}%, {gains[undecided[0]]}"
    return "keep", f"every deciding interval lies below {min_gain * 100:g}%"


def _rounds_needed(gains: Mapping[str, Gain], min_gain: float, tail: float) -> int | None:
    done = min(gain.rounds for gain in gains.values())
    if done < LEAST_ROUNDS:  # unless more rounds have not helped, since an arm lacks a metric
        return LEAST_ROUNDS if max(gain.rounds for gain in gains.values()) < LEAST_ROUNDS else None

    def after(count: int, now: Gain) -> Gain:
        mean = math.log1p(now.gain or 0)
        half = (math.log1p(now.high or 0) - mean) / _half_width(now.rounds, tail) * _half_width(count, tail)
        return Gain(True, count, gain=now.gain, low=_as_gain(mean - half), high=_as_gain(mean + half))

    def decides(count: int) -> bool:
        narrowed = {metric: after(count, now) for metric, now in gains.items()}
        return _by_intervals(narrowed, min_gain)[0] != "inconclusive"

    needed = bisect.bisect_left(range(MAX_ROUNDS + 1), True, done + 1, key=decides)  # intervals only narrow
    return needed if needed <= MAX_ROUNDS else None


def _half_width(rounds: int, tail: float) -> float:
    """Return half an interval, in standard deviations of one round."""
    return t_half_width(1 / math.sqrt(rounds), rounds - 1, tail)


def _as_gain(log_ratio: float) -> float:
    return round(math.expm1(min(max(log_ratio, -20), 20)), 9)  # rounded, so that 110 over 100 is a gain of 10%
