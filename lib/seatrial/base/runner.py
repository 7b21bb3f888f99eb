"""The one place that executes commands. They are argv lists: no shell reads their words.

Each gets a session of its own, so a closed terminal or a Ctrl-C reaches the driver alone, which decides.
"""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any, BinaryIO

from seatrial.base.errors import CouldNotRun
from seatrial.base.files import MIB, open_private
from seatrial.base.signals import Signals

# `python -m` would import a user's own random.py from the current folder, and Python 3.10 has no -P to prevent that.
RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


class TimedOut(CouldNotRun):
    pass


def module_argv(module: str, *arguments: str) -> list[str]:
    """Return the command that runs one of Seatrial's modules with this Python."""
    return [sys.executable, "-c", RUN_MODULE, module, *arguments]


def run(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    timeout_s: float | None = 120,
    merge_stderr: bool = False,
    progress: bool = False,
    cwd: Path | None = None,
    feed: str | None = None,
) -> str:
    """Run a command and return its output. With `progress`, a terminal shows it instead. `env` adds variables."""
    live = progress and sys.stderr.isatty()
    streams: dict[str, Any] = {
        "stdout": sys.stderr if live else PIPE,
        "stderr": subprocess.STDOUT if merge_stderr else PIPE,
    }
    done = outcome(argv, env=env, timeout_s=timeout_s, cwd=cwd, feed=feed, **streams)
    if done.returncode:
        last_lines = (done.stderr or done.stdout or "").strip().splitlines()[-2:]
        raise CouldNotRun(f"`{_short(argv)}` exited {done.returncode}: {' '.join(last_lines)}")
    return done.stdout or ""


def outcome(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    timeout_s: float | None = 120,
    inherit: bool = True,
    feed: str | None = None,
    **options: Any,
) -> subprocess.CompletedProcess[str]:
    """Run a command, whatever its exit code. Its stderr joins its stdout unless `options` for Popen say otherwise."""
    stdin = subprocess.DEVNULL if feed is None else PIPE
    given: dict[str, Any] = {"stdin": stdin, "stdout": PIPE, "stderr": subprocess.STDOUT, **options}
    try:
        process = subprocess.Popen(
            argv,
            env={**(os.environ if inherit else {}), **(env or {})},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            **given,
        )
    except OSError as error:
        raise CouldNotRun(f"Cannot run {argv[0]}: {error.strerror}.") from None
    with process:
        try:
            stdout, stderr = process.communicate(feed, timeout=timeout_s)
        except BaseException as error:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # its children too
            if isinstance(error, subprocess.TimeoutExpired):
                raise TimedOut(f"`{_short(argv)}` gave no answer in {timeout_s:g} s.") from None
            raise
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


def _short(argv: Sequence[str | Path]) -> str:
    return " ".join([Path(argv[0]).name, *map(str, argv[1:3])])


def attempt(argv: Sequence[str | Path], timeout_s: float = 20) -> str | None:
    """Return the command's output, or None if it is absent or fails."""
    try:
        return run(argv, timeout_s=timeout_s)
    except CouldNotRun:
        return None


@contextmanager
def as_stdin(data: bytes) -> Iterator[BinaryIO]:
    """Hold a command's input in memory, since it may have secrets and the disk may be full."""
    with os.fdopen(os.memfd_create("stdin"), "w+b") as file:
        file.write(data)
        file.seek(0)
        yield file


def spawn(
    argv: Sequence[str], env: Mapping[str, str], log: Path | None, cwd: Path, stdin: BinaryIO | None = None
) -> subprocess.Popen[bytes]:
    """Start a process that outlives this one, with exactly this environment.

    It appends to its log, so the file can be truncated under it. The log is locked for as long as anything writes it.
    """
    with ExitStack() as held:
        output: BinaryIO | int = subprocess.DEVNULL
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            output = held.enter_context(open_private(log, truncate=True))
            fcntl.flock(output, fcntl.LOCK_SH)
        return subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=stdin or subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def tethered(argv: Sequence[str]) -> subprocess.Popen[str]:
    """Start a command that ends when its stdin is closed, and so when this process does, even by SIGKILL."""
    script = '"$@" </dev/null & exec >/dev/null 2>&1; read -r _; kill $!'
    streams: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(
        ["sh", "-c", script, "sh", *argv], encoding="utf-8", errors="replace", start_new_session=True, **streams
    )


def lines(argv: Sequence[str], *, merge_stderr: bool = False) -> Generator[str, None, None]:
    """Yield the output of a command, which runs until this generator is closed. A huge line comes in pieces."""
    streams: dict[str, Any] = {"stdout": PIPE, "stderr": subprocess.STDOUT if merge_stderr else subprocess.DEVNULL}
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, encoding="utf-8", errors="replace", start_new_session=True, **streams
    ) as process:
        try:
            while process.stdout and (line := process.stdout.readline(MIB)):
                yield line
        finally:
            process.kill()


def attach(argv: Sequence[str], cwd: Path | None = None) -> int:
    """Run on this terminal until the command ends or the user interrupts it."""
    with Signals():  # so that SIGTERM ends the command too
        return subprocess.run(argv, check=False, cwd=cwd).returncode
