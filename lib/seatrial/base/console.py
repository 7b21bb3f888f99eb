"""The terminal: results on stdout, progress on stderr, and neither can stop a run by closing."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

from seatrial.base.errors import BadInput
from seatrial.base.tables import clock

# Colour codes and other control characters, which a model's reply or an engine's log may hold.
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    return _CONTROL.sub("", encodable(text))


def encodable(text: str) -> str:
    """Replace half a character, which JSON allows and no terminal, file or database takes."""
    return text.encode(errors="replace").decode()


def say(text: str) -> None:
    _write(sys.stderr, plain(text))


def show(text: str) -> None:
    _write(sys.stdout, plain(text))


@contextmanager
def stdout_diverted() -> Iterator[None]:
    """Send to stderr whatever a library, its native code or a child prints, as Ray does when a node dies."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # the caller closed that stream
        os.set_inheritable(spare, True)
    kept = os.dup2(1, spare, inheritable=False)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)  # what is still buffered would follow the JSON
        with suppress(OSError, AttributeError):  # closed, or None
            sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


class Elapsed:
    """Shows that a long silent wait is still alive, at intervals that grow with it."""

    def __init__(self, label: str) -> None:
        self.label = label  # may be changed on the way, to show progress
        self._done = threading.Event()

    def __enter__(self) -> Elapsed:
        threading.Thread(target=self._tick, args=(time.monotonic(),), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def _tick(self, began: float) -> None:
        while not self._done.wait(min(max(10, (time.monotonic() - began) / 4), 60)):
            say(f"{'':<11}{self.label}: {clock(time.monotonic() - began)} elapsed")


def has_terminal() -> bool:
    """Tell whether stdin is a terminal. It is None if the caller closed it."""
    return sys.stdin is not None and sys.stdin.isatty()


def confirm(question: str) -> None:
    """Ask on a terminal. Without one there is nobody to ask, and the command goes on."""
    if not has_terminal():
        return
    say(f"{question} [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise BadInput("Not confirmed, so nothing was changed. --yes skips the question.")


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # closed from the start, and print would use stdout
        return
    try:
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
    except OSError:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
