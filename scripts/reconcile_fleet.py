"""Bring a fleet to its target file: a canary, then batches, then services and pods. It stops at the first failure.

python scripts/reconcile_fleet.py --target mission.target.toml [--plan plan.json] [--yes]
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from seatrial.base.console import confirm, say
from seatrial.base.errors import BadInput, SeatrialError
from seatrial.base.signals import Signals
from seatrial.base.verdict import EXIT_CODES
from seatrial.box.lock import exclusive
from seatrial.cli import command
from seatrial.evidence.writer import Evidence
from seatrial.fleet import detached, hosts
from seatrial.fleet.apply import Applied, FleetApply
from seatrial.fleet.audit import audit
from seatrial.fleet.change import OPEN
from seatrial.fleet.hosts import Member
from seatrial.fleet.plan import FleetPlan, make_plan, read_saved, require_applicable, require_unmoved
from seatrial.fleet.pods import PodExpiry, Pods, end_due_pods
from seatrial.fleet.service_provider import ServiceProvider
from seatrial.fleet.targetfile import TargetFile, load_target


def reconcile_fleet(target: str = "", saved_plan: str = "", forget: str = "", *, yes: bool = False) -> Applied:
    file, saved = load_target(target), read_saved(Path(saved_plan)) if saved_plan else None
    file.claim()
    expiry = _end_due_pods(file)  # first, since nothing below may keep a pod billing
    with exclusive(file.apply_lock, f"Another apply of {file.name}"):
        services = ServiceProvider(file)
        if forget:
            _forget(file, services, forget)
        members = hosts.read_members(file)
        plan = make_plan(file, members, Pods(file, expiry.head), services)
        _confirm_plan(plan, saved, expiry, yes)
        _catch_up(file, members)
        services.catch_up()
        if not plan.has_changes:
            still_open = ", ".join(name for name, step in plan.steps.items() if step.action in OPEN)
            outcome = f"Nothing can be done for: {still_open}." if still_open else "The fleet matches its target."
            return Applied(plan.verdict, outcome, list(expiry.ended), exit_code=EXIT_CODES[plan.verdict])
        with Signals(), Evidence("fleet", file.name) as evidence:
            evidence.describe(plan.text())
            evidence.attach(plan, "plan", without="check")
            return FleetApply(file, plan, evidence).run(members, services)


def detach_reconcile(target: str = "", saved_plan: str = "", forget: str = "", *, yes: bool = False) -> command.Result:
    """Plan and ask here, and apply that plan in the background."""
    if forget:
        raise BadInput("--forget cannot be detached. Apply with it once in the foreground.")
    file, saved = load_target(target), read_saved(Path(saved_plan)) if saved_plan else None
    file.claim()
    expiry = _end_due_pods(file)
    detached.require_no_apply(file)
    plan = make_plan(file, hosts.read_members(file), Pods(file, expiry.head))
    _confirm_plan(plan, saved, expiry, yes)
    return detached.progress_of(detached.start_apply(file, plan.as_json(), yes=yes))


def _end_due_pods(file: TargetFile) -> PodExpiry:
    expiry = end_due_pods(file)
    for name, why in expiry.ended.items():
        say(f"Ended {name}, which was {why}.")
    if expiry.problem:  # the plan will show those pods
        say(f"Warning: {expiry.problem}")
    return expiry


def _confirm_plan(plan: FleetPlan, saved: dict[str, Any] | None, expiry: PodExpiry, yes: bool) -> None:
    say(plan.text())
    if saved is not None:
        require_unmoved({name: step for name, step in saved.items() if name not in expiry.ended}, plan)
    require_applicable(plan.refusals, plan.removals, may_remove=yes, permission="--yes")
    if plan.has_changes and not yes:
        confirm("Apply this plan?")


def _forget(file: TargetFile, services: ServiceProvider, name: str) -> None:
    if "/" in name:
        services.forget(name)
    else:
        hosts.forget(file, [name])
    audit(file.name, name, "forget")


def _catch_up(file: TargetFile, members: Sequence[Member]) -> None:
    """Collect the evidence of runs that ended unobserved, and store the list of hosts."""
    hosts.remember(file, [member for member in members if member.seen.live])
    for member in members:
        if member.seen.record and not member.remote.copy_of(member.seen.record).exists():
            with suppress(SeatrialError):
                hosts.finish_rollout(member.remote, member.seen.record, file.name)


def main(argv: list[str] | None = None) -> int:
    helps = {
        "yes": "Do not ask, and allow removals.",
        "detach": "Run in the background. `seatrial fleet.follow` shows it.",
    }
    args = command.parser(__doc__, "target", "plan", "forget", **helps).parse_args(argv)
    job = detach_reconcile if args.detach else reconcile_fleet
    return command.run(lambda: job(args.target, args.plan, args.forget, yes=args.yes), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
