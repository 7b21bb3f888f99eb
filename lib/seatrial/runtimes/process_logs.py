"""The `process` runtime's logs: NAME.log, its trimmed part in NAME.log.older, and the last boot's in NAME.log.1."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from seatrial.base import paths
from seatrial.base.files import MIB, make_private
from seatrial.runtimes import log_trimmer


def log_folder() -> Path:
    return paths.home() / "logs"


def log_file(name: str) -> Path:
    return log_folder() / f"{name}.log"


def make_logs_private() -> None:
    for path in (log_folder(), *log_folder().glob("*")):
        make_private(path)


def start_new_log(name: str) -> Path:
    """Set the last boot's log aside, so that its errors are not taken for this one's."""
    log = log_file(name)
    with suppress(FileNotFoundError):
        log.replace(log.with_suffix(".log.1"))
    _older_file(name).unlink(missing_ok=True)
    return log


def trimmer_command(name: str) -> list[str]:
    return [sys.executable, "-I", "-S", log_trimmer.__file__, str(log_file(name)), str(_older_file(name))]


def last_lines(name: str, count: int) -> str:
    newer = _end_of(log_file(name), count)
    older = _end_of(_older_file(name), count) if newer.count(b"\n") <= count else b""
    lines = (older + newer).splitlines(keepends=True)[-count:] if count else []
    return b"".join(lines).decode(errors="replace")


def _older_file(name: str) -> Path:
    return log_file(name).with_suffix(".log.older")


def _end_of(path: Path, lines: int) -> bytes:
    """Read blocks from the end until they hold that many whole lines, or as much as a log should hold."""
    blocks, found = list[bytes](), 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        start = end = file.seek(0, os.SEEK_END)
        while start and found <= lines and end - start < log_trimmer.MAX_BYTES:
            size = min(start, MIB // 4)
            start = file.seek(start - size)
            blocks.append(file.read(size).replace(b"\0", b""))  # the hole that a truncation may leave
            found += blocks[-1].count(b"\n")
    return b"".join(reversed(blocks))
