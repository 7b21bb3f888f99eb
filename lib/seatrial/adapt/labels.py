"""A conversation as tokens, and which of them are the assistant's. Importing this needs the `train` extra."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.adapt.data import ChatRow
from seatrial.base.errors import BadInput
from seatrial.models.causal_lm import render_chat
from seatrial.models.chat import is_answer
from seatrial.models.chat_turns import REASONING_KEYS, Message

BLANK = "\ue000"
Span = tuple[int, int]  # in characters: where a turn's own text starts, and after which its end-of-turn token comes


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    learnt: NDArray[np.bool_]  # by position, never by id: so it does not matter whether pad is EOS


class Labeller:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        if not tokenizer.chat_template:
            raise BadInput("--base: the model has no chat template. Use its instruction-tuned version.")
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self.markers = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        # Templates differ in the key that they read the reasoning from.
        self.reasoning_key = next(filter(self._renders_reasoning, REASONING_KEYS), None)

    def examples(self, row: ChatRow, *, last_only: bool = False) -> list[Example]:
        """Tokenize a conversation: one example, or more if it is long or the template rewrites earlier turns."""
        turns = [index for index in range(len(row.messages)) if _is_answer(row.messages, index)]
        if not turns:
            raise BadInput(f"{row.place}: no assistant turn follows a user's, so there is nothing to learn.")
        render = partial(render_chat, self.tokenizer, tools=row.tools)
        texts: dict[str, list[Span]] = {}
        renamed = {"reasoning_content": self.reasoning_key} if self.reasoning_key else {}
        messages = [{renamed.get(key, key): value for key, value in turn.items()} for turn in row.messages]
        try:
            whole = render(messages)
            for index in turns[-1:] if last_only else turns:
                text, span = self._turn(messages[: index + 1], render)
                texts.setdefault(whole if whole.startswith(text) else text, []).append(span)
        except ValueError as error:
            raise BadInput(f"{row.place}: {error}") from None
        return [window for text, spans in texts.items() for window in self._windows(self._masked(text, spans))]

    def shown(self, example: Example) -> str:
        runs = groupby(zip(example.tokens.tolist(), example.learnt, strict=True), key=lambda pair: pair[1])
        texts = ((is_learnt, self.tokenizer.decode([token for token, _ in run])) for is_learnt, run in runs)
        return "".join(f"⟦{text}⟧" if is_learnt else text for is_learnt, text in texts)

    def _renders_reasoning(self, key: str) -> bool:
        chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So.", key: BLANK}]
        with suppress(ValueError):
            return BLANK in render_chat(self.tokenizer, chat)
        return False

    def _turn(self, messages: list[Message], render: Callable[[list[Message]], str]) -> tuple[str, Span]:
        """Find the answer in the rendered text: it is what changes when a blank takes its place."""
        *before, answer = messages
        text, blank = render(messages), render([*before, {"role": "assistant", "content": BLANK}])
        if "tool_calls" in answer and text == render([*before, {k: v for k, v in answer.items() if k != "tool_calls"}]):
            raise ValueError("the model's chat template leaves out tool calls, so it would learn to make none.")
        start = len(os.path.commonprefix([text, blank]))  # noqa: RUF071
        end = len(text) - len(os.path.commonprefix([text[start:][::-1], blank[::-1]]))  # noqa: RUF071
        if not self.markers & set(self.tokenizer(text[start:], add_special_tokens=False)["input_ids"]):
            text += self.tokenizer.eos_token or ""  # or it would never learn to stop
        return text, (start, end)

    def _masked(self, text: str, spans: list[Span]) -> Example:
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens, ends = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"])[:, 1]
        learnt = np.zeros(len(tokens), bool)
        for start, end in spans:
            first, after = np.searchsorted(ends, [start, end], side="right")
            last = next((i for i in range(after, len(tokens)) if int(tokens[i]) in self.markers), len(tokens) - 1)
            learnt[max(int(first), 1) : last + 1] = True
        return Example(tokens, learnt)

    def _windows(self, whole: Example) -> Iterator[Example]:
        """Split an example so that each learnt token is in one window, after at least half a window of context."""
        left = whole.learnt.copy()
        for start in range(0, len(left), self.max_tokens // 2):
            learnt = left[start : start + self.max_tokens].copy()
            left[start : start + self.max_tokens] = False
            if learnt.any():
                size = int(np.flatnonzero(learnt)[-1]) + 1
                yield Example(whole.tokens[start : start + size], learnt[:size])


def _is_answer(messages: list[Message], index: int) -> bool:
    return is_answer(messages[index]) and any(turn["role"] == "user" for turn in messages[:index])
