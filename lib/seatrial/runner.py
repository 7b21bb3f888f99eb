"""The one place that executes commands. They are argv lists: no shell sees them.

Each gets a session of its own, so a closed terminal or a Ctrl-C reaches the driver alone, which decides.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

from seatrial.errors import CouldNotRun


def run(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    timeout_s: float | None = 120,
    merge_stderr: bool = False,
    progress: bool = False,
    cwd: Path | None = None,
) -> str:
    """The command's output. With `progress`, a terminal shows it instead. `env` adds to the environment."""
    live = progress and sys.stderr.isatty()
    command = " ".join([Path(argv[0]).name, *map(str, argv[1:3])])
    try:
        done = subprocess.run(
            argv,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr if live else subprocess.PIPE,
            stderr=subprocess.STDOUT if merge_stderr else subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_s,
            start_new_session=True,
        )
    except OSError as error:
        raise CouldNotRun(f"Cannot run {argv[0]}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise CouldNotRun(f"`{command}` gave no answer in {timeout_s} s.") from None
    if done.returncode:
        last_lines = (done.stderr or done.stdout or "").strip().splitlines()[-2:]
        raise CouldNotRun(f"`{command}` exited {done.returncode}: {' '.join(last_lines)}")
    return done.stdout or ""


def attempt(argv: Sequence[str | Path], timeout_s: float = 20) -> str | None:
    """The command's output, or None if it is absent or fails."""
    try:
        return run(argv, timeout_s=timeout_s)
    except CouldNotRun:
        return None


def spawn(argv: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path) -> subprocess.Popen[bytes]:
    """Start a process that outlives this one, with exactly this environment."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        return subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def lines(argv: Sequence[str]) -> Generator[str, None, None]:
    """The output of a command that goes on until this generator is closed."""
    pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(
        argv, stdin=nothing, stdout=pipe, stderr=nothing, text=True, start_new_session=True
    ) as process:
        try:
            yield from process.stdout or ()
        finally:
            process.kill()


def attach(argv: Sequence[str]) -> None:
    """Run on this terminal until the command ends or the user interrupts it."""
    subprocess.run(argv, check=False)
