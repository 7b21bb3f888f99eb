"""When an adapter is better than its base. Pure: each check takes paired figures, one pair for each source."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict

from seatrial.base.stats import Interval
from seatrial.base.verdict import Finding, Verdict, passes_if
from seatrial.quality.answers import Share, paired_difference

MIN_SOURCES = 10
MIN_GAIN = 0.005  # nats a token. Less is a tie, however steady
PROBE_RULE_VERSION = 4  # raise it with a change to the scoring, so that `adapt` judges again
KEPT_SHARE = 0.75  # of the base's preference for an answer's own prompt

Pair = tuple[float, float]  # the base's figure, and the adapter's


def heldout_loss(losses: Sequence[Pair]) -> Finding:
    if unusable := _unusable(losses, "held-out sources"):
        return unusable
    gain = Interval.of([base - adapted for base, adapted in losses])
    is_shown = gain.low is not None and gain.low > 0 and gain.mean >= MIN_GAIN
    detail = f"a gain of {gain} nats a token" + ("" if is_shown else ", which shows no improvement")
    return _finding(passes_if(is_shown), detail, gain, losses, "sources")


def follows_prompts(preferences: Sequence[Pair], gains: Sequence[float]) -> Finding:
    """Check that each answer is likelier after its own prompt than after the prompt of the most similar row.

    Answers that were shuffled still teach their style, which lowers the held-out loss. This is what they cannot teach.
    Each counts by its gain, or ordinary chats, which the base answers well already, would vouch for them.
    """
    if unusable := _unusable(preferences, "held-out sources with differing answers"):
        return unusable
    weights = [max(gain, 0) ** 2 + 1e-12 for gain in gains]
    base, adapted = (Interval.of(side, weights).mean for side in zip(*preferences, strict=True))
    share = KEPT_SHARE if base > 0 else 0
    spare = Interval.of([ours - share * theirs for theirs, ours in preferences], weights)
    is_shown = spare.low is not None and spare.low > 0
    detail = f"answers prefer their own prompt by {spare} nats more than {KEPT_SHARE:.0%} of the base's preference"
    detail += "" if is_shown else ", so it may have learnt their style and not when to give which"
    return _finding(passes_if(is_shown), detail, spare, [(base, adapted)] * len(gains), "sources")


def regression(losses: Sequence[Pair], margin: float) -> Finding:
    if unusable := _unusable(losses, "regression rows"):
        return unusable
    rise = Interval.of([adapted - base for base, adapted in losses])
    is_within = rise.high is not None and rise.high <= margin
    verdict: Verdict = "pass" if is_within else "fail" if rise.mean > margin else "inconclusive"
    detail = f"the loss moves by {rise} nats a token, and may rise by {margin:g}"
    detail += "" if is_within else ". Add ordinary chats with --mix, lower --lr, or raise --margin"
    return _finding(verdict, detail, rise, losses, "rows")


def probes(scores: Sequence[Pair]) -> Finding:
    """Check that the adapter gets no fewer of the user's questions right than its base."""
    if not any(map(any, scores)):
        detail = f"base and adapter both score 0 on all {len(scores)} probes, which shows nothing"
        return Finding("inconclusive", detail)
    return _accuracy(scores, lambda change: change.mean > -1e-9)


def heldout_accuracy(scores: Sequence[Pair]) -> Finding:
    """Check that the adapter is not shown to get fewer of the held-out answers right than its base."""
    return _accuracy(scores, lambda change: change.high >= 0)


def _accuracy(scores: Sequence[Pair], is_enough: Callable[[Share], bool]) -> Finding:
    wins, losses = sum(ours > base for base, ours in scores), sum(ours < base for base, ours in scores)
    change, count = paired_difference(wins, losses, len(scores)), len(scores)
    base, adapted = map(sum, zip(*scores, strict=True))
    detail = f"{wins} wins, {losses} losses and {count - wins - losses} ties. "
    detail += f"The adapter gets {adapted:g} of {count} right, and its base {base:g}: {change.in_points()}"
    figures = asdict(change) | {"count": count, "base": base / count, "adapter": adapted / count}
    return Finding(passes_if(is_enough(change)), detail, figures)


def _unusable(pairs: Sequence[Pair], what: str) -> Finding | None:
    if not all(math.isfinite(base) for base, _ in pairs):
        return Finding("inconclusive", "the base's own loss is not a number. Try it on another device or type")
    if not all(math.isfinite(adapted) for _, adapted in pairs):
        return Finding("fail", "the adapter's loss is not a number")
    if len(pairs) < MIN_SOURCES:
        return Finding("inconclusive", f"it needs {MIN_SOURCES} {what}, and there are {len(pairs)}")
    return None


def _finding(verdict: Verdict, detail: str, interval: Interval, pairs: Sequence[Pair], unit: str) -> Finding:
    base, adapted = (statistics.fmean(side) for side in zip(*pairs, strict=True))
    detail += f". Base {base:.3f}, adapter {adapted:.3f}, over {len(pairs)} {unit}"
    return Finding(verdict, detail, asdict(interval) | {"base": base, "adapter": adapted})
