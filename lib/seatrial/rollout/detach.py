"""Runs that go on without their terminal, and following one."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from seatrial.base import paths, runner
from seatrial.base.errors import SeatrialError
from seatrial.box.state import load_state
from seatrial.cli.command import Result


@dataclass
class Detached(Result):
    pid: int
    transcript: Path

    def text(self) -> str:
        return f"Running as process {self.pid}. `seatrial follow` shows it.\nTranscript: {self.transcript}"


def detach(script: str, *flags: str) -> Detached:
    """Start a script that journals its run, and return once it has. If it is refused before that, so is this."""
    earlier, log = load_state().last_record, paths.home() / "logs" / f"detached-{os.getpid()}.log"
    argv = runner.module_argv(f"seatrial.scripts.{script}", *flags, "--yes", "--json")
    child = runner.spawn(argv, os.environ, log, Path.cwd())
    while True:
        has_ended = child.poll() is not None
        if (record := load_state().last_record) not in (None, earlier) and _driver_of(str(record)) == child.pid:
            log.replace(log.with_name("detached.log"))
            return Detached(child.pid, Path(str(record)).with_suffix(".txt"))
        if has_ended:
            lines = log.read_text(errors="replace").splitlines() or [""]
            message = json.loads(lines[-1]).get("error") if lines[-1].startswith("{") else f"See {log}."
            raise SeatrialError(message).with_exit_code(child.returncode)
        time.sleep(0.05)


def _driver_of(record: str) -> int | None:
    return int(json.loads(Path(record).read_text())["pid"])
