"""Running a stage of adapt, or skipping it when its inputs and outputs have not changed."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from subprocess import PIPE
from typing import Any

from seatrial import __version__
from seatrial.base import runner
from seatrial.base.errors import BadInput, CouldNotRun, SeatrialError
from seatrial.base.files import content_hash, file_hash, read_json, write_json
from seatrial.base.verdict import Check
from seatrial.evidence.writer import Evidence

STAGES = "stages.json"
Summary = dict[str, Any]


@dataclass
class Stages:
    """Records what each stage was given and what it left, in stages.json."""

    out: Path
    evidence: Evidence
    skipped: list[str] = field(default_factory=list)

    def run(self, name: str, given: Any, outputs: Sequence[Path], work: Callable[[], Summary]) -> Summary:
        path, key = self.out / STAGES, content_hash([__version__, given])
        stored: Summary = read_json(path, 64)
        if stored.get("version", 1) != 1:
            raise BadInput(f"{path}: it is from a newer Seatrial. Upgrade, or choose another --out.")
        earlier = stored.get(name, {})
        with self.evidence.step(name):
            if earlier.get("given") == key and earlier["files"] == file_hashes(earlier["files"]):
                self.skipped.append(name)
                self.evidence.note("Skipped, since nothing that it reads or wrote has changed.")
                summary: Summary = earlier["summary"]
            else:
                summary = work()
                files = file_hashes(outputs) | summary.pop("inputs", {})
                write_json(path, stored | {name: {"given": key, "files": files, "summary": summary}})
            for check in summary["checks"]:
                self.evidence.add_check(replace(Check(**check), name=f"{name}.{check['name']}"))
        return summary


def run_in_subprocess(script: str, flags: list[str]) -> Summary:
    """Run a script in its own process, so that its memory is free again when the lane boots."""
    argv = runner.module_argv(f"seatrial.scripts.{script}", *flags, "--json")
    done = runner.outcome(argv, timeout_s=None, stdout=PIPE, stderr=None)
    try:
        summary: Summary = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise CouldNotRun(f"{script} ended with code {done.returncode}. The same command resumes.") from None
    if "error" in summary:
        raise SeatrialError(f"{script}: {summary['error']}").with_exit_code(done.returncode)
    return summary


def file_hashes(files: Iterable[str | Path]) -> dict[str, str | None]:
    return {str(Path(file).resolve()): file_hash(Path(file)) if Path(file).is_file() else None for file in files}
