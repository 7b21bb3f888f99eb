"""What a reply asserts: its words without those that it denies, and its final number. Pure."""

import re
import statistics
from collections.abc import Sequence
from decimal import Decimal
from unicodedata import normalize

from seatrial.client.thinking import without_thinking
from seatrial.models.questions import as_number

NUMBER = r"(?<![\w.])-?\d+(?:[.,]\d+)*"
OPTION = r"(?:(?:the|an?|in|at|on) )?[^\s,;]*\w"
DENIED = re.compile(
    rf"(?:\b(?:not|never|neither|rather than|instead of)|n['\u2019]t) (?!only|just)"
    rf"{OPTION}(?:(?:, {OPTION}){{0,20}},? n?or {OPTION})?"
)
GUESSES = re.compile(rf"{NUMBER}(?:, {NUMBER}){{0,20}}(?:,? or {NUMBER})+")
ASIDES = re.compile(r"(?<=\d)[^\d.!?]{0,20}?(?:\([^()]*\)|\b(?:because|since)\b[^!?\n]*?(?:\. |$))")  # after a number
CALLED_THE_ANSWER = re.compile(
    rf"(?:\banswer(?: is)?|####|\\boxed)[\s:*${{]{{0,8}}({NUMBER})(?![.,]?\d| ?[-+*/x\u00d7=] ?\d)"
)
YARDSTICKS = re.compile(rf"(?:\b(?:than|out of) |/ ?){NUMBER}")  # as in "4 out of 5"
WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+(?:\+\+|#(?!\w))?")


def folded(text: str) -> str:
    return normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")


def words_of(text: str) -> list[str]:
    """Split text into words. A number keeps its sign and decimals, and a Chinese or Japanese character is a word."""
    return WORD.findall(folded(text))


def asserted(reply: str, expected_words: Sequence[str] = ()) -> str:
    """Return the reply's answer in lower case, without what it denies and without a run of guesses."""
    text = folded(without_thinking(reply))
    text = text if {"not", "no", "never", "t"} & set(expected_words) else DENIED.sub(" ", text)
    return GUESSES.sub(" ", text)


def final_number(text: str, prompt: str) -> Decimal | None:
    """Return the number that is called the answer, else the last one that the question lacks, else the last one."""
    if called := CALLED_THE_ANSWER.findall(text):
        return as_number(called[-1])
    text, asked = ASIDES.sub(" ", text), set(_numbers(prompt))
    numbers = [number for number in _numbers(text) if number not in asked] or _numbers(YARDSTICKS.sub(" ", text))
    return numbers[-1] if numbers else None


def share_asserted(reply: str, earning_words: Sequence[str], prompt: str = "") -> float:
    """Return the share of the words that the reply asserts. A lone number must be the reply's final answer."""
    text = asserted(reply, earning_words)
    if len(earning_words) == 1 and (expected := as_number(earning_words[0])) is not None:
        return float(final_number(text, prompt) == expected)
    said = set(words_of(text))
    return statistics.fmean(word in said for word in earning_words)


def earning(prompt: str, expected: Sequence[str]) -> list[str]:
    """Return the expected words that an echo of the question would not give."""
    asked = set(words_of(prompt))
    return list(dict.fromkeys(word for phrase in expected for word in words_of(phrase) if word not in asked))


def _numbers(text: str) -> list[Decimal]:
    return [number for number in map(as_number, words_of(text)) if number is not None]
