"""Reaching a host: a short shell script over the system's ssh, or on this machine without it."""

import json
import shlex
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE
from typing import Any

from seatrial.base import paths, runner
from seatrial.base.errors import CouldNotRun, SeatrialError
from seatrial.base.files import content_hash, write_whole
from seatrial.fleet import wheel
from seatrial.fleet.targetfile import Host

SSH_FAILED, ABSENT = 255, 97
RECONNECTS = 4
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
class HostStatus:
    """What a host reported about itself."""

    box: str | None = None  # the same for one machine and home, by whatever address
    unknown: str | None = None  # why nothing can be said of it
    build: str | None = None  # none if it has no Seatrial
    has_state: bool = False
    live: dict[str, Any] | None = None
    drift: list[str] = field(default_factory=list)
    record: str | None = None  # of its last run


@dataclass(frozen=True)
class Remote:
    name: str
    host: Host
    timeout_s: float = 30

    @property
    def address(self) -> str:
        return content_hash([self.host.ssh, self.host.ssh_args, self.host.env.get("SEATRIAL_HOME")])

    def look(self) -> HostStatus:
        try:
            code, lines = self._request({"do": "look"}, self.timeout_s)
            box = next((content_hash(line) for line in lines if line.startswith("seatrial-box ")), None)
            if code == ABSENT:
                return HostStatus(box, has_state="seatrial-has-state" in lines)
            answer = self._answer(code, lines)
        except SeatrialError as error:
            return HostStatus(unknown=str(error))
        if answer["busy"]:
            return HostStatus(box, f"it is locked by {answer['busy']}")
        return HostStatus(box, None, answer["build"], True, answer["live"], answer["drift"], answer["record"])

    def ask(self, request: dict[str, Any], *, shown: bool = False) -> dict[str, Any]:
        """Send a request and wait for its answer, which may take hours. ssh itself notices a dead connection."""
        return self._answer(*self._request(request, None, shown))

    def install(self) -> None:
        script = INSTALL.format(wheel=f"./{wheel.NAME}", python=shlex.quote(self.host.python))
        code, lines = self._shell(script, wheel.wheel(), 3600)
        if code:
            cause = " ".join(lines[-3:])[-400:]
            raise CouldNotRun(f"Seatrial could not be installed: {cause}\nIt needs Python 3.10 with venv, and PyPI.")

    def collect(self, record: str, *, shown: bool = False) -> tuple[dict[str, Any], Path]:
        """Wait for a run to end, through cut connections, and bring its evidence here."""
        for attempt in range(RECONNECTS, -1, -1):
            try:
                files = self.ask({"do": "collect", "record": record}, shown=shown)
                break
            except Unreachable as error:
                if not attempt:
                    raise Unreachable(
                        f"{error} The host goes on alone, and the next plan shows how it ended."
                    ) from None
                time.sleep(self.timeout_s / RECONNECTS)
        copy = self.copy_of(record)
        if copy.exists() and copy.read_text("utf-8") != files["json"]:  # the host's folder was emptied since
            copy = copy.with_stem(f"{copy.stem}-{content_hash(files['json'])}")
        for suffix in ("txt", "json"):
            write_whole(copy.with_suffix(f".{suffix}"), files[suffix])
        return json.loads(files["json"]), copy

    def copy_of(self, record: str) -> Path:
        if self.host.ssh is None and Path(record).parent == paths.evidence():
            return Path(record)
        return paths.evidence() / "hosts" / self.name / Path(record).name

    def _request(self, request: dict[str, Any], timeout_s: float | None, shown: bool = False) -> tuple[int, list[str]]:
        find = FIND_PROGRAM if self.host.ssh else f"set -- {shlex.join(runner.module_argv('seatrial'))}"
        return self._shell(
            f'{SAY_BOX}; {find}; exec "$@" fleet.answer --json', json.dumps(request).encode(), timeout_s, shown
        )

    def _shell(self, script: str, given: bytes, timeout_s: float | None, shown: bool = False) -> tuple[int, list[str]]:
        exports = [f"export {name}={shlex.quote(value)}" for name, value in self.host.env.items()]
        argv = ["sh", "-c", "; ".join([*exports, FIND_HOME, script])]
        if self.host.ssh:
            options = ["BatchMode=yes", f"ConnectTimeout={max(round(self.timeout_s), 1)}", "ServerAliveInterval=15"]
            flags = [*self.host.ssh_args, "-T", *(f"-o{option}" for option in options)]
            argv = ["ssh", *flags, self.host.ssh, shlex.join(argv)]
        with tempfile.TemporaryFile() as stdin:
            stdin.write(given)
            stdin.seek(0)
            try:
                done = runner.outcome(argv, timeout_s=timeout_s, stdin=stdin, stderr=None if shown else PIPE)
            except runner.TimedOut:
                raise Unreachable(f"It gave no answer in {timeout_s:g} s.") from None
        said = (done.stderr or "").strip().split("\n")
        if done.returncode == SSH_FAILED or done.returncode < 0:
            raise Unreachable(f"{said[-1].strip().rstrip('.') or 'The connection was cut'}.")
        return done.returncode, [line for line in (*done.stdout.split("\n"), *said) if line.strip()]

    def _answer(self, code: int, lines: list[str]) -> dict[str, Any]:
        """Find the JSON answer. A login script may print anything before it."""
        try:
            answer: dict[str, Any] = json.loads(next(line for line in reversed(lines) if line.startswith('{"')))
        except (StopIteration, ValueError):
            raise CouldNotRun(f"Its Seatrial exited {code}: {' '.join(lines[-1:]):.300}") from None
        if code:
            raise SeatrialError(answer.get("error")).with_exit_code(code)
        return answer
