"""Reaching another box's Seatrial: a short shell script over the system's ssh, or on this machine without it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from subprocess import PIPE
from typing import Any

from seatrial.base import runner
from seatrial.base.errors import CouldNotRun, SeatrialError

SSH_FAILED, ABSENT = 255, 97
FIND_HOME = 'home="${SEATRIAL_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/seatrial}"'
FIND_HOME += '; case "$home" in "~"/*) home="$HOME/${home#??}";; esac; home=$(realpath -m "$home")'
FIND_PROGRAM = (
    'if [ -e "$home/venv/ready" ]; then set -- "$home/venv/bin/seatrial"; '
    "elif command -v seatrial >/dev/null; then set -- seatrial; "
    f'else [ ! -e "$home/state.json" ] || echo seatrial-has-state; exit {ABSENT}; fi'
)
SAY_BOX = 'echo; echo "seatrial-box $(cat /proc/sys/kernel/random/boot_id) $(uname -n) $home"'
# The package goes in before its dependencies, since pip would skip a wheel whose version number it has already.
INSTALL = (
    'set -e; mkdir -p "$home"; cd "$home"; cat > {wheel}; rm -f venv/ready; {python} -m venv venv; '
    "venv/bin/python -m pip install --quiet --force-reinstall --no-deps {wheel}; "
    "venv/bin/python -m pip install --quiet {wheel}; rm {wheel}; touch venv/ready"
)


class Unreachable(CouldNotRun):
    pass


@dataclass(frozen=True)
class SshBox:
    destination: str | None  # None for this machine
    ssh_args: Sequence[str]
    env: Mapping[str, str]
    python: str
    connect_timeout_s: float

    def ask(self, request: dict[str, Any], timeout_s: float | None = None, *, shown: bool = False) -> dict[str, Any]:
        """Send a request and wait for its answer, which may take hours. ssh itself notices a dead connection."""
        return read_answer(*self.request(request, timeout_s, shown=shown))

    def request(
        self, request: dict[str, Any], timeout_s: float | None, *, shown: bool = False
    ) -> tuple[int, list[str]]:
        find = FIND_PROGRAM if self.destination else f"set -- {shlex.join(runner.module_argv('seatrial'))}"
        script = f'{SAY_BOX}; {find}; exec "$@" fleet.answer --json'
        return self.shell(script, json.dumps(request).encode(), timeout_s, shown=shown)

    def install(self) -> None:
        """Install the Seatrial that runs here."""
        from seatrial.base import wheel

        script = INSTALL.format(wheel=f"./{wheel.NAME}", python=shlex.quote(self.python))
        code, lines = self.shell(script, wheel.wheel(), 3600)
        if code:
            cause = " ".join(lines[-3:])[-400:]
            raise CouldNotRun(f"Seatrial could not be installed: {cause}\nIt needs Python 3.10 with venv, and PyPI.")

    def command(self, script: str) -> list[str]:
        exports = [f"export {name}={shlex.quote(value)}" for name, value in self.env.items()]
        argv = ["sh", "-c", "; ".join([*exports, FIND_HOME, script])]
        if self.destination is None:
            return argv
        options = ["BatchMode=yes", f"ConnectTimeout={max(round(self.connect_timeout_s), 1)}", "ServerAliveInterval=15"]
        return ["ssh", *self.ssh_args, "-T", *(f"-o{option}" for option in options), self.destination, shlex.join(argv)]

    def shell(
        self, script: str, given: bytes, timeout_s: float | None, *, shown: bool = False
    ) -> tuple[int, list[str]]:
        """Return the script's exit code and the lines that it printed."""
        with runner.as_stdin(given) as stdin:
            try:
                argv = self.command(script)
                done = runner.outcome(argv, timeout_s=timeout_s, stdin=stdin, stderr=None if shown else PIPE)
            except runner.TimedOut:
                raise Unreachable(f"It gave no answer in {timeout_s:g} s.") from None
        said = (done.stderr or "").strip().split("\n")
        if done.returncode == SSH_FAILED or done.returncode < 0:
            raise Unreachable(f"{said[-1].strip().rstrip('.') or 'The connection was cut'}.")
        return done.returncode, [line for line in (*done.stdout.split("\n"), *said) if line.strip()]


def read_answer(code: int, lines: list[str]) -> dict[str, Any]:
    """Find the JSON answer. A login script may print anything before it."""
    try:
        answer: dict[str, Any] = json.loads(next(line for line in reversed(lines) if line.startswith('{"')))
    except (StopIteration, ValueError):
        raise CouldNotRun(f"Its Seatrial exited {code}: {' '.join(lines[-1:]):.300}") from None
    if code:
        raise SeatrialError(answer.get("error")).with_exit_code(code)
    return answer
