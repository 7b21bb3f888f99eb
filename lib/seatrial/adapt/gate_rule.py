"""When an adapter is better than its base. Pure: each check takes paired figures, one pair for each source."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal
from unicodedata import normalize

from seatrial.base.stats import Interval
from seatrial.base.verdict import Finding, Verdict, passes_if
from seatrial.client.thinking import without_thinking

MIN_SOURCES = 10
MIN_GAIN = 0.005  # nats a token. Less is a tie, however steady
PROBE_RULE_VERSION = 2  # raise it with a change to the scoring, so that `adapt` judges again
KEPT_SHARE = 0.75  # of the base's preference for an answer's own prompt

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
    detail += "" if is_within else ". Mix ordinary chats into the corpus, or lower --lr"
    return _finding(verdict, detail, rise, losses, "rows")


def probes(scores: Sequence[Pair]) -> Finding:
    if not scores:
        return Finding("inconclusive", "each probe's question contains all that it expects, so none can score")
    if not any(map(any, scores)):
        return Finding(
            "inconclusive", f"base and adapter both score 0 on all {len(scores)} probes, which shows nothing"
        )
    changes = [adapted - base for base, adapted in scores]
    wins, losses = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    change = Interval.of(changes)
    detail = f"{wins} wins, {losses} losses and {len(scores) - wins - losses} ties: the score moves by {change}"
    return _finding(passes_if(change.mean > -1e-9), detail, change, scores, "probes")


def earning(prompt: str, expected: Sequence[str]) -> list[str]:
    """Return the expected words that an echo of the question would not give."""
    asked = set(words_of(prompt))
    return list(dict.fromkeys(word for phrase in expected for word in words_of(phrase) if word not in asked))


def probe_score(reply: str, earning_words: Sequence[str], prompt: str = "") -> float:
    """Return the share of the words that the reply asserts. A lone number must be the reply's final answer."""
    text = normalize("NFKC", without_thinking(reply)).casefold()
    text = text if {"not", "no", "never", "t"} & set(earning_words) else DENIED.sub(" ", text)
    text = GUESSES.sub(" ", text)
    if len(earning_words) == 1 and (expected := _number(earning_words[0])) is not None:
        return float(_final_number(text, prompt) == expected)
    said = set(words_of(text))
    return statistics.fmean(word in said for word in earning_words)


def _final_number(text: str, prompt: str) -> Decimal | None:
    """Return the number that is called the answer, or else the last one that the question does not have."""
    asked = set(map(_number, words_of(prompt)))
    if called := CALLED_THE_ANSWER.findall(text):
        return _number(called[-1])
    numbers = [
        number for number in map(_number, words_of(ASIDES.sub(" ", text))) if number is not None and number not in asked
    ]
    return numbers[-1] if numbers else None


def _number(word: str) -> Decimal | None:
    digits = re.sub(r"(?<=\d),(?=\d{3}\b)", "", word)
    return Decimal(digits) if re.fullmatch(r"-?\d+(\.\d+)?", digits) else None


def words_of(text: str) -> list[str]:
    """Split text into words. A number keeps its sign and decimals, and a Chinese or Japanese character is a word."""
    return re.findall(
        r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+", normalize("NFKC", text).casefold()
    )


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
