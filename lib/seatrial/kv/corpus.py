"""Text into windows of tokens, streamed. Passages are packed end to end, so no window holds padding."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base import rows
from seatrial.base.console import encodable
from seatrial.base.errors import BadInput, quoted
from seatrial.models.causal_lm import render_chat
from seatrial.models.chat import read_messages
from seatrial.models.chat_turns import lowered, read_tools

PASSAGE_CHARS = 2000  # plain text without empty lines is split at about this length
PIECE_CHARS = 2**16  # tokenized at a time
HELD_OUT_EVERY = 4
SINK_TOKENS = 4
LEAST_TOKENS = 16
LEAST_SHARED_CHARS = 40  # a shorter passage, such as a heading, may be on both sides


@dataclass(frozen=True)
class Window:
    tokens: list[int]
    gap: int = 0  # positions skipped after the first few tokens, which stay where a real prompt has them

    @property
    def positions(self) -> list[int]:
        return [at + (self.gap if at >= SINK_TOKENS else 0) for at in range(len(self.tokens))]


class Corpus:
    """A text to calibrate on, and a held-out one that never is. By default each fourth passage is held out."""

    def __init__(self, tokenizer: Any, text: Path, heldout: Path | None, context: int, max_tokens: int) -> None:
        self._tokenizer, self._text, self._context, self._max_tokens = tokenizer, text, context, max_tokens
        self._is_split = heldout is None
        self._held: set[int] = set()
        # What the tokenizer puts before any text, such as BOS.
        marked, bare = (tokenizer.encode("a", add_special_tokens=is_marked) for is_marked in (True, False))
        self._opening: list[int] = marked[: marked.index(bare[0])] if bare else []
        if context <= 2 * len(self._opening):
            raise BadInput("--context is too small for this tokenizer.")
        self.shared, self.is_cut = 0, False
        self.heldout = list(self._packed(self._held_out(heldout or text), max(max_tokens // 8, 2 * LEAST_TOKENS)))
        if sum(len(window.tokens) for window in self.heldout) < LEAST_TOKENS:
            cause = "it is empty, or has too few paragraphs or rows to hold out each fourth. Give more, or --heldout."
            raise BadInput(f"{heldout}: it is empty, or nearly so." if heldout else f"{text}: {cause}")

    def calibration(self) -> Iterator[Window]:
        self.shared, tokens = 0, 0
        for window in self._packed(self._not_held_out(), self._max_tokens):
            tokens += len(window.tokens)
            yield window
        if tokens < LEAST_TOKENS:
            cause = "all of it is in the held-out text too" if self.shared else "it is empty, or nearly so"
            raise BadInput(f"{self._text}: {cause}. Give other text to calibrate on.")

    def _held_out(self, path: Path) -> Iterator[str]:
        for number, passage in enumerate(self._passages(path), 1):
            if not self._is_split or number % HELD_OUT_EVERY == 0:
                self._held.update(map(_identity, [passage, *passage.splitlines()]))
                yield passage

    def _not_held_out(self) -> Iterator[str]:
        is_plain = not rows.is_json(self._text)  # rows may rightly share lines, such as a system prompt
        for number, passage in enumerate(self._passages(self._text), 1):
            if self._is_split and number % HELD_OUT_EVERY == 0:
                continue
            parts = passage.splitlines(keepends=True) if is_plain else [passage]
            kept = "".join(
                part for part in parts if len(part) < LEAST_SHARED_CHARS or _identity(part) not in self._held
            )
            self.shared += kept != passage
            if kept.strip():
                yield kept

    def _passages(self, path: Path) -> Iterator[str]:
        if not rows.is_json(path):
            yield from _paragraphs(path)
            return
        for place, row in rows.json_rows(path):
            try:
                text = self._row_text(row)
            except ValueError as error:
                raise BadInput(f"{place}: {error}") from None
            if text.strip():
                yield text

    def _row_text(self, row: Any) -> str:
        row = {"messages": row} if isinstance(row, list) else lowered(row) if isinstance(row, dict) else {"text": row}
        text = row.get("text")
        if text is None and (messages := read_messages(row)) is not None:
            if messages and self._tokenizer.chat_template:  # each window gets the opening, so a row needs none
                return render_chat(self._tokenizer, messages, tools=read_tools(row.get("tools")) or None).removeprefix(
                    self._tokenizer.decode(self._opening)
                )
            text = "\n\n".join(message["content"] for message in messages)
        if text is None and "text" not in row:
            raise ValueError(f"it has neither `text` nor `messages`. Its keys are {quoted(list(row), 200)}.")
        if not isinstance(text := "" if text is None else text, str):  # a table's empty cell is exported as null
            raise ValueError(f"its `text` is {quoted(text, 60)}, which is not text.")
        return encodable(text) + "\n\n"

    def _packed(self, passages: Iterable[str], most_tokens: int) -> Iterator[Window]:
        room, left = self._context - len(self._opening), most_tokens
        waiting: list[int] = []
        pieces = (passage[at : at + PIECE_CHARS] for passage in passages for at in range(0, len(passage), PIECE_CHARS))
        for piece in pieces:
            tokens = self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)[:left]
            waiting += tokens
            while len(waiting) >= room:
                yield Window(self._opening + waiting[:room])
                del waiting[:room]
            if not (left := left - len(tokens)):
                self.is_cut = True
                break
        if len(waiting) > 1:
            yield Window(self._opening + waiting)


def reaching(windows: Iterable[Window], context: int, most_places: int) -> Iterator[Window]:
    """Repeat a text that is shorter than the context at later positions, the last time at the context's end.

    RoPE turns K by its position, so a channel that is still in a short text swings in a long one.
    """
    for number, window in enumerate(windows):
        spare = 0 if number else context - len(window.tokens)
        steps = min(math.ceil(spare / max(len(window.tokens) - SINK_TOKENS, 1)), most_places - 1)
        for step in range(steps + 1):
            yield Window(window.tokens, spare * step // max(steps, 1))


def _paragraphs(path: Path) -> Iterator[str]:
    passage = ""
    for line in rows.lines(path, PASSAGE_CHARS):
        passage += line
        if not line.strip() or len(passage) >= PASSAGE_CHARS:
            if passage.strip():
                yield passage
            passage = ""
    if passage.strip():
        yield passage


def _identity(passage: str) -> int:
    return hash(" ".join(passage.split()))
