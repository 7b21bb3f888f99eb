"""Bring a fleet to its target file: a canary, then batches, then services and pods. It stops at the first failure.

python scripts/reconcile_fleet.py --target mission.target.toml [--plan plan.json] [--yes]
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Queue
from typing import Any

from seatrial.base.console import Elapsed, confirm, say
from seatrial.base.errors import BadInput, CheckFailed, SeatrialError
from seatrial.base.signals import Signals
from seatrial.base.verdict import EXIT_CODES, Check, Verdict
from seatrial.box.lock import exclusive
from seatrial.cli import command
from seatrial.evidence.writer import Evidence
from seatrial.fleet import detached, hosts
from seatrial.fleet.audit import audit
from seatrial.fleet.hosts import Member, PlannedChange
from seatrial.fleet.plan import CHANGING, OPEN, FleetPlan, label, make_plan, read_saved, require_unmoved
from seatrial.fleet.pod_provider import PodProvider
from seatrial.fleet.pods import Pods
from seatrial.fleet.provider import Provider
from seatrial.fleet.service_provider import ServiceProvider
from seatrial.fleet.targetfile import TargetFile, load_target


@dataclass
class Applied(command.Result):
    verdict: Verdict
    outcome: str
    changed: list[str] = field(default_factory=list)
    untouched: list[str] = field(default_factory=list)  # those that still need their change
    checks: list[Check] = field(default_factory=list)
    transcript: Path | None = None
    exit_code: int = 0

    def text(self) -> str:
        problems = [str(check) for check in self.checks if check.verdict != "pass"]
        where = [f"Transcript: {self.transcript}"] if self.transcript else []
        return "\n".join([*problems, f"{self.verdict}: {self.outcome}", *where])

    def exit_status(self) -> int:
        return self.exit_code


def reconcile_fleet(target: str = "", saved_plan: str = "", forget: str = "", *, yes: bool = False) -> Applied:
    file, saved = load_target(target), read_saved(Path(saved_plan)) if saved_plan else None
    file.claim()
    stopped = _stop_overdue(file)  # first, since nothing below may keep a pod billing
    with exclusive(file.apply_lock, f"Another apply of {file.name}"):
        services = ServiceProvider(file)
        if forget:
            if "/" in forget:
                services.forget(forget)
            else:
                hosts.forget(file, [forget])
            audit(file.name, forget, "forget")
        members = hosts.read_members(file)
        plan = make_plan(file, members, Pods(file), services)
        _confirm_plan(plan, saved, stopped, yes)
        _catch_up(file, members)
        services.catch_up()
        if not plan.has_changes:
            still_open = ", ".join(name for name, step in plan.steps.items() if step.action in OPEN)
            outcome = f"Nothing can be done for: {still_open}." if still_open else "The fleet matches its target."
            return Applied(plan.verdict, outcome, stopped, exit_code=EXIT_CODES[plan.verdict])
        with Signals(), Evidence("fleet", file.name) as evidence:
            evidence.describe(plan.text())
            evidence.attach(plan, "plan", without="check")
            return _apply(file, members, plan, evidence, services)


def detach_reconcile(target: str = "", saved_plan: str = "", forget: str = "", *, yes: bool = False) -> command.Result:
    """Plan and ask here, and apply that plan in the background."""
    if forget:
        raise BadInput("--forget cannot be detached. Apply with it once in the foreground.")
    file, saved = load_target(target), read_saved(Path(saved_plan)) if saved_plan else None
    file.claim()
    stopped = _stop_overdue(file)
    detached.require_no_apply(file)
    plan = make_plan(file, hosts.read_members(file), Pods(file))
    _confirm_plan(plan, saved, stopped, yes)
    return detached.progress_of(detached.start_apply(file, plan.as_json(), yes=yes))


def _stop_overdue(file: TargetFile) -> list[str]:
    with Pods.locked(file) as pods:
        try:
            stopped = pods.stop_overdue()
        except SeatrialError as error:  # the plan will show them
            say(f"Warning: {error}")
            return []
    for name, why in pods.why_ended(stopped).items():
        say(f"Ended {name}, which was {why}.")
    return stopped


def _confirm_plan(plan: FleetPlan, saved: dict[str, Any] | None, stopped: list[str], yes: bool) -> None:
    say(plan.text())
    if saved is not None:
        require_unmoved({name: step for name, step in saved.items() if name not in stopped}, plan)
    if plan.refusals:
        raise CheckFailed(f"Nothing was changed: {'; '.join(plan.refusals)}.")
    if plan.removals and not yes:
        raise BadInput(f"Nothing was changed: removing {', '.join(plan.removals)} needs --yes.")
    if plan.has_changes and not yes:
        confirm("Apply this plan?")


def _catch_up(file: TargetFile, members: Sequence[Member]) -> None:
    """Collect the evidence of runs that ended unobserved, and store the list of hosts."""
    hosts.remember(file, [member for member in members if member.seen.live])
    for member in members:
        if member.seen.record and not member.remote.copy_of(member.seen.record).exists():
            with suppress(SeatrialError):
                hosts.finish_rollout(member.remote, member.seen.record, file.name)


def _apply(file: TargetFile, members: list[Member], plan: FleetPlan, evidence: Evidence, services: Provider) -> Applied:
    fleet, codes, pods = file.target.fleet, [0], PodProvider(Pods(file))
    rolling = [member for member in members if plan.hosts[label(member)].action in ("add", "change")]
    leaving = [member for member in members if plan.hosts[label(member)].action == "remove"]
    batches = [rolling[:1], *(rolling[at : at + fleet.batch] for at in range(1, len(rolling), fleet.batch))]
    unknown = {name: step for name, step in plan.steps.items() if step.action in OPEN}

    def may_go_on() -> bool:
        return all(check.verdict == "pass" for check in evidence.checks) and fleet.canary not in unknown

    def take(step: str, batch: list[Member], work: Callable[[Member], Check]) -> None:
        if batch and may_go_on():
            hosts.remember(file, batch)
            with evidence.step(step, ", ".join(map(label, batch))), Elapsed(step):
                for check in _in_parallel(batch, work, file.name):
                    codes.append(evidence.add_check(check).figures.get("exit_code", 0))

    def change(provider: Provider, *actions: str, even_after_a_failure: bool = False) -> None:
        for name, step in getattr(plan, provider.kind).items():
            if step.action in actions and (even_after_a_failure or may_go_on()):
                with evidence.step(step.action, name):
                    evidence.add_check(_change_rented(provider, name, step))

    change(pods, "remove", even_after_a_failure=True)  # nothing may keep them billing
    for number, batch in enumerate(batches):
        take("batch" if number else "canary", batch, lambda member: _roll_out(member, file.name))
    if not unknown.keys() & fleet.hosts.keys():  # an unknown host may be one of these, at a new address
        take("remove", leaving, lambda member: _remove(member, file.name))
    done = {check.name for check in evidence.checks if check.verdict == "pass"}
    hosts.forget(file, [member.remote.name for member in leaving if label(member) in done])
    change(services, "add", "change")
    if not any(step.facts.get("is_in_target") for step in unknown.values()):
        change(services, "remove")  # last, since its successor should run first
    change(pods, "add")
    tried = {check.name for check in evidence.checks}
    untouched = [name for name, step in plan.steps.items() if step.action in CHANGING and name not in tried]
    for name, step in unknown.items():
        evidence.add_check(Check(name, "inconclusive", step.reasons[0]))
    changed = [check.name for check in evidence.checks if check.verdict == "pass"]
    outcome = f"Changed: {', '.join(changed) or 'none'}."
    unfinished = [name for name in plan.services if name in tried and name not in changed]
    outcome += f" Unfinished, and perhaps no longer running as before: {', '.join(unfinished)}." if unfinished else ""
    outcome += f" Untouched: {', '.join(untouched)}." if untouched else ""
    recorded = evidence.finish(outcome, 4 if 4 in codes else None)
    return Applied(
        recorded.verdict, outcome, changed, untouched, recorded.checks, recorded.transcript, recorded.exit_code
    )


def _in_parallel(batch: list[Member], work: Callable[[Member], Check], fleet: str) -> Iterator[Check]:
    """Work on a batch in daemon threads, so that Ctrl-C need not wait for rollouts that go on without us."""
    results: Queue[Check | Exception] = Queue()

    def guarded(member: Member) -> None:
        try:
            results.put(work(member))
        except (SeatrialError, OSError) as error:
            audit(fleet, member.remote.name, "error", error=str(error))
            code = getattr(error, "exit_code", 3)
            results.put(Check(label(member), "inconclusive" if code == 3 else "fail", str(error), {"exit_code": code}))
        except Exception as bug:
            results.put(bug)

    for member in batch:
        threading.Thread(target=guarded, args=(member,), daemon=True).start()
    for _ in batch:
        if isinstance(result := results.get(), Exception):
            raise result
        yield result


def _roll_out(member: Member, fleet: str) -> Check:
    on_host = hosts.start_rollout(member.remote, member.seen, member.bundle, fleet, [[], "", ""])
    record, copy = hosts.finish_rollout(member.remote, on_host, fleet)
    problems = [
        f"{check['name']}: {check['detail'].rstrip('.')}." for check in record["checks"] if check["verdict"] != "pass"
    ]
    figures: dict[str, Any] = {"exit_code": record["exit_code"], "release": record["release"], "record": copy.name}
    return Check(label(member), record["verdict"], " ".join([*problems[:1], record["outcome"]]), figures)


def _remove(member: Member, fleet: str) -> Check:
    audit(fleet, member.remote.name, "down", before=member.seen.live and member.seen.live["release"])
    stopped = member.remote.ask({"do": "down"})["stopped"] if member.seen.build and member.serves_ours else []
    return Check(label(member), "pass", f"stopped {', '.join(stopped) or 'nothing'}")


def _change_rented(provider: Provider, name: str, step: PlannedChange) -> Check:
    try:
        return Check(name, "pass", provider.apply(name, step))
    except SeatrialError as error:
        return Check(name, "inconclusive" if error.exit_code == 3 else "fail", str(error))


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
