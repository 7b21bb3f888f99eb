"""The rows of a run of questions, as its result and its evidence give them."""

from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.models.questions import Question
from seatrial.quality.answers import PairedResult, ScoredReply, has_changed

SHOWN_PROMPT_CHARS = 500


@dataclass(frozen=True)
class AnsweredRow:
    place: str
    prompt: str
    expect: str
    reply: str
    right: bool
    error: str | None = None
    # With a lane to compare against:
    against_reply: str | None = None
    against_right: bool | None = None
    changed: bool | None = None

    @property
    def got_worse(self) -> bool:
        return bool(self.changed and self.against_right)


@dataclass(frozen=True)
class QualityComparison:
    """What the report shows of two lanes or arms. A record has a list of these, under `quality`."""

    model: str
    against: str
    score: float
    against_score: float
    result: PairedResult
    changed_rows: list[AnsweredRow]  # those that got worse come first

    @classmethod
    def of(cls, names: tuple[str, str], result: PairedResult, rows: Sequence[AnsweredRow]) -> "QualityComparison":
        score, against_score = sum(row.right for row in rows), sum(bool(row.against_right) for row in rows)
        changed = sorted((row for row in rows if row.changed), key=lambda row: (not row.got_worse, not row.right))
        return cls(*names, score / len(rows), against_score / len(rows), result, changed)


@dataclass(frozen=True)
class QualityRecord:
    quality: list[QualityComparison] | None = None
    answers: list[AnsweredRow] | None = None  # of one lane alone


def answered_rows(
    questions: Sequence[Question], answers: Sequence[ScoredReply], reference: Sequence[ScoredReply] = ()
) -> list[AnsweredRow]:
    rows = []
    for number, (question, ours) in enumerate(zip(questions, answers, strict=True)):
        own = (question.place, shortened(question.prompt, SHOWN_PROMPT_CHARS), ", ".join(question.expect))
        if not reference:
            rows.append(AnsweredRow(*own, ours.reply, ours.right, ours.error))
            continue
        theirs = reference[number]
        error = ours.error or theirs.error
        changed = not error and has_changed(ours, theirs)
        rows.append(AnsweredRow(*own, ours.reply, ours.right, error, theirs.reply, theirs.right, changed))
    return rows


def shortened(text: str, most: int) -> str:
    """Leave out the middle of a long text: an instruction may come first or last."""
    return text if len(text) <= most else f"{text[: most // 2 - 3]} ... {text[-(most // 2 - 2) :]}"
