"""Users' files of any size, a line or a JSON value at a time."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import MIB, read_text

MAX_ROW_MIB = 16
MAX_JSON_MIB = 256  # of one JSON document, which cannot be streamed
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def lines(path: Path, most_chars: int) -> Generator[str, None, None]:
    """Yield the file's lines. One longer than `most_chars` comes in pieces."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(most_chars):
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError:
        raise BadInput(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None


def is_json(path: Path) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES or isinstance(_first_row(path), dict)


def json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each value of JSON Lines or of a JSON list, with its place for a message."""
    if _is_one_document(path):
        whole = _parsed(read_text(path, MAX_JSON_MIB), str(path))
        for number, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield f"{path}: item {number}", value
        return
    most = MAX_ROW_MIB * MIB if path.suffix.lower() != ".json" else MAX_JSON_MIB * MIB
    for number, line in enumerate(lines(path, most + 1), 1):
        place = f"{path}: line {number}"
        if len(line) > most:
            raise BadInput(f"{place}: longer than the limit of {most // MIB} MiB. Split it.")
        if line.strip():
            yield place, _parsed(line.rstrip(), place)


def _is_one_document(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        return not isinstance(_first_row(path), dict)
    return _first_line(path) == "["  # an indented list that was saved as .jsonl


def _first_line(path: Path) -> str:
    with closing(lines(path, MAX_ROW_MIB * MIB)) as pieces:
        return next(filter(None, map(str.strip, pieces)), "")


def _first_row(path: Path) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(_first_line(path))
    return None


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        cause = str(error) if "\n" in text else str(error).replace("line 1 column", "column")
        raise BadInput(f"{place}: not valid JSON: {cause}.") from None
    except RecursionError:
        raise BadInput(f"{place}: nested too deeply.") from None
