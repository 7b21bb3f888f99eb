"""Check that this box can roll out a shape, and say how to fix what it lacks. It downloads and stops nothing.

python scripts/check_box.py --shape orin-associate
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from seatrial.base import paths
from seatrial.base.errors import CheckFailed, SeatrialError
from seatrial.base.files import GIB
from seatrial.base.verdict import Check, Verdict, overall
from seatrial.box import preflight
from seatrial.box.attachment import look_at
from seatrial.box.budget_plan import plan_budget
from seatrial.box.live import read_box
from seatrial.checks.board_checks import nearest_existing
from seatrial.checks.readiness import Readiness
from seatrial.cli import command
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, choose_shape
from seatrial.runtimes import RUNTIMES
from seatrial.spec.board import detect_board, read_machine
from seatrial.spec.release import Release

MIN_FREE_GIB = 0.1


@dataclass
class Diagnosis(command.Result):
    verdict: Verdict
    board: str  # as detected
    shape: str
    checks: list[Check]
    not_judged: dict[str, str] = field(default_factory=dict)  # by check: why

    def text(self) -> str:
        lines = [f"Detected board: {self.board}. Checking for {self.shape}.", *map(str, self.checks)]
        return "\n".join([*lines, *(f"Not judged: {name}: {why}" for name, why in self.not_judged.items())])


def check_box(source: ShapeFile, runtime: str = "") -> Diagnosis:
    release, machine = render_release(source, runtime), read_machine()
    look_at(release)
    tests: dict[str, tuple[Callable[[], str | None], str]] = {
        "board": (partial(preflight.require_board, release), f"this machine can run the board {release.shape.board}"),
        "runtime": (partial(_runtime, release), release.runtime),
        "files": (
            partial(preflight.require_files, release, source.copied_files),
            "every file that the shape names exists",
        ),
        "secrets": (lambda: preflight.require_secrets(release, read_box(release.runtime).observed), "none is missing"),
        "ports": (
            lambda: preflight.require_ports(release, read_box(release.runtime).observed),
            "free, or used by Seatrial's own services",
        ),
        "home": (partial(_folder, paths.home(), "SEATRIAL_HOME"), ""),
        "cache": (partial(_folder, paths.cache(), "SEATRIAL_CACHE"), ""),
        "evidence": (partial(_folder, paths.evidence(), "SEATRIAL_EVIDENCE"), ""),
    }
    if release.cluster:  # these would be about this machine
        del tests["board"], tests["ports"]
    checks = []
    for name, (test, fine) in tests.items():
        try:
            checks.append(Check(name, "pass", test() or fine))
        except (SeatrialError, OSError) as error:
            checks.append(Check(name, "fail", " ".join(str(error).splitlines())))
    not_judged: dict[str, str] = {}
    if all(check.verdict == "pass" for check in checks if check.name in ("board", "runtime")):
        readiness = Readiness.of(render_release(source, runtime, own_copies=False), release.lanes)
        checks += [*readiness.run(), *([] if release.cluster else [_budget(release)])]
        not_judged = readiness.not_judged
    return Diagnosis(overall(checks), detect_board(machine), release.name, checks, not_judged)


def _budget(release: Release) -> Check:
    try:
        return plan_budget(release, read_box(release.runtime).observed).finding().named("budget")
    except SeatrialError as error:
        return Check("budget", "inconclusive", str(error))


def _runtime(release: Release) -> str:
    return ", ".join(f"{name} {version}" for name, version in RUNTIMES[release.runtime].versions(release).items())


def _folder(folder: Path, variable: str) -> str:
    existing = nearest_existing(folder)
    free_gib = shutil.disk_usage(existing).free / GIB
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise CheckFailed(f"{existing} is not a folder that you can write to. Fix that, or set {variable}.")
    if free_gib < MIN_FREE_GIB:
        raise CheckFailed(f"The disk of {folder} is full. Free some, or set {variable}.")
    return f"{folder}, {free_gib:.1f} GiB free"


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "shape", "board", "arm", "runtime").parse_args(argv)
    return command.run(lambda: check_box(choose_shape(args.board, args.shape, args.arm), args.runtime), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
