"""Applies that go on without whoever started them. Each has a log, which is locked while it runs."""

import json
import os
import re
import time
import uuid
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from seatrial.base import paths, runner
from seatrial.base.errors import BadInput, CouldNotRun, quoted
from seatrial.base.file_locks import is_locked
from seatrial.base.files import write_whole
from seatrial.base.verdict import Verdict
from seatrial.cli import command
from seatrial.fleet.targetfile import TargetFile

LAST, SHOWN_LINES, POLL_S = "last", 40, 0.2
LAST_RUN = "last-apply"  # in a fleet's folder: the id of its last detached apply
RUN_ID = r"\d{8}-\d{6}-[0-9a-f]{6}"


@dataclass
class ApplyProgress(command.Result):
    run: str
    state: Literal["running", "finished", "died"]
    verdict: Verdict | None  # none while it runs
    log: list[str]  # its last lines
    result: dict[str, Any] | None  # what `fleet.apply --json` prints

    def text(self) -> str:
        if self.state == "running":
            return f"The apply {self.run} is running. `seatrial fleet.follow` shows it."
        if self.result is None:
            return f"The apply {self.run} died before it ended. The next apply goes on from where it was."
        return f"{self.verdict}: {self.result.get('outcome') or self.result['error']}"

    def exit_status(self) -> int:
        if self.state == "running":
            return 0
        return int(self.result["exit_code"]) if self.result else CouldNotRun.exit_code


def require_no_apply(file: TargetFile) -> None:
    """Refuse here, since a detached run that only says so would hide the real one from `fleet.follow`."""
    last = file.folder / LAST_RUN
    if last.exists() and is_locked(log_of(run := last.read_text()), even_shared=True):
        raise CouldNotRun(f"Another apply of {file.name} is running: the run {run}. Wait for it to end.")
    if is_locked(file.apply_lock):
        raise CouldNotRun(f"Another apply of {file.name} is running. Wait for it to end.")


def start_apply(file: TargetFile, plan: dict[str, Any], *, yes: bool) -> str:
    """Start to apply a plan, unless the fleet has changed since it was made. Return the run's id."""
    require_no_apply(file)
    run = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
    write_whole(file.folder / LAST_RUN, run)
    with runner.as_stdin(json.dumps(plan).encode()) as stdin:
        flags = [f"--target={file.path}", "--plan=/dev/stdin", "--json", *(["--yes"] if yes else [])]
        argv = runner.module_argv("seatrial.scripts.reconcile_fleet", *flags)
        runner.spawn(argv, os.environ, log_of(run), Path.cwd(), stdin)
    return run


def log_of(run: str) -> Path:
    return paths.home() / "logs" / f"apply-{run}.log"


def find_run(run: str) -> str:
    """Check a run's id, or return the id of the newest run for `last`."""
    runs = [log.stem.removeprefix("apply-") for log in log_of("*").parent.glob(log_of("*").name)]
    if run == LAST and runs:  # an id starts with its time, to the second
        return max(runs, key=lambda other: (other.rpartition("-")[0], log_of(other).stat().st_mtime))
    if not (re.fullmatch(RUN_ID, run) and log_of(run).exists()):
        raise BadInput(
            "No apply has been detached here." if run == LAST else f"There is no apply {quoted(run, 60)} here."
        )
    return run


def progress_of(run: str, wait_s: float = 0) -> ApplyProgress:
    """Return how a run stands, once it has ended or `wait_s` has passed."""
    log, deadline = log_of(run), time.monotonic() + wait_s
    while (is_running := is_locked(log, even_shared=True)) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    lines = log.read_text("utf-8", errors="replace").splitlines()
    said = [line for line in lines if not is_result(line)][-SHOWN_LINES:]
    result = next((json.loads(line) for line in reversed(lines) if is_result(line)), None)
    if is_running:
        return ApplyProgress(run, "running", None, said, None)
    if result is None:
        return ApplyProgress(run, "died", "inconclusive", said, None)
    return ApplyProgress(run, "finished", result["verdict"] or "inconclusive", said, result)


def is_result(line: str) -> bool:
    """Tell the JSON that an apply prints last from the lines of its progress."""
    return line.startswith('{"verdict"') and line.endswith("}")
