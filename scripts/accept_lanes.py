"""Run a shape's checks on the live release, or on any server, and leave evidence.

    python scripts/accept_lanes.py
    python scripts/accept_lanes.py --url http://box:8000 --shape mine

With --url alone, each model that the server lists gets the default checks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

from seatrial.base.errors import BadInput, suggest
from seatrial.base.signals import Signals
from seatrial.base.waivers import read_waivers
from seatrial.box.live import read_box
from seatrial.box.lock import locked, operator
from seatrial.box.sampler import Sampler
from seatrial.checks.acceptance import (
    CheckList,
    check_names,
    each_replica,
    quick_checks,
    record_box,
    run_checks,
    slow_checks,
    subjects_as_served,
    subjects_of_shape,
)
from seatrial.checks.turns import ChecksInTurns
from seatrial.cli import command
from seatrial.client.api import Server
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.render.shapefile import load_shape
from seatrial.spec.release import Release


def accept_lanes(
    url: str = "", model: str = "", shape: str = "", waive: Sequence[str] = (), reason: str = "", approver: str = ""
) -> Recorded:
    def accept(turns: Iterable[CheckList], names: list[str], release: Release | None) -> Evidence:
        waivers = read_waivers(waive, reason, approver or operator(), names)
        with (
            Signals(),
            Evidence("accept", release.name if release else "url", release, waivers) as evidence,
            evidence.step("accept"),
        ):
            for check in chain.from_iterable(map(run_checks, turns)):
                evidence.add_check(check)
        return evidence

    if url:
        server = Server(url)
        subjects = subjects_of_shape(server, load_shape(shape).shape) if shape else subjects_as_served(server, model)
        if shape and model:
            if model not in (names := [name for subject in subjects for name in subject.names]):
                raise BadInput(f"--model: {shape} has no lane {model!r}. {suggest(model, names)}")
            subjects = [subject for subject in subjects if model in subject.names]
        subjects = [replace(subject, may_wake=True) for subject in each_replica(subjects)]
        checks = quick_checks(subjects) | slow_checks(subjects)
        evidence = accept([checks], list(checks), None)
        return evidence.finish(f"Checked {server.root}. This does not validate a shape.")
    if shape or model:
        raise BadInput("--shape and --model go with --url. Without it, the live release is checked as a whole.")
    with locked("accept"):
        box = read_box()
        release = box.require_live()
        with Sampler(release.board) as sampler:
            turns = ChecksInTurns(sampler)
            evidence = accept(turns.of_live_release(box), check_names(release), release)
        record_box(evidence, turns.first_seen, sampler)
        return evidence.finish(f"Checked {release.title} at {release.url}.")


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "url", "model", "shape", "waive", "reason", "approver").parse_args(argv)
    return command.run_with_flags(accept_lanes, args)


if __name__ == "__main__":
    raise SystemExit(main())
