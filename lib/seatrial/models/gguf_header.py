"""Reading the keys at the start of a GGUF file."""

import io
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from seatrial.base.files import MIB

MAGIC = b"GGUF"
HEADER_BYTES = MIB  # enough for the keys, which come before the tokenizer
MAX_LENGTH = 2**24  # of a string or an array
STRING, ARRAY = 8, 9
NUMBER_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # struct's code for each type of GGUF


def is_gguf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


def gguf_header(file: BinaryIO) -> dict[str, Any]:
    """Read the keys up to the tokenizer, or raise ValueError. The gguf library takes seconds to read every token."""
    if file.read(len(MAGIC)) != MAGIC:
        raise ValueError("not a GGUF file")
    file.seek(12, io.SEEK_CUR)  # its version and its number of tensors
    header: dict[str, Any] = {}
    for _ in range(_read_number(file, "Q")):
        key = _read_value(file, STRING)
        if key == "tokenizer.ggml.tokens" and f"{header.get('general.architecture')}.block_count" in header:
            break
        header[key] = _read_value(file, _read_number(file, "I"))
    return header


def _read_number(file: BinaryIO, code: str) -> Any:
    try:
        return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]
    except struct.error:
        raise ValueError("the GGUF header is cut short") from None


def _read_value(file: BinaryIO, kind: int) -> Any:
    if kind in NUMBER_FORMATS:
        return _read_number(file, NUMBER_FORMATS[kind])
    item_kind = _read_number(file, "I") if kind == ARRAY else None
    if (length := _read_number(file, "Q")) > MAX_LENGTH or item_kind == ARRAY:
        raise ValueError("not a GGUF header")
    if item_kind is None:
        return file.read(length).decode(errors="replace")
    return [_read_value(file, item_kind) for _ in range(length)]
