"""One turn of a conversation, as OpenAI, TRL, axolotl, verl and LLaMA-Factory each spell it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from seatrial.base.console import encodable
from seatrial.base.errors import quoted

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
CALL_ROLES = ("function_call", "tool_call")  # their text is the call, as JSON
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
# When one of these is false or zero, the answer is not to be learnt.
LEARN_KEYS = ("label", "kto_tag", "train", "training", "weight", "loss", "loss_weight", "loss_mask")
SPAN_KEYS = ("train_detail", "training_detail")  # axolotl's lists of spans, each with such a key
MEDIA_KEY = re.compile(r"(?:^|_)(?:image|img|picture|photo|video|audio)s?(?:_?\d+|_url|_path|_file)?$")
TEXT_PARTS = ("text", "input_text", "output_text")
YES = ("true", "yes", "1", "1.0", "chosen", "good", "desirable")
NO = ("false", "no", "0", "0.0", "-1", "-1.0", "rejected", "bad", "undesirable")
CALL_TEXT = re.compile(r"(?s)\s*(?:<think>(.*?)</think>)?\s*(?:<tool_call>)?(.*)")


class Unusable(ValueError):
    """A well-formed row that cannot be trained on. `reason` is what an export counts it as."""

    def __init__(self, message: str, reason: str = "not_text") -> None:
        super().__init__(message)
        self.reason = reason


class NotText(Unusable):
    pass


class Fields:
    """The keys of a row, a turn or a part. A key that has a value and is never taken is added to `ignored`."""

    def __init__(self, given: Mapping[str, Any], ignored: set[str], prefix: str = "") -> None:
        self.left, self.ignored, self._prefix = lowered(given), ignored, prefix

    def take(self, *keys: str) -> Any:
        """Take the first of these keys that has a value, and any other that repeats it."""
        value = next((self.left[key] for key in keys if has_value(self.left.get(key))), None)
        for key in keys:
            if key in self.left and self.left[key] == value:
                del self.left[key]
        return value

    def take_is_rejected(self) -> bool:
        """Take the keys that say whether to learn. Any other value, such as a weight of 0.5, is not understood."""
        said = {key: str(self.left[key]).strip().lower() for key in LEARN_KEYS if key in self.left}
        masks = [self.left.pop(key) for key in said if key == "loss_mask" and isinstance(self.left[key], list)]
        for key in (key for key, value in said.items() if value in (*YES, *NO)):
            del self.left[key]
        return any(value in NO for value in said.values()) or not all(map(all, masks))

    def require_text_only(self) -> None:
        if any(_is_media(key, value) for key, value in self.left.items()):
            raise NotText("it has a picture, a video or a sound")

    def close(self) -> None:
        self.ignored.update(self._prefix + key for key, value in self.left.items() if has_value(value))


def lowered(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items()}


def has_value(value: Any) -> bool:
    return value not in (None, "", [], {})


def unpacked(value: Any) -> Any:
    """Parse JSON text, which is how CSV and Parquet files hold lists and tables. Anything else stays as it is."""
    if isinstance(value, str) and (value.lstrip()[:1] in ("[", "{") or value == "null"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def text_of(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") is not None for part in content):
        return "".join(text_of(part["text"]) for part in content)
    if isinstance(content, list | dict | bytes):
        raise NotText("a turn holds something other than text")
    return "" if content is None else encodable(str(content))


def read_turn(given: Mapping[str, Any], ignored: set[str]) -> Message:
    fields = Fields(given, ignored, "messages.")
    spoken_by = str(fields.take("role", "from")).strip().lower()
    if (role := ROLES.get(spoken_by)) is None:
        raise ValueError(f"a turn has the role {quoted(spoken_by, 40)}, which is not system, user, assistant or tool")
    fields.require_text_only()
    parts = _Parts(is_rejected=_take_is_rejected_turn(fields))
    parts.thoughts += [text_of(fields.take(*REASONING_KEYS))] if role == "assistant" else []
    parts.add_calls(fields.take("tool_calls", "function_call"), ignored)
    content = fields.take("content", "value")
    if spoken_by in CALL_ROLES:
        parts.add_call_turn(content, ignored)
    elif role == "tool" and _is_tool_data(content):
        parts.texts.append(json.dumps(content, ensure_ascii=False, default=str))
    elif isinstance(content, list) and all(
        isinstance(part, dict) and part.keys() & {"type", "text"} for part in content
    ):
        for part in content:
            parts.add_part(Fields(part, ignored, "messages.content."))
    else:
        parts.texts.append(text_of(content))
    optional = {
        "tool_calls": parts.calls,
        "tool_call_id": fields.take("tool_call_id"),
        "name": fields.take("name") if role == "tool" else None,
        "reasoning_content": "\n".join(filter(None, parts.thoughts)),
    }
    fields.close()
    turn = {"role": role, "content": text_of("".join(parts.texts))} | {
        key: value for key, value in optional.items() if value
    }
    return turn | {"weight": 0} if parts.is_rejected and role == "assistant" else turn


def read_tools(value: Any) -> list[Any]:
    """Return tool definitions. As text they are LLaMA-Factory's, which leave out the wrapping that templates take."""
    if isinstance(value, list) and value == list(map(unpacked, value)):
        return value
    tools = _tables(value, "tools", "bad_tools")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


@dataclass
class _Parts:
    """What one turn holds, gathered from wherever the data set puts it."""

    is_rejected: bool
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    def add_calls(self, given: Any, ignored: set[str]) -> None:
        self.calls += [_call(call, ignored) for call in _tables(given, "tool calls", "bad_tool_call")]

    def add_call_turn(self, content: Any, ignored: set[str]) -> None:
        if isinstance(content, str) and (found := CALL_TEXT.match(content)):
            self.thoughts.append(text_of(found[1]).strip())
            content = found[2].strip().removesuffix("</tool_call>")
        self.add_calls(content, ignored)

    def add_part(self, part: Fields) -> None:
        kind = part.take("type") or "text"
        part.require_text_only()
        self.is_rejected |= part.take_is_rejected()
        if kind in TEXT_PARTS:
            self.texts.append(text_of(part.take("text", "value", "content")))
        elif kind in REASONING_KEYS:
            self.thoughts.append(text_of(part.take(kind, "text", "value", "content")))
        elif kind in CALL_ROLES and (call := part.take(kind, "value")):
            self.add_calls(call, part.ignored)
        else:
            raise NotText(f"a turn has a part of the type {quoted(kind, 40)}")
        part.close()


def _take_is_rejected_turn(turn: Fields) -> bool:
    """Only whole turns are learnt, so one span that is not to be learnt rules out its turn."""
    spans = [Fields(span, set()) for span in _tables(turn.take(*SPAN_KEYS), "spans", "bad_spans")]
    return turn.take_is_rejected() or any(span.take_is_rejected() for span in spans)


def _is_media(key: str, value: Any) -> bool:
    """Tell by the key's name, or by the value: the hub stores a picture or a sound as `bytes` and a `path`."""
    first = value[0] if isinstance(value, list) and value else value
    is_stored_file = isinstance(first, bytes) or (isinstance(first, dict) and bool(first.keys() & {"bytes", "array"}))
    return is_stored_file or (bool(MEDIA_KEY.search(key)) and has_value(value) and not isinstance(value, int | float))


def _is_tool_data(content: Any) -> bool:
    """Tell a tool's own JSON from a list of content parts."""
    if not isinstance(content, list):
        return isinstance(content, dict)
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    return not any(kind in TEXT_PARTS or MEDIA_KEY.search(kind) for kind in kinds)


def _tables(value: Any, what: str, reason: str) -> list[dict[str, Any]]:
    """Read one table or a list of them, any of which may be JSON text."""
    value = unpacked(value)
    tables = list(map(unpacked, value if isinstance(value, list) else [value])) if has_value(value) else []
    if not all(isinstance(table, dict) for table in tables):
        raise Unusable(f"its {what} are not JSON objects", reason)
    return tables


def _call(given: dict[str, Any], ignored: set[str]) -> dict[str, Any]:
    """Return a call in OpenAI's form, but with its arguments parsed: chat templates take a table."""
    call = function = Fields(given, ignored, "messages.tool_calls.")
    if inner := _tables(call.take("function"), "tool calls", "bad_tool_call"):
        function = Fields(inner[0], ignored, "messages.tool_calls.function.")
    call_id, _, name = call.take("id"), call.take("type"), function.take("name")
    arguments = function.take("arguments", "args", "parameters", "input")
    if not isinstance(name, str) or (
        arguments is None and any(isinstance(v, dict) and v for v in function.left.values())
    ):
        raise Unusable("a tool call lacks `name` or `arguments`", "bad_tool_call")
    call.close()
    function.close()
    called = {"name": name, "arguments": {} if arguments is None else unpacked(arguments)}
    return ({"id": call_id} if call_id else {}) | {"type": "function", "function": called}
