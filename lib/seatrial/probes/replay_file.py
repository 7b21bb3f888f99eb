"""A file of requests to replay: OpenAI bodies, or the rows of a Mooncake trace. docs/measuring.md describes both."""

import itertools
import math
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from seatrial.base import rows
from seatrial.base.errors import BadInput, quoted
from seatrial.base.files import MIB, file_hash
from seatrial.client.api import is_count
from seatrial.models.chat_turns import lowered, unpacked
from seatrial.models.questions import is_chat

MAX_MIB = 256
MAX_REQUESTS = 1_000_000
MAX_SPAN_S = 7 * 86_400
# The first that a row has is its arrival. In a log, `time` may be how long it took.
TIME_NAMES = ("arrival", "arrival_time", "timestamp", "created", "offset", "at", "time")
TIME_KEYS = {f"{name}_{unit}".removesuffix("_"): unit for name in TIME_NAMES for unit in ("s", "ms", "")}
LOG_KEYS = ("id", "response", "usage", "status")
WRAPPERS = ("body", "request")  # as in OpenAI's batch files, and in request logs
UNIX_TIME_S, UNIX_TIME_MS = 1e9, 1e12  # a time since 1970 is at least this large
LEAST_PLAIN_GAP = 20  # whole timestamps that are closer than this on average may be seconds or milliseconds
BLOCK_SIZES = (512, 256, 128, 64, 32, 16)  # Mooncake's, and those of traces in its form


@dataclass(frozen=True)
class TraceRow:
    input_tokens: int
    output_tokens: int
    blocks: list[int]  # the prompt's, by id. Rows that start with the same ids share that prefix


@dataclass(frozen=True)
class ReplayFile:
    name: str
    hash: str
    requests: list[dict[str, Any] | TraceRow]  # in the order of their arrival
    arrivals_s: list[float] | None  # from the first
    block_tokens: int = BLOCK_SIZES[0]


def read_replay(path: Path, most: int | None = None) -> ReplayFile:
    """Read the requests, or only the file's first `most`. A file of any size may be read in part."""
    if most is None and path.is_file() and path.stat().st_size > MAX_MIB * MIB:
        raise BadInput(f"{path}: larger than the limit of {MAX_MIB} MiB. Take its start with --requests.")
    requests: list[dict[str, Any] | TraceRow] = []
    times, places = [], []
    for place, row in itertools.islice(rows.json_rows(path), most):
        if len(requests) == MAX_REQUESTS:
            raise BadInput(f"{path}: more than the limit of {MAX_REQUESTS:,} requests. Take its start with --requests.")
        try:
            fields = lowered(row) if isinstance(row, dict) else {}
            times.append(_time(fields) or _time(_unwrapped(fields)))
            requests.append(_trace_row(fields) if "input_length" in fields else _body(fields))
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
        places.append(place)
        if isinstance(requests[0], TraceRow) != isinstance(requests[-1], TraceRow):
            raise BadInput(f"{place}: the file has both request bodies and rows of a trace. Keep one kind.")
        if (times[0] is None) != (times[-1] is None):
            raise BadInput(f"{place}: only some requests have an arrival time. Give each one, or none.")
    if not requests:
        raise BadInput(f"{path}: it has no requests.")
    trace = [row for row in requests if isinstance(row, TraceRow)]
    arrivals_s = _arrivals_s(path, [time for time in times if time], is_trace=bool(trace))
    order = sorted(range(len(requests)), key=arrivals_s.__getitem__) if arrivals_s else range(len(requests))
    ordered = [requests[number] for number in order]
    return ReplayFile(
        path.name, file_hash(path)[:12], ordered, sorted(arrivals_s) or None, _block_tokens(trace, places)
    )


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    return next((inner for key in WRAPPERS if isinstance(inner := unpacked(fields.get(key)), dict)), fields)


def _body(fields: dict[str, Any]) -> dict[str, Any]:
    body = {key: value for key, value in _unwrapped(fields).items() if key not in (*TIME_KEYS, *LOG_KEYS)}
    if "messages" not in body and isinstance(body.get("prompt"), str):
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    if not is_chat(body.get("messages")):
        raise ValueError("a request needs `messages`, a list of turns with their `role`, or `prompt` as text.")
    return body


def _trace_row(fields: dict[str, Any]) -> TraceRow:
    lengths, blocks = [fields["input_length"], fields.get("output_length", "")], fields.get("hash_ids") or []
    lengths = [int(length) if isinstance(length, float) and length.is_integer() else length for length in lengths]
    if not (all(map(is_count, lengths)) and isinstance(blocks, list) and all(type(block) is int for block in blocks)):
        raise ValueError("`input_length` and `output_length` are counts of tokens, and `hash_ids` a list of integers.")
    return TraceRow(lengths[0], max(lengths[1], 1), blocks)


def _time(fields: dict[str, Any]) -> tuple[float, str] | None:
    """Return a row's arrival time with its unit, which is empty if its key does not say."""
    for key, unit in TIME_KEYS.items():
        if (value := fields.get(key)) is None:
            continue
        if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?", value.strip()):
            value = float(value)
        if type(value) in (int, float) and 0 <= value < 1e14:
            return value, unit or ("" if key == "timestamp" or value >= UNIX_TIME_S else "s")
        try:  # Python 3.10 reads neither Z nor every number of decimals
            text = re.sub(r"\.(\d+)", lambda digits: f".{digits[1]:0<6.6}", str(value).strip()).replace("Z", "+00:00")
            moment = datetime.fromisoformat(text)
        except ValueError:
            raise ValueError(
                f"{key}: {quoted(value, 40)} is not a time. Write a number, or 2026-01-31T09:30:00."
            ) from None
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp(), "s"
    return None


def _arrivals_s(path: Path, times: list[tuple[float, str]], *, is_trace: bool) -> list[float]:
    plain = [value for value, unit in times if not unit]
    if plain and min(plain) >= UNIX_TIME_S:
        plain_unit = "ms" if min(plain) >= UNIX_TIME_MS else "s"
    elif is_trace or not plain:
        plain_unit = "ms"
    elif any(value % 1 for value in plain):
        plain_unit = "s"
    elif 0 < max(plain) - min(plain) < LEAST_PLAIN_GAP * (len(plain) - 1):
        raise BadInput(f"{path}: `timestamp` could be in seconds or milliseconds. Rename it arrival_s or arrival_ms.")
    else:
        plain_unit = "ms"
    seconds = [value / (1000 if (unit or plain_unit) == "ms" else 1) for value, unit in times]
    first = min(seconds, default=0)
    if max(seconds, default=0) - first > MAX_SPAN_S:
        raise BadInput(f"{path}: its arrivals span over the limit of {MAX_SPAN_S // 86_400} days. Check their unit.")
    return [second - first for second in seconds]


def _block_tokens(trace: list[TraceRow], places: list[str]) -> int:
    """Return the size of the trace's blocks. A prompt's last block may be partial, and may have no id."""
    sizes = list(BLOCK_SIZES)
    for row, place in zip(trace, places, strict=False):
        if row.blocks:
            sizes = [size for size in sizes if len(row.blocks) - row.input_tokens // size in (0, 1)]
            sizes = [size for size in sizes if len(row.blocks) <= math.ceil(row.input_tokens / size)]
        if not sizes:
            raise BadInput(
                f"{place}: {len(row.blocks)} hash_ids do not suit {row.input_tokens} tokens. "
                f"Each stands for one block, of the same size in every row: {', '.join(map(str, BLOCK_SIZES))}."
            )
    return sizes[0]
