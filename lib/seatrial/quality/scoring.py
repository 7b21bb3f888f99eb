"""The one scorer, for `quality`, acceptance, A/Bs and the adapter gate. Pure. A reply is right or wrong."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.client.thinking import without_thinking
from seatrial.models.questions import Question, as_number
from seatrial.quality.labels import LISTED_WORDS, YES_AND_NO, chosen_label, has_label, label_of, listed_beside
from seatrial.quality.words import WORD, asserted, final_number, folded, share_asserted, words_of

MAX_SCORED_CHARS = 32_768
ROWS_FOR_EACH_LABEL = 3  # on average. A file whose answers repeat this often is a choice between labels
ECHO_WORDS = 3  # a shorter prompt may well be its own answer


@dataclass(frozen=True)
class Score:
    is_right: bool
    answer: str  # what the reply comes down to: its label, its number, or else its words


class Scorer:
    def __init__(self, questions: Sequence[Question]) -> None:
        counts = Counter(label for question in questions if (label := _label(question)))
        self._labels = set(counts)
        self._is_choice = counts.total() >= ROWS_FOR_EACH_LABEL * len(counts)

    def score(self, question: Question, reply: str) -> Score:
        answer, expected = without_thinking(reply)[:MAX_SCORED_CHARS], question.expect[0]
        if question.match == "exact":
            return Score(answer == expected, answer)
        if question.match == "regex":
            return Score(all(re.search(pattern, answer) for pattern in question.expect), answer)
        answer = _without_echo(answer, question.prompt)
        if len(question.expect) == 1 and (number := as_number(expected)) is not None:
            said = final_number(asserted(answer, prompt=question.whole_text), question.whole_text)
            return Score(said == number, label_of(answer) if said is None else f"{said.normalize():f}")
        rivals, are_listed = self._rivals(label, question) if (label := _label(question)) else (set(), False)
        if rivals:
            chosen = chosen_label(answer, {label, *rivals}, question.whole_text if are_listed else "")
            return Score(chosen == label, chosen or label_of(answer))
        if not (words := words_of(" ".join(question.expect).replace("_", " "))):  # only signs
            return Score(all(signs in answer for signs in question.expect), answer)
        plain = label_of(answer)
        are_whole = all(
            has_label(plain, label_of(part)) for part in " ".join(question.expect).split() if _is_compound(part)
        )
        share = share_asserted(answer.replace("_", " "), words, question.whole_text)
        return Score(are_whole and share == 1, plain)

    def _rivals(self, label: str, question: Question) -> tuple[set[str], bool]:
        """Return the other labels that a reply could choose, and whether the question lists them."""
        if label in YES_AND_NO:
            return YES_AND_NO - {label}, False
        asked = label_of(question.whole_text)
        if not has_label(asked, label):
            return self._labels - {label} if self._is_choice else set(), False
        listed = listed_beside(label, question.whole_text)
        known = {other for other in self._labels - {label} if self._is_choice or has_label(asked, other)}
        return (known if self._is_choice and known else known | listed), bool(listed)


def _label(question: Question) -> str:
    """Return the expected answer as a label, or nothing if it cannot be one."""
    label = label_of(question.expect[0]) if question.match == "words" and len(question.expect) == 1 else ""
    return label if len(label.split()) <= 2 * LISTED_WORDS else ""


def _is_compound(part: str) -> bool:
    """Tell whether it is a date, an address or the like, whose pieces must keep their order."""
    return part.isascii() and len(words_of(part)) > 1


def _without_echo(answer: str, prompt: str) -> str:
    """Cut out a copy of the whole question, which would hold the expected words if the question has them."""
    text, asked = folded(answer), words_of(prompt)
    tokens = list(WORD.finditer(text))
    at = " ".join(["", *(token[0] for token in tokens), ""]).find(f" {' '.join(asked)} ")
    if len(asked) < ECHO_WORDS or at < 0:
        return answer
    first = " ".join(["", *(token[0] for token in tokens)])[:at].count(" ")
    return f"{text[: tokens[first].start()]}\n{text[tokens[first + len(asked) - 1].end() :]}"
