"""One attempt at a trial. Ray sends this module to its workers whole, so it imports nothing of Seatrial's."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

LAST_LINE_BYTES, TAIL_BYTES = 2**20, 2000
# Its stdin closes when we are done, or dead. So no trial, nor any child of one, outlives its wave.
WATCHDOG = ["sh", "-c", 'read _; kill -s KILL -- "-$0" 2>/dev/null']


def attempt(
    argv: list[str], env: dict[str, str], cwd: str, limit_s: float | None, is_cancelled: Callable[[], bool] = bool
) -> dict[str, Any]:
    began, error = time.monotonic(), None
    path = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"  # `python` is the one that runs us
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(
                argv,
                env={**os.environ, "PATH": path, **env},
                cwd=cwd if Path(cwd).is_dir() else None,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        except OSError as failure:
            return {"error": f"cannot run {argv[0]}: {failure.strerror}", "last_line": "", "seconds": 0}
        with process, subprocess.Popen([*WATCHDOG, str(process.pid)], stdin=subprocess.PIPE, start_new_session=True):
            while process.poll() is None and not error:
                if is_cancelled() or (limit_s and time.monotonic() - began > limit_s):
                    error = f"it was ended after {time.monotonic() - began:.1f} s"
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0 if error else 0.05)
        if process.returncode and not error:
            error = f"it exited {process.returncode}: {_tail(stderr, TAIL_BYTES) or _tail(stdout, TAIL_BYTES)}"
        last_line = _tail(stdout, LAST_LINE_BYTES).replace("\r", "\n").rpartition("\n")[2]
    return {"error": error, "last_line": last_line, "seconds": round(time.monotonic() - began, 3)}


def _tail(file: IO[bytes], size: int) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
    return file.read().decode(errors="replace").strip()
