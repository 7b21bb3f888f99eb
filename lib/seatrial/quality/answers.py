"""One lane's answers to the questions, and two lanes' compared. Pure. docs/quality.md gives the rule."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.base.verdict import Finding, Verdict, passes_if
from seatrial.models.questions import MAX_QUESTIONS

DEFAULT_MARGIN = 0.05
GROWTH = 1.05  # between the numbers of questions that are tried for a forecast


@dataclass(frozen=True)
class ScoredReply:
    reply: str
    right: bool
    answer: str = ""  # what the reply comes down to: its label, its number, or else its words
    error: str | None = None  # the request failed, so the question has no answer
    is_cut: bool = False  # at the limit of tokens


@dataclass(frozen=True)
class Share:
    """A share of the questions, with its exact 95% interval."""

    mean: float
    low: float
    high: float

    def in_points(self) -> str:
        return f"{100 * self.mean:+.1f} points ({100 * self.low:+.1f} to {100 * self.high:+.1f})"


@dataclass(frozen=True)
class ScoreTally:
    right: int
    asked: int
    failed: int  # requests. They count as wrong
    cut: int
    score: Share

    @classmethod
    def of(cls, answers: Sequence[ScoredReply]) -> "ScoreTally":
        from seatrial.quality.intervals import score_interval

        right, asked = sum(answer.right for answer in answers), len(answers)
        failed, cut = sum(bool(answer.error) for answer in answers), sum(a.is_cut and not a.right for a in answers)
        return cls(right, asked, failed, cut, Share(right / asked, *score_interval(right, asked)))

    def __str__(self) -> str:
        score = self.score
        text = f"{self.right} of {self.asked} right, {score.mean:.1%} ({score.low:.1%} to {score.high:.1%})"
        return text + (f". {self.cut} of the wrong replies were cut off at the limit of tokens" if self.cut else "")


@dataclass(frozen=True)
class PairedResult:
    """A lane against a reference, on the questions that both answered."""

    verdict: Verdict
    sentence: str
    asked: int
    changed: int  # right on one side only, or wrong on both in different ways
    better: int
    worse: int
    difference: Share  # the lane's score less the reference's
    margin: float
    more_questions: int | None = None

    @property
    def is_shown_worse(self) -> bool:
        return self.difference.high < 0

    def __str__(self) -> str:
        return (
            f"{self.changed} of {self.asked} answers differ, {self.worse} for the worse and {self.better} for the "
            f"better: {self.difference.in_points()}"
        )


def score_finding(answers: Sequence[ScoredReply], min_score: float | None = None) -> Finding:
    """Judge one lane's answers. A failed request is a fault of its own, whatever the score."""
    tally = ScoreTally.of(answers)
    figures = {"score": tally.score.mean, "low": tally.score.low, "high": tally.score.high, "asked": tally.asked}
    if tally.failed:
        return Finding("fail", f"{_failures(answers)}. {tally}", figures)
    if min_score is None:
        return Finding("pass", str(tally), figures)
    return Finding(passes_if(tally.score.mean >= min_score), f"{tally}. It needs {100 * min_score:g}%", figures)


def compare(
    answers: Sequence[ScoredReply],
    reference: Sequence[ScoredReply],
    names: tuple[str, str],
    margin: float = DEFAULT_MARGIN,
) -> PairedResult:
    """Compare the answers of `names[0]` with those of `names[1]` to the same questions."""
    pairs = [pair for pair in zip(answers, reference, strict=True) if not (pair[0].error or pair[1].error)]
    better, worse = (sum(pair[side].right and not pair[1 - side].right for pair in pairs) for side in (0, 1))
    difference, (name, other) = paired_difference(better, worse, len(pairs)), names
    verdict, more, points = verdict_of(difference, margin), None, f"{100 * margin:g} points"
    if verdict == "fail":
        sentence = f"{name} is worse than {other}, by {-100 * difference.mean:.1f} points."
    elif len(pairs) < len(answers):  # those may be the very questions that one lane cannot do
        verdict, sentence = "inconclusive", f"It cannot be told, since {_failures([*answers, *reference])}."
    elif sum(theirs.right for theirs in reference) <= margin * len(pairs) and difference.low <= 0:
        verdict = "inconclusive"
        sentence = f"It cannot be told: {other} gets too few right for {name} to lose {points}. Check the questions."
    elif verdict == "pass":
        side = "better than" if difference.low > 0 else "a little worse than" if difference.high < 0 else ""
        shown = f" It is {side} {other}." if side else ""
        sentence = f"{name} is no worse than {other}, within a margin of {points}.{shown}"
    else:
        more = more_questions(better, worse, len(pairs), margin)
        count = (
            f"about {more:,} more question{'s' if more > 1 else ''}"
            if more
            else f"more than {MAX_QUESTIONS:,} questions"
        )
        sentence = f"It would take {count} to tell whether {name} is within {points} of {other}."
    changed = sum(has_changed(*pair) for pair in pairs)
    return PairedResult(verdict, sentence, len(pairs), changed, better, worse, difference, margin, more)


def has_changed(ours: ScoredReply, theirs: ScoredReply) -> bool:
    return ours.right != theirs.right or (not ours.right and ours.answer != theirs.answer)


def paired_difference(better: int, worse: int, asked: int) -> Share:
    from seatrial.quality.intervals import difference_interval

    return Share((better - worse) / asked, *difference_interval(better, worse, asked)) if asked else Share(0, -1, 1)


def verdict_of(difference: Share, margin: float) -> Verdict:
    return "pass" if difference.low > -margin else "fail" if difference.high < 0 else "inconclusive"


def more_questions(better: int, worse: int, asked: int, margin: float) -> int | None:
    """Return how many more questions would decide, if answers go on changing at these rates. None is too many."""

    def decides(total: int) -> bool:
        difference = paired_difference(round(better * total / asked), round(worse * total / asked), total)
        return verdict_of(difference, margin) != "inconclusive"

    steps = range(1, math.floor(math.log(MAX_QUESTIONS / asked, GROWTH)) + 1)
    totals = [math.ceil(asked * GROWTH**step) for step in steps]
    at = bisect.bisect_left(totals, True, key=decides)
    return totals[at] - asked if at < len(totals) else None


def least_questions(margin: float) -> int:
    """Return how many questions show two lanes within the margin if they answer every one alike."""
    counts = range(1, MAX_QUESTIONS + 1)
    return 1 + bisect.bisect_left(counts, True, key=lambda count: paired_difference(0, 0, count).low > -margin)


def _failures(answers: Sequence[ScoredReply]) -> str:
    errors = [answer.error for answer in answers if answer.error]
    return f"{len(errors)} of {len(answers)} requests failed, first {errors[0]}"
