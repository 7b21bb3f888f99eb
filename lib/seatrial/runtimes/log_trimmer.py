"""Keeps one service's log bounded, and exits once nothing writes it: `python log_trimmer.py LOG OLDER`.

The service writes straight to its file, so it never waits for this process, and goes on serving if this one is killed.
It runs without site-packages, to stay small.
"""

import fcntl
import os
import sys
import time

MAX_BYTES = 20 * 2**20  # of each of the two files, as under Compose
POLL_S = 0.25


def trim_while_written(log_path: str, older_path: str) -> None:
    log = os.open(log_path, os.O_RDWR)
    while True:
        is_written = _is_written(log)
        if (size := os.fstat(log).st_size) > MAX_BYTES:
            try:
                _move_end(log, size - MAX_BYTES // 2, older_path)
            except OSError:  # a full disk is the more reason to go on
                os.ftruncate(log, 0)
        if not is_written:
            return
        time.sleep(POLL_S)


def _is_written(log: int) -> bool:
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _move_end(log: int, start: int, older_path: str) -> None:
    """Copy up to the end as it moves, so that hardly a line is written between the copy and the truncation."""
    older, copied = os.open(older_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), 0
    try:
        while sent := os.sendfile(older, log, start + copied, MAX_BYTES - copied):
            copied += sent
        os.ftruncate(log, 0)  # before the close, which may wait for the disk
        if copied == MAX_BYTES:  # the rest is dropped, so the next line must not run on from this one
            os.pwrite(older, b"\n", copied - 1)
    finally:
        os.close(older)


if __name__ == "__main__":
    trim_while_written(*sys.argv[1:])
