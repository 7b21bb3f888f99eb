"""A chat completion's bytes, each with its time of arrival, into figures. Pure: the network is in stream.py."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from seatrial.base.console import encodable
from seatrial.client.api import BadReply, error_text, is_count
from seatrial.probes.token_runs import JoinedStream

BOM = b"\xef\xbb\xbf"
DONE = b"[DONE]"
MIN_TPOT_S = 0.00025  # no model on one box decodes a stream at 4,000 tokens a second: that is a flushed buffer
FINISHED = ("stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn")
REASONING_KEYS = ("reasoning", "reasoning_content")  # vLLM's, and llama.cpp's


@dataclass
class Response:
    """The raw response. Times are seconds from the moment that the request was written."""

    status: int | None = None
    is_stream: bool = False
    chunks: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    ended_s: float = 0
    broken: str | None = None  # why the HTTP message is not whole


@dataclass
class Reply:
    error: str | None = None  # if set, the request failed, whatever its status
    status: int | None = None
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int | None = None  # all counts are the server's: a chunk may hold any number of tokens
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    ttft_s: float | None = None  # the first content, reasoning or tool call
    first_answer_s: float | None = None  # the first content or tool call
    last_token_s: float | None = None
    wall_s: float = 0
    model: str | None = None  # as the reply names it
    reasoning_key: str = REASONING_KEYS[0]  # the one that this server uses

    @property
    def tpot_s(self) -> float | None:
        """Time per token after the first. Unknown if all came at once, as through a proxy that buffers."""
        if self.ttft_s is None or self.last_token_s is None or (self.completion_tokens or 0) < 2:
            return None
        tpot_s = (self.last_token_s - self.ttft_s) / ((self.completion_tokens or 0) - 1)
        return tpot_s if tpot_s >= MIN_TPOT_S else None


class _Failed(Exception):
    pass


def read_reply(response: Response) -> Reply:
    reply = Reply(status=response.status, wall_s=response.ended_s)
    body = b"".join(response.chunks)
    with _validated(reply):
        if response.status is None:
            raise _Failed(response.broken or "no response")
        if response.status != 200:
            raise _Failed(f"the server answered {error_text(response.status, body[:2000].decode(errors='replace'))}")
        if response.is_stream or body.lstrip(BOM).lstrip().startswith((b"data:", b":")):
            _read_stream(body, response, reply)
        elif response.broken:
            raise _Failed(response.broken)
        else:
            _read_whole(_objects([body])[0], reply)
    return reply


def read_completion(parsed: Any) -> Reply:
    """Read a reply that was neither streamed nor timed."""
    reply = Reply(status=200)
    with _validated(reply):
        _reject_error(parsed)
        _read_whole(parsed, reply)
    return reply


@contextmanager
def _validated(reply: Reply) -> Iterator[None]:
    """Turn whatever is wrong with the server's JSON into the reply's error. After this, each field has its type."""
    try:
        yield
        functions = [call["function"] for call in reply.tool_calls]
        texts = [reply.text, reply.reasoning, reply.model or ""]
        texts += [function[key] for function in functions for key in ("name", "arguments")]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("its content, reasoning, model or tool call is not text")
        reply.text, reply.reasoning = encodable(reply.text), encodable(reply.reasoning)
        if reply.finish_reason not in FINISHED:
            raise _Failed(f"the reply did not finish (finish_reason is {reply.finish_reason!s:.40})")
    except _Failed as failure:
        reply.error = encodable(str(failure))
    except (LookupError, TypeError, AttributeError) as error:
        reply.error = str(BadReply.form(f"{type(error).__name__}: {error}"))
        reply.text, reply.reasoning, reply.tool_calls, reply.model = "", "", [], None


def _read_whole(whole: dict[str, Any], reply: Reply) -> None:
    choice = whole["choices"][0]
    reply.text = choice["message"].get("content") or ""
    reply.reasoning = _reasoning(choice["message"], reply) or ""
    calls = choice["message"].get("tool_calls") or []
    reply.tool_calls = [{"id": f"call_{number}", **call} for number, call in enumerate(calls)]
    reply.finish_reason, reply.model = choice.get("finish_reason"), whole.get("model")
    _read_counts(whole, reply)


def _read_stream(body: bytes, response: Response, reply: Reply) -> None:
    text: list[str] = []
    reasoning: list[str] = []
    calls_by_index: dict[int, dict[str, Any]] = {}
    first = first_answer = last = None  # offsets in the body
    joined = JoinedStream.of(body)
    datas, offsets, is_done = _events(joined.body)
    events = _objects(datas)
    reply.model = next(filter(None, (event.get("model") for event in events[:1] + events[-1:])), None)
    for event, offset in zip(events, offsets, strict=True):
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            content, thought = delta.get("content"), _reasoning(delta, reply)
            if content:
                text.append(content)
            if thought:
                reasoning.append(thought)
            calls = delta.get("tool_calls")
            for part in calls or ():
                _add_to_call(calls_by_index, part)
            if first_answer is None and (content or calls):
                first_answer = offset
            if first is None and (content or calls or thought):
                first = offset
            # After the first, an empty text is a token too: a special one, or half a character.
            is_token = content == "" and not (choice.get("finish_reason") or event.get("usage"))
            if first is not None and (content or calls or thought or is_token):
                last = offset
            reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        if event.get("usage") or event.get("timings"):
            _read_counts(event, reply)
    if not is_done:
        raise _Failed(f"the stream ended early: {response.broken or 'it has no [DONE]'}")
    ends = list(accumulate(map(len, response.chunks)))
    reply.ttft_s, reply.first_answer_s, reply.last_token_s = (
        None if offset is None else response.times[bisect_right(ends, joined.original(offset))]
        for offset in (first, first_answer, last)
    )
    reply.text, reply.reasoning = "".join(text), "".join(reasoning)
    reply.tool_calls = list(calls_by_index.values())


def _add_to_call(calls: dict[int, dict[str, Any]], part: dict[str, Any]) -> None:
    """Add a streamed part to its tool call. The id and the name come once, and the arguments in pieces."""
    blank = {"id": f"call_{len(calls)}", "type": "function", "function": {"name": "", "arguments": ""}}
    call, function = calls.setdefault(part.get("index", 0), blank), part.get("function") or {}
    call["id"] = part.get("id") or call["id"]
    call["function"]["name"] = function.get("name") or call["function"]["name"]
    call["function"]["arguments"] += function.get("arguments") or ""


def _events(body: bytes) -> tuple[list[bytes], list[int], bool]:
    """Return each server-sent event's data, the offset of the byte that completed it, and whether [DONE] came."""
    offset = len(BOM) if body.startswith(BOM) else 0
    datas, offsets = [], []
    data, is_error = b"", False
    for line in body[offset:].splitlines(keepends=True):
        if line.startswith(b"data:"):
            data += line[5:]  # with its line end, which JSON takes for a space
        elif line[0] in b"\r\n":
            if is_error:
                raise _Failed(f"the stream carried an error: {data.strip().decode(errors='replace'):.300}")
            data = data.strip()
            if data == DONE:
                break
            if data:
                datas.append(data)
                offsets.append(offset)
                data = b""
        elif line.startswith(b"error:"):  # older llama.cpp's
            data, is_error = line[6:], True
        elif line.startswith(b"event:"):
            is_error = line[6:].strip() == b"error"
        offset += len(line)
    return datas, offsets, data.strip() == DONE


def _objects(datas: list[bytes]) -> list[dict[str, Any]]:
    """Parse all events in one call, at half the cost. Only if that fails is each parsed, to name the bad one."""
    values = []
    with suppress(ValueError, RecursionError):
        values = json.loads((b"[%s]" % b",".join(datas)).decode(errors="replace"))
    if len(values) != len(datas):
        values = [_parsed(data) for data in datas]
    for value in values:
        _reject_error(value)
    return values


def _reject_error(value: dict[str, Any]) -> None:
    if value.get("error") or value.get("object") == "error":
        raise _Failed(f"the reply carried an error: {json.dumps(value.get('error') or value):.300}")


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        raise _Failed(f"the reply is not JSON: {data[:100]!r}") from None


def _reasoning(message: dict[str, Any], reply: Reply) -> Any:
    for key in REASONING_KEYS:
        if thought := message.get(key):
            reply.reasoning_key = key
            return thought
    return None


def _read_counts(event: dict[str, Any], reply: Reply) -> None:
    usage, timings = event.get("usage") or {}, event.get("timings") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    counts = {
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "cached_tokens": timings.get("cache_n", cached),
        "draft_tokens": timings.get("draft_n"),
        "accepted_tokens": timings.get("draft_n_accepted"),
    }
    for name, count in counts.items():
        if is_count(count):
            setattr(reply, name, count)
