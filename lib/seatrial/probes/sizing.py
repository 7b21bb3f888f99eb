"""Prompts of an exact size in tokens, found by counting a few small ones."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.probes import prose
from seatrial.probes.target import Target

SENTENCE_TOKENS = 20  # a first guess
TRIES = 8

Frame = Callable[[list[str]], str]  # makes a prompt of the filler's parts, adding needles or a question


@dataclass(frozen=True)
class Size:
    sentences: int
    padding: int
    tokens: int = 0  # as counted

    def prompt(self, frame: Frame, rng: random.Random) -> str:
        """Return a fresh prompt on each call, always of this size."""
        return prose.topics(rng) + prose.padding(self.padding) + frame(prose.sentences(self.sentences, rng))


def fit(target: Target, tokens: int, frame: Frame) -> Size:
    """Return the size that comes closest to `tokens` without going over."""
    rng = random.Random()

    def count(size: Size) -> int:
        return target.count(size.prompt(frame, rng))

    bare = count(Size(0, 0))
    if bare > tokens:
        raise BadInput(f"A prompt of {tokens} tokens is too small: its template and question alone take {bare}.")
    decks = deck_tokens = 0
    if tokens - bare > 2 * prose.DECK * SENTENCE_TOKENS:  # so a deck is sure to fit the window
        deck_tokens = count(Size(prose.DECK, 0)) - bare
        decks = (tokens - bare) // max(deck_tokens, 1)
    rest = _search(count, tokens - decks * deck_tokens, Size(0, 0, bare))
    size = Size(decks * prose.DECK + rest.sentences, rest.padding, decks * deck_tokens + rest.tokens)
    if decks and target.has_tokenizer:  # one count of the whole, in case this tokenizer does not split at spaces
        size = _search(count, tokens, Size(size.sentences, size.padding, count(size)))
    if is_off(size.tokens, tokens):
        raise CouldNotRun(f"A prompt of {tokens} tokens keeps counting as {size.tokens}. The server may be cutting it.")
    return size


def is_off(tokens: int, asked: int) -> bool:
    return abs(tokens - asked) > max(asked / 200, 3)


def is_shortened(size: Size, prompt_tokens: int, target: Target) -> bool:
    slack = size.tokens // 200
    return size.tokens - prompt_tokens > max(3, min(slack, 128) if target.has_tokenizer else slack)


def _search(count: Callable[[Size], int], tokens: int, size: Size) -> Size:
    """Step by sentences until less than about one is missing, then by words."""
    tried, sentence_tokens = [size], float(SENTENCE_TOKENS)
    for _ in range(TRIES):
        missing = tokens - size.tokens
        if 0 <= missing <= tokens // 2000:
            break
        if -size.padding <= missing < 1.5 * sentence_tokens:
            step = Size(size.sentences, size.padding + missing)
        else:
            # Short of the mark on purpose: without a tokenizer each count is a request, which must fit the window.
            change = missing / sentence_tokens * (0.8 if len(tried) == 1 and missing > 0 else 1)
            step = Size(max(0, size.sentences + int(change // 1)), size.padding)
        counted = Size(step.sentences, step.padding, count(step))
        if abs(counted.sentences - size.sentences) > 2:
            sentence_tokens = max(1, (counted.tokens - size.tokens) / (counted.sentences - size.sentences))
        size = counted
        tried.append(size)
    return min(tried, key=lambda attempt: (attempt.tokens > tokens, abs(attempt.tokens - tokens)))
