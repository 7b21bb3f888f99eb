"""Conversations in the forms that data sets give them."""

import json
from collections.abc import Mapping
from typing import Any

from seatrial.models.chat_turns import REASONING_KEYS, Fields, Message, has_value, read_turn, text_of, unpacked

TURNS = ("messages", "conversations", "conversation")
PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
    ("user", "assistant"),
)


def read_messages(row: Mapping[str, Any]) -> list[Message] | None:
    """Return the row's turns, or None if it is not a conversation. Raise ValueError for a malformed one."""
    return take_messages(Fields(row, set()))


def take_messages(row: Fields, columns: tuple[str, str] | None = None) -> list[Message] | None:
    """Take the turns out of the row. `columns` names its prompt and its answer, instead of the usual names."""
    key = None if columns else next((key for key in TURNS if row.left.get(key) is not None), None)
    if key:
        turns = _turns(unpacked(row.left.pop(key)), key, row.ignored)
    elif pair := next((pair for pair in ([columns] if columns else PAIRS) if set(pair) <= row.left.keys()), None):
        turns = _take_pair(row, pair)
    else:
        return None
    if not any(turn["role"] == "system" for turn in turns) and (system := row.take("system", "system_prompt")):
        turns.insert(0, {"role": "system", "content": text_of(system)})
    last = turns[-1] if turns and turns[-1]["role"] == "assistant" else None
    if last and "reasoning_content" not in last:
        thought = row.take(*(key for key in REASONING_KEYS if isinstance(row.left.get(key), str)))
        last |= {"reasoning_content": text_of(thought)} if thought else {}
    return turns


def is_answer(turn: Message) -> bool:
    """Tell whether the turn is an assistant's answer to train on."""
    return (
        turn["role"] == "assistant" and bool(turn["content"].strip() or "tool_calls" in turn) and "weight" not in turn
    )


def _take_pair(row: Fields, pair: tuple[str, str]) -> list[Message]:
    asked, answered = row.left.pop(pair[0]), row.left.pop(pair[1])
    if not isinstance(asked, list) and (more := row.take("input", "context")):
        more = more if isinstance(more, str) else json.dumps(more, ensure_ascii=False, default=str)
        asked = f"{text_of(asked)}\n\n{text_of(more)}"
    prompt, answer = _side(asked, "user", row.ignored), _side(answered, "assistant", row.ignored)
    is_repeated = answer[: len(prompt)] == prompt  # as in a preference set's `chosen`
    return _history(unpacked(row.take("history")), row.ignored) + ([] if is_repeated else prompt) + answer


def _history(pairs: Any, ignored: set[str]) -> list[Message]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return _turns(pairs, "history", ignored) if has_value(pairs) else []
    sides = (side for pair in pairs for side in zip(pair, ("user", "assistant"), strict=True))
    return [turn for value, role in sides for turn in _side(value, role, ignored)]


def _side(value: Any, role: str, ignored: set[str]) -> list[Message]:
    if isinstance(value, list):
        return _turns(value, "prompt" if role == "user" else "answer", ignored)
    return [{"role": role, "content": text_of(value)}]


def _turns(value: Any, key: str, ignored: set[str]) -> list[Message]:
    if not (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        raise ValueError(
            f"`{key}` is not a list of turns" if key in TURNS else f"its {key} is a list, but not of turns"
        )
    return [read_turn(turn, ignored) for turn in value]
