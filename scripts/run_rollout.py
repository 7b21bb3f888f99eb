"""Take the box to a release and prove it, or put back the release that was live.

python scripts/run_rollout.py --board cpu
python scripts/run_rollout.py --rollback [--release HASH]
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from seatrial.base.console import confirm, say
from seatrial.base.errors import BadInput, Rejected, SeatrialError
from seatrial.base.secrets import API_KEY, api_key, secrets_file
from seatrial.base.signals import Signals
from seatrial.base.verdict import Check, Finding
from seatrial.base.waivers import Waiver, as_flags, read_waivers
from seatrial.box import preflight
from seatrial.box.boot import bring_up, make_room
from seatrial.box.journal import Journal, free_reserve
from seatrial.box.live import Box, read_box, rollback_target
from seatrial.box.measured import record_memory
from seatrial.box.sampler import Sampler
from seatrial.box.state import load_state, locked, operator
from seatrial.checks import adapter_checks
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, choose_shape
from seatrial.render.store import load_release, store_release
from seatrial.rollout.detach import Detached, detach
from seatrial.runtimes import RUNTIMES
from seatrial.scripts.accept_lanes import record_box, release_probes, run_probes
from seatrial.scripts.boot_release import give_back
from seatrial.scripts.fetch_shape import fetch_release
from seatrial.scripts.plan_budget import BudgetPlan, plan_budget
from seatrial.scripts.plan_rollout import Plan, plan_release
from seatrial.spec.release import Release
from seatrial.spec.shape import GATEWAY

RESTORABLE = "restorable"


@dataclass
class Request:
    release: Release
    kind: str = "rollout"
    kept: dict[str, bytes] = field(default_factory=dict)
    waivers: list[Waiver] = field(default_factory=list)
    kept_waivers: list[Waiver] = field(default_factory=list)  # those among them that came with the release

    @classmethod
    def of_shape(cls, source: ShapeFile, runtime: str = "") -> Request:
        return cls(render_release(source, runtime), "rollout", source.kept)

    @classmethod
    def of_rollback(cls, release: str = "") -> Request:
        """It keeps the waivers that the release was accepted with, or it would fail as it did then."""
        target = rollback_target(release)
        waivers = load_state().waivers.get(target.hash, [])
        return cls(target, "rollback", waivers=waivers, kept_waivers=waivers)

    def waiving(self, checks: Sequence[str], reason: str, approver: str = "") -> Request:
        known = ["budget", RESTORABLE, *release_probes(self.release, {}, Sampler(self.release.board))]
        self.waivers = [*self.waivers, *read_waivers(checks, reason, approver or operator(), known)]
        return self


@dataclass
class Rollout(Recorded):
    release: str  # the one that was tried
    live: str | None  # the one that serves now
    url: str | None
    curl: str | None
    restore_checks: list[Check]

    def text(self) -> str:
        stop = f"{shlex.quote(sys.argv[0])} down" if "invoke" in sys.argv[0] else "seatrial down"
        usage = [f"Try it:     {self.curl}", f"Stop it:    {stop}"] if self.curl else []
        restore = [f"{check} (in the restore)" for check in self.restore_checks if check.verdict != "pass"]
        return "\n".join([*restore, super().text(), *usage])


def run_rollout(request: Request, *, yes: bool = False) -> Rollout:
    preflight.require_board(request.release)
    with locked(f"the {request.kind} of {request.release.title}"):
        return drive(request, *_agree(request, yes))


def drive(request: Request, box: Box, plan: Plan) -> Rollout:
    """The rollout itself, for a caller that holds the lock."""
    release, is_down = request.release, bool(box.state.run and box.state.run.touched)
    if is_down:  # then a full disk may fail this run, but must not keep it from restoring the box
        free_reserve()
    with (
        Signals() as signals,
        Evidence(request.kind, release.name, release, request.waivers, must_write=not is_down) as evidence,
    ):
        journal = Journal(box.state, evidence, release)
        try:
            evidence.must_write = True
            evidence.describe(plan.summary())
            budget = _prepare(request, box, plan, journal)
            _boot_and_accept(release, budget, journal)
            with evidence.step("commit"):
                signals.are_held = True
                journal.commit(release, request.waivers)
        except BaseException as error:  # whatever it was, a bug included, the box comes first
            signals.are_held = True
            recorded = give_back(box, journal, error, restored="Rolled back.")
            return _result(recorded, release, None if journal.run.gave_up else box.live, evidence)
        evidence.must_write = False
        recorded = evidence.finish(f"{release.title} is live at {release.url}.")
        journal.close()
        return _result(recorded, release, release, evidence)


def detach_rollout(request: Request, *, yes: bool = False) -> Detached:
    """The release is stored first, so that what runs is what was agreed to, whatever happens to the shape's file."""
    preflight.require_board(request.release)
    with locked(f"the {request.kind} of {request.release.title}"):
        _agree(request, yes)
        store_release(request.release, request.kept)
    flag = "--release" if request.kind == "rollback" else "--stored"
    new = [each for each in request.waivers if each not in request.kept_waivers]
    return detach("run_rollout", f"{flag}={request.release.hash}", *as_flags(new))


def _agree(request: Request, yes: bool) -> tuple[Box, Plan]:
    box = read_box(request.release.runtime)
    preflight.require_all(request.release, request.kept, box)
    plan = plan_release(request.release, box, is_driver=True)
    say(plan.summary())
    if plan.stops_something and not yes and (plan.verdict == "pass" or request.waivers):
        confirm("This stops live services. Go on?")
    return box, plan


def prepare_trial(release: Release, kept: dict[str, bytes], box: Box, journal: Journal) -> Finding:
    """Make ready a release that will be booted but not go live. Returns whether it fits."""
    plan = plan_release(release, box)
    if plan.verdict == "fail":
        return plan.budget.finding()
    _fetch(release, kept, box, plan, journal)
    for check in map(journal.evidence.with_waivers, adapter_checks.refusals(release)):
        if not check.waived:
            raise BadInput(f"{release.title}: {check.name}: {check.detail}.")
    plan = plan_release(release, box)
    return plan.budget.finding() if plan.starts_a_lane else Finding("pass", "it runs already")


def _prepare(request: Request, box: Box, plan: Plan, journal: Journal) -> BudgetPlan:
    """All that can fail without costing downtime."""
    release, evidence = request.release, journal.evidence
    evidence.record["budget"] = plan.budget.as_json()
    if plan.verdict == "fail" and not any(waiver.covers("budget") for waiver in request.waivers):
        _require(plan.budget.finding().named("budget"), evidence)  # before any download
    _fetch(release, request.kept, box, plan, journal)
    if refused := [check for check in adapter_checks.refusals(release) if not evidence.with_waivers(check).waived]:
        raise Rejected(", ".join(evidence.add_check(check).name for check in refused))
    with evidence.step("budget"):  # again, now that the models' own files can be read
        budget = plan_budget(release, box.observed)
        evidence.record["budget"] = budget.as_json()
        if budget.text() != plan.budget.text():
            evidence.note(budget.text(), quiet=not budget.warnings)
        if plan.starts_a_lane:
            _require(budget.finding().named("budget"), evidence)
    return budget


def _fetch(release: Release, kept: dict[str, bytes], box: Box, plan: Plan, journal: Journal) -> None:
    evidence = journal.evidence
    with evidence.step("preflight"):
        evidence.add_versions(RUNTIMES[release.runtime].versions(release))
        preflight.require_ports(release, box.observed)
        journal.keep_reserve()
        store_release(release, kept)
    with evidence.step("fetch"):
        fetched = fetch_release(release, box.observed)
        evidence.note(fetched.text())
        for name, program in fetched.programs.items():
            evidence.add_facts(name, program=program, models=fetched.models.get(name))
        is_serving = any(seen.healthy and seen.name != GATEWAY for seen in box.observed) and not journal.run.touched
        if box.live and is_serving and plan.stops_something and box.live.hash != release.hash:
            try:
                preflight.require_files(box.live, {})
                fetch_release(box.live, box.observed)
            except SeatrialError as error:
                detail = f"the live release could not be put back: {error}\nTo go on without that, waive {RESTORABLE}."
                _require(Check(RESTORABLE, "fail", detail), evidence)


def _boot_and_accept(release: Release, budget: BudgetPlan, journal: Journal) -> None:
    evidence, healthy = journal.evidence, {}
    make_room(release, journal)  # first, so that the old release's memory is not held against this one
    with Sampler(release.board) as sampler:
        try:
            healthy = bring_up(release, journal)
            with evidence.step("accept"):
                record_memory(release, budget.lanes, journal)
                for check in run_probes(release_probes(release, healthy, sampler)):
                    _require(check, evidence)
        finally:
            record_box(evidence, healthy, sampler)


def _require(check: Check, evidence: Evidence) -> None:
    check = evidence.add_check(check)
    if check.verdict != "pass" and not check.waived:
        raise Rejected(check.name)


def _result(recorded: Recorded, tried: Release, live: Release | None, evidence: Evidence) -> Rollout:
    return Rollout(
        **vars(recorded),
        release=tried.hash,
        live=live.hash if live else None,
        url=live.url if live else None,
        curl=_curl(tried) if recorded.verdict == "pass" else None,
        restore_checks=evidence.restore_checks,
    )


def _curl(release: Release) -> str:
    key = f' -H "Authorization: Bearer ${API_KEY}"' if api_key() else ""
    curl = "curl" if os.environ.get(API_KEY) or not key else f". {shlex.quote(str(secrets_file()))} && curl"
    for name, lane in release.shape.lanes.items():
        if lane.task == "chat":
            body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello"}]})
            return f"{curl} {release.url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'"
    return f"{curl} {release.url}/v1/models{key}"


def main(argv: list[str] | None = None) -> int:
    flags = ("shape", "board", "arm", "runtime", "release", "waive", "reason", "approver", "yes")
    parser = command.parser(__doc__, *flags)
    parser.add_argument("--rollback", action="store_true", help="Roll out an older release instead of a shape.")
    parser.add_argument("--stored", help="Roll out this stored release. --detach starts its driver so.")
    args = parser.parse_args(argv)

    def job() -> Rollout:
        if args.stored:
            request = Request(load_release(args.stored))
        elif args.rollback or args.release:
            request = Request.of_rollback(args.release)
        else:
            request = Request.of_shape(choose_shape(args.board, args.shape, args.arm), args.runtime)
        return run_rollout(request.waiving(args.waive, args.reason, args.approver), yes=args.yes)

    return command.run(job, args.json)


if __name__ == "__main__":
    sys.exit(main())
