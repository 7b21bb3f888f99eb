"""One attempt at a trial. Ray sends this module and `masking` to its workers whole, so it imports no other of ours."""

from __future__ import annotations

import os
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

from seatrial.base.masking import Mask, secrets_in

LAST_LINE_BYTES, TAIL_BYTES = 2**20, 2000  # only this much of a trial's output is kept, and none goes to disk
POLL_S = 0.05
SUPERVISOR = Path(__file__).with_name("supervisor.py").read_text()


def attempt(
    argv: list[str],
    env: dict[str, str],
    cwd: str,
    limit_s: float | None,
    is_cancelled: Callable[[], bool] = bool,
    secret_names: Sequence[str] = (),
) -> dict[str, Any]:
    """Run a trial's command. Return its `error`, the `last_line` that it printed, and its `seconds`."""
    began, error = time.monotonic(), None
    path = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"  # `python` is the one that runs us
    env = {**os.environ, "PATH": path, **env}
    ours, theirs = socket.socketpair()
    with ours:
        try:
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", SUPERVISOR, *argv],
                    env=env,
                    cwd=cwd if Path(cwd).is_dir() else None,
                    stdin=theirs.fileno(),
                    stdout=PIPE,
                    stderr=PIPE,
                    start_new_session=True,
                )
        except OSError as failure:
            return {"error": f"cannot run {argv[0]}: {failure.strerror}", "last_line": "", "seconds": 0}
        with process, ours, selectors.DefaultSelector() as streams:
            stdout, stderr, status = (_watch(streams, stream) for stream in (process.stdout, process.stderr, ours))
            while ours in streams.get_map():
                if not error and (is_cancelled() or (limit_s and time.monotonic() - began > limit_s)):
                    error = f"it was ended after {time.monotonic() - began:.1f} s"
                    ours.shutdown(socket.SHUT_WR)
                _read_ready(streams, POLL_S)
            _read_ready(streams, 0)
    if not error and (code := status.decode(errors="replace")) != "0":
        mask = Mask([*secrets_in(env), *(env[name] for name in secret_names)])
        said = mask(_text(stderr) or _text(stdout))[-TAIL_BYTES:]  # masked first, or the cut could leave part of one
        error = code if code.startswith("cannot run") else f"it exited {code or 'without a code'}: {said}"
    last_line = _text(stdout).replace("\r", "\n").rpartition("\n")[2]
    return {"error": error, "last_line": last_line, "seconds": round(time.monotonic() - began, 3)}


def _watch(streams: selectors.BaseSelector, stream: Any) -> bytearray:
    """Return the buffer in which the end of this stream is kept."""
    kept = bytearray()
    streams.register(stream, selectors.EVENT_READ, kept)
    return kept


def _read_ready(streams: selectors.BaseSelector, timeout_s: float) -> None:
    for key, _ in streams.select(timeout_s):
        if block := os.read(key.fd, LAST_LINE_BYTES):
            key.data.extend(block)
            del key.data[:-LAST_LINE_BYTES]
        else:
            streams.unregister(key.fileobj)


def _text(output: bytearray) -> str:
    return output.decode(errors="replace").strip()
