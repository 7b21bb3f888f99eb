"""Runs one trial, and ends all that it started. `attempt` passes this source to Python, with the trial's argv.

Its stdin is a socket. When the other end closes, because time is up or the wave died, the trial is killed. The answer
on that socket is the trial's exit code, or why it could not start.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36


def supervise(argv: list[str]) -> str:
    # Orphans become our children, so neither `setsid` nor a daemon's double fork gets one out of reach.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    no_input = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        trial = os.posix_spawnp(
            argv[0], argv, os.environ, file_actions=no_input, setsid=True, setsigdef=ignored_by_python
        )
    except OSError as error:
        return f"cannot run {argv[0]}: {error.strerror}"

    def kill_when_told() -> None:
        with suppress(OSError):
            os.read(0, 1)
        _kill(trial)

    signal.signal(signal.SIGTERM, lambda *_: _kill(trial))
    threading.Thread(target=kill_when_told, daemon=True).start()
    while (ended := os.wait())[0] != trial:
        pass
    with suppress(ChildProcessError):  # none is left
        os.waitpid(-1, os.WNOHANG)
        while killed := [child for child in _children() if _kill(child)]:
            for child in killed:
                os.waitpid(child, 0)
    return str(os.waitstatus_to_exitcode(ended[1]))


def _kill(pid: int) -> bool:
    with suppress(OSError):  # it is gone, or runs as another user
        os.kill(pid, signal.SIGKILL)
        return True
    return False


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208  pathlib would slow every trial's start
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(pid))
    return children


if __name__ == "__main__":
    if os.fork():  # Ray kills the direct children of a worker that ends, so the supervisor is a grandchild
        os.wait()
    else:
        with suppress(BrokenPipeError):
            os.write(0, os.fsencode(supervise(sys.argv[1:])))
    os._exit(0)
