"""Locks that belong to an open file. So they can be handed to another process, and end when their last holder does."""

import fcntl
import time
from pathlib import Path
from typing import BinaryIO

POLL_S = 0.02


def open_lock(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a+b", buffering=0)


def try_lock(file: BinaryIO, timeout_s: float = 0, *, shared: bool = False) -> bool:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLL_S)


def is_locked(path: Path, *, even_shared: bool = False) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            return not try_lock(file, shared=not even_shared)
    except FileNotFoundError:
        return False
