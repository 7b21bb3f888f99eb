"""What a reply asserts: its words without those that it denies, and its final number. Pure."""

import re
import statistics
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple
from unicodedata import normalize

from seatrial.client.thinking import without_thinking
from seatrial.models.questions import as_number

NUMBER = r"(?<![\w.])(?<!\d,)-?\d+(?:[.,]\d+)*"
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
BRACED = r"\{((?:[^{}]|\{[^{}]{0,40}\}){1,40})\}"
LATEX_FRACTION = re.compile(rf"\\[dt]?frac{BRACED}{BRACED}")
POWER_OF_A_UNIT = re.compile(r"(?<=[ {])(?:[ckm]?m|ft|in|units)\}?\^?\{?[23]\b")
BEFORE_A_DENOMINATOR_OR_EXPONENT = re.compile(r"(?:\d ?/ ?|\de|\^\{?)\Z")
POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
SCALED = re.compile(rf"({NUMBER})\*{{0,2}}((?: (?:{'|'.join(POWERS_OF_TEN)})\b){{1,3}})")  # "5 hundred thousand"
SUM_OF_SCALED = re.compile(rf"{SCALED.pattern}(?: {SCALED.pattern}){{0,4}}")
DENIED_OF_SUBJECT = re.compile(
    rf"(?:{NUMBER}|\b\w+)\*{{0,2}} (is|are|was|were)(?: not|n['\u2019]t) (the \w+|correct|right)\b"
)
ASKS_FOR_A_FAULT = re.compile(rf"{DENIAL}|\b(?:wrong|incorrect|false|error|mistake|avoid)")
OPTION_LETTER = re.compile(r"^([A-F])- (?=[A-Z\d])", re.MULTILINE)  # "A- Paris", but not "A- overall"
VERDICTS = ("the answer", "the correct", "the right", "correct", "right")
GRADE = r"\b(?:[a-fo]|ab)[-+](?![^\s.,;:!?)*'\"`])"  # or a blood type. Its sign is a part of it
WORD = re.compile(rf"{GRADE}|(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+(?:\+\+|#(?!\w))?")


class WrittenNumber(NamedTuple):
    value: Decimal
    lead: str  # any "=" or "is" that leads to it
    stands_alone: bool  # it is no denominator or exponent


def folded(text: str) -> str:
    return OPTION_LETTER.sub(r"\1) ", normalize("NFKC", text)).casefold().replace("\N{MINUS SIGN}", "-")


def words_of(text: str) -> list[str]:
    """Split text into words. A number keeps its sign and decimals, and a Chinese or Japanese character is a word."""
    return WORD.findall(folded(text))


def asserted(reply: str, expected_words: Sequence[str] = (), prompt: str = "") -> str:
    """Return the reply's answer in lower case, without what it denies and without a run of guesses."""
    text, prompt = folded(without_thinking(reply)), folded(prompt)
    if not {"not", "no", "never", "t"} & set(expected_words):
        text = DENIED.sub(" ", _without_denied_subjects(text, prompt))
    if not any(word in prompt or word in expected_words for word in POWERS_OF_TEN if word in text):
        text = SUM_OF_SCALED.sub(_in_digits, text)  # else it may count in millions
    return GUESSES.sub(" ", re.sub(r"(?<![\w.])\.(?=\d)", "0.", SIGNED.sub("-", text)))


def final_number(text: str, prompt: str) -> Decimal | None:
    """Return the number that is given as the answer, else the last that was worked out, else one of the prompt."""
    text = LATEX_FRACTION.sub(_plain_fraction, POWER_OF_A_UNIT.sub(" ", text)).replace("\N{FRACTION SLASH}", "/")
    if called := CALLED_THE_ANSWER.findall(text):
        return as_number(called[-1])
    if alone := ALONE_FIRST.match(text):
        return as_number(alone[1])
    text, asked = ASIDES.sub(" ", text), {number.value for number in _numbers(prompt)}
    worked_out = [number for number in _numbers(text) if number.lead == "=" or number.value not in asked]
    repeated = _numbers(COMPARISONS.sub(" ", text))
    numbers = worked_out or [number for number in repeated if number.lead] or repeated
    return numbers[-1].value if numbers and numbers[-1].stands_alone else None


def share_asserted(reply: str, earning_words: Sequence[str], prompt: str = "") -> float:
    """Return the share of the words that the reply asserts. A lone number must be the reply's final answer."""
    text = asserted(reply, earning_words, prompt)
    if len(earning_words) == 1 and (expected := as_number(earning_words[0])) is not None:
        return float(final_number(text, prompt) == expected)
    said = set(words_of(text if "or" in earning_words else ALTERNATIVES.sub(" ", text)))
    return statistics.fmean(word in said for word in earning_words)


def earning(prompt: str, expected: Sequence[str]) -> list[str]:
    """Return the expected words that an echo of the question would not give."""
    asked = set(words_of(prompt))
    return list(dict.fromkeys(word for phrase in expected for word in words_of(phrase) if word not in asked))


def _without_denied_subjects(text: str, prompt: str) -> str:
    """Drop "Paris is not the capital" if the prompt asks what is the capital. Of "which is not", it is an answer."""
    asked = re.sub(r"['\u2019]s\b", " is", prompt)

    def kept(found: re.Match[str]) -> str:
        return " " if found[2] in VERDICTS or f"{found[1]} {found[2]}" in asked else found[0]

    return text if ASKS_FOR_A_FAULT.search(asked) else DENIED_OF_SUBJECT.sub(kept, text)


def _in_digits(found: re.Match[str]) -> str:
    """Write "1.5 million" as 1500000."""
    total = Decimal(0)
    for digits, powers in SCALED.findall(found[0]):
        if (number := as_number(digits)) is None:
            return found[0]
        total += number.scaleb(sum(POWERS_OF_TEN[word] for word in powers.split()))
    return f"{total:f}"


def _plain_fraction(found: re.Match[str]) -> str:
    """A fraction with a symbol in it has no number that could be the answer."""
    return " " if None in map(as_number, found.groups()) else f"{found[1]}/{found[2]}"


def _numbers(text: str) -> list[WrittenNumber]:
    text, numbers = folded(text), []
    for found in NUMBER_WITH_LEAD.finditer(text):
        if (value := as_number(found[2])) is not None:
            is_part = BEFORE_A_DENOMINATOR_OR_EXPONENT.search(text[max(found.start(2) - 4, 0) : found.start(2)])
            numbers.append(WrittenNumber(value, found[1] or "", stands_alone=not is_part))
    return numbers
