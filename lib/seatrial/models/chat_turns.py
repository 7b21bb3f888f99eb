"""One turn of a conversation, as OpenAI, TRL, axolotl, verl and LLaMA-Factory each spell it."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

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
MEDIA_KEYS = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")
TEXT_PARTS = ("text", "input_text", "output_text")
YES, NO = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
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
        if any(has_value(self.left.get(key)) for key in MEDIA_KEYS):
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
    return "" if content is None else str(content).encode(errors="replace").decode()  # JSON allows half a character


def read_turn(given: Mapping[str, Any], ignored: set[str]) -> Message:
    fields = Fields(given, ignored, "messages.")
    spoken_by = str(fields.take("role", "from")).strip().lower()
    if (role := ROLES.get(spoken_by)) is None:
        raise ValueError(f"a turn has the role {spoken_by!r:.40}, which is not system, user, assistant or tool")
    fields.require_text_only()
    content, is_rejected = fields.take("content", "value"), fields.take_is_rejected()
    if (spans := fields.take(*SPAN_KEYS)) is not None:  # only whole turns are learnt, so one such span rules it out
        is_rejected |= any(Fields(span, set()).take_is_rejected() for span in _tables(spans, "spans", "bad_spans"))
    thoughts = [text_of(fields.take(*REASONING_KEYS))] if role == "assistant" else []
    calls = _tables(fields.take("tool_calls", "function_call"), "tool calls", "bad_tool_call")
    if spoken_by in CALL_ROLES and isinstance(content, str) and (found := CALL_TEXT.match(content)):
        thoughts.append((found[1] or "").strip())
        content = found[2].strip().removesuffix("</tool_call>")
    if spoken_by in CALL_ROLES:
        calls, content = calls + _tables(content, "tool calls", "bad_tool_call"), ""
    elif _is_parts(content):
        content, is_part_rejected = _read_parts(content, thoughts, calls, ignored)
        is_rejected |= is_part_rejected
    elif role == "tool" and isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    optional = {
        "tool_calls": [_call(call) for call in calls],
        "tool_call_id": fields.take("tool_call_id"),
        "name": fields.take("name") if role == "tool" else None,
        "reasoning_content": "\n".join(filter(None, thoughts)),
    }
    fields.close()
    turn = {"role": role, "content": text_of(content)} | {key: value for key, value in optional.items() if value}
    return turn | {"weight": 0} if is_rejected and role == "assistant" else turn


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Return tool definitions. As text they are LLaMA-Factory's, which leave out the wrapping that templates take."""
    tools = _tables(value, "tools", "bad_tools")
    if tools == value:
        return tools
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.keys() & {"type", "text"} for part in content
    )


def _read_parts(
    parts: Iterable[dict[str, Any]], thoughts: list[str], calls: list[dict[str, Any]], ignored: set[str]
) -> tuple[str, bool]:
    """Return the text, and whether any part is not to be learnt. Reasoning and calls are added to their lists."""
    texts, is_rejected = [], False
    for part in parts:
        fields = Fields(part, ignored, "messages.content.")
        kind = fields.take("type") or "text"
        fields.require_text_only()
        is_rejected |= fields.take_is_rejected()
        if kind in TEXT_PARTS:
            texts.append(text_of(fields.take("text", "value", "content")))
        elif kind in REASONING_KEYS:
            thoughts.append(text_of(fields.take(kind, "text", "value", "content")))
        elif kind in CALL_ROLES:
            calls += _tables(fields.take(kind, "value") or "a call that is missing", "tool calls", "bad_tool_call")
        else:
            raise NotText(f"a turn has a part of the type {kind!r:.40}")
        fields.close()
    return "".join(texts), is_rejected


def _tables(value: Any, what: str, reason: str) -> list[dict[str, Any]]:
    """Read one table or a list of them, any of which may be JSON text."""
    value = unpacked(value)
    tables = list(map(unpacked, value if isinstance(value, list) else [value])) if has_value(value) else []
    if not all(isinstance(table, dict) for table in tables):
        raise Unusable(f"its {what} are not JSON objects", reason)
    return tables


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Return a call in OpenAI's form, but with its arguments parsed: chat templates take a table."""
    if "function" not in call:
        function = {"name": call.get("name"), "arguments": call.get("arguments", call.get("parameters", {}))}
        call = {key: call[key] for key in ("id",) if key in call} | {"type": "function", "function": function}
    function = unpacked(call["function"])
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Unusable("a tool call has no name", "bad_tool_call")
    return call | {"function": function | {"arguments": unpacked(function.get("arguments", {}))}}
