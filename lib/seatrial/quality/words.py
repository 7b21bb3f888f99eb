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
HEDGES = r"very|entirely|really|quite|so|at all|completely|necessarily|considered|related to|about|be|as"
DENIAL = rf"(?:(?:\b(?:not|no|never|neither|nothing|cannot)|n['\u2019]t)(?: (?:{HEDGES}))* |\bnon[- ])"
ALTERNATIVES = re.compile(r"\b\w+(?:, \w+){0,20},? or \w+")
DENIED = re.compile(
    rf"(?:{DENIAL}|\b(?:rather than|instead of) )(?!only|just)"
    rf"{OPTION}(?:(?:, {OPTION}){{0,20}},? n?or {OPTION})?"
)
GUESSES = re.compile(rf"{NUMBER}(?:, {NUMBER}){{0,20}}(?:,? or {NUMBER})+")
ASIDES = re.compile(r"(?<=\d)[^\d.!?]{0,20}?(?:\([^()]*\)|\b(?:because|since)\b[^!?\n]*?(?:\. |$))")  # after a number
CALLED_THE_ANSWER = re.compile(
    rf"(?:\banswer(?: is)?|####|\\boxed)[\s:*${{]{{0,8}}({NUMBER})(?![.,]?\d| ?[-+*/x\u00d7=] ?\d)"
)
COMPARISONS = re.compile(rf"(?:\b(?:than|out of) |/ ?|\d(?: to |-)){NUMBER}|\d-\d+")  # "4 out of 5", "1 to 5"
ALONE_FIRST = re.compile(rf"[\s*$]*({NUMBER})[*.]*[ \t]*\n")
SIGNED = re.compile(r"(?:(?<![\w)] )(?<![\w)])-[$\u20ac\u00a3]|\bnegative )(?=\d)")
NUMBER_WITH_LEAD = re.compile(r"(=|\b(?:is|are|was))?[\s*$]{0,4}((?:(?<!\w)-)?\d+(?:[.,]\d+)*)")
DENOMINATORS_AND_EXPONENTS = re.compile(r"(?:(?<=\d)[/e]|\^)-?\d+")
GRADE = r"\b(?:[a-fo]|ab)[-+](?![^\s.,;:!?)*'\"`])"  # or a blood type, whose sign is a part of it
WORD = re.compile(rf"{GRADE}|(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+(?:\+\+|#(?!\w))?")


def folded(text: str) -> str:
    return normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")


def words_of(text: str) -> list[str]:
    """Split text into words. A number keeps its sign and decimals, and a Chinese or Japanese character is a word."""
    return WORD.findall(folded(text))


def asserted(reply: str, expected_words: Sequence[str] = ()) -> str:
    """Return the reply's answer in lower case, without what it denies and without a run of guesses."""
    text = folded(without_thinking(reply))
    text = text if {"not", "no", "never", "t"} & set(expected_words) else DENIED.sub(" ", text)
    return GUESSES.sub(" ", re.sub(r"(?<![\w.])\.(?=\d)", "0.", SIGNED.sub("-", text)))


def final_number(text: str, prompt: str) -> Decimal | None:
    """Return the number that is given as the answer, else the last that was worked out, else one of the prompt."""
    if called := CALLED_THE_ANSWER.findall(text):
        return as_number(called[-1])
    if alone := ALONE_FIRST.match(text):
        return as_number(alone[1])
    text, asked = ASIDES.sub(" ", text), {number for _, number in _numbers(prompt)}
    worked_out = [number for lead, number in _numbers(text) if lead == "=" or number not in asked]
    repeated = _numbers(COMPARISONS.sub(" ", text))
    numbers = worked_out or [number for lead, number in repeated if lead] or [number for _, number in repeated]
    whole = {number for _, number in _numbers(DENOMINATORS_AND_EXPONENTS.sub(" ", text))}
    return numbers[-1] if numbers and numbers[-1] in whole else None


def share_asserted(reply: str, earning_words: Sequence[str], prompt: str = "") -> float:
    """Return the share of the words that the reply asserts. A lone number must be the reply's final answer."""
    text = asserted(reply, earning_words)
    if len(earning_words) == 1 and (expected := as_number(earning_words[0])) is not None:
        return float(final_number(text, prompt) == expected)
    said = set(words_of(text if "or" in earning_words else ALTERNATIVES.sub(" ", text)))
    return statistics.fmean(word in said for word in earning_words)


def earning(prompt: str, expected: Sequence[str]) -> list[str]:
    """Return the expected words that an echo of the question would not give."""
    asked = set(words_of(prompt))
    return list(dict.fromkeys(word for phrase in expected for word in words_of(phrase) if word not in asked))


def _numbers(text: str) -> list[tuple[str, Decimal]]:
    """Return each number, after any "=" or "is" that leads to it."""
    found = ((lead, as_number(digits)) for lead, digits in NUMBER_WITH_LEAD.findall(folded(text)))
    return [(lead, number) for lead, number in found if number is not None]
