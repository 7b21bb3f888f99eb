"""Conversations in the forms that data sets give them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    **dict.fromkeys(("bot", "chatgpt", "bard", "bing", "function_call"), "assistant"),
    "function": "tool",
    "tool": "tool",
    "observation": "tool",
}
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


class NotText(ValueError):
    pass


def lowered(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items()}


def read_messages(row: Mapping[str, Any]) -> list[Message] | None:
    """Return the row's turns, or None if it is not a conversation. Raise ValueError for a malformed one."""
    row = lowered(row)
    if key := next((key for key in TURNS if row.get(key) is not None), None):
        turns = _turns(row[key], key)
    elif pair := next((pair for pair in PAIRS if set(pair) <= row.keys()), None):
        asked, answered = (row[key] for key in pair)
        more = (pair[0] != "input" and row.get("input")) or row.get("context")
        if more and not isinstance(asked, list):
            more = more if isinstance(more, str) else json.dumps(more, ensure_ascii=False)
            asked = f"{text_of(asked)}\n\n{text_of(more)}"
        turns = _history(row.get("history")) + _side(asked, "user") + _side(answered, "assistant")
    else:
        return None
    if row.get("system") and not any(turn["role"] == "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": text_of(row["system"])})
    return turns


def is_answer(turn: Message) -> bool:
    """Tell whether the turn is an assistant's answer to train on."""
    return (
        turn["role"] == "assistant" and bool(turn["content"].strip() or "tool_calls" in turn) and "weight" not in turn
    )


def _history(pairs: Any) -> list[Message]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return _turns(pairs, "history") if pairs else []
    return [turn for asked, answered in pairs for turn in _side(asked, "user") + _side(answered, "assistant")]


def _parse_arguments(calls: Any) -> None:
    """Parse tool calls' arguments. The API gives them as JSON text, and chat templates take a table."""
    for call in calls if isinstance(calls, list) else []:
        with suppress(LookupError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])


def _side(value: Any, role: str) -> list[Message]:
    return _turns(value, role) if isinstance(value, list) else [{"role": role, "content": text_of(value)}]


def _turns(value: Any, key: str) -> list[Message]:
    if not (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        raise ValueError(f"`{key}` is not a list of turns")
    turns = []
    for turn in map(lowered, value):
        role = str(turn.get("role", turn.get("from"))).strip().lower()
        if role not in ROLES:
            raise ValueError(f"a turn has the role {role!r:.40}, which is not system, user, assistant or tool")
        calls = {name: turn[name] for name in ("tool_calls", "tool_call_id", "reasoning_content") if turn.get(name)}
        calls |= {"weight": 0} if turn.get("weight") == 0 else {}
        _parse_arguments(calls.get("tool_calls"))
        turns.append({"role": ROLES[role], "content": text_of(turn.get("content", turn.get("value"))), **calls})
    return turns


def text_of(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "".join(text_of(part["text"]) for part in content)
    if isinstance(content, list | dict):
        raise NotText("a turn holds something other than text")
    return "" if content is None else str(content).encode(errors="replace").decode()  # JSON allows half a character
