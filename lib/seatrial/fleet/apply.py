"""Carrying out a fleet's plan: a canary, then batches of hosts, then services and pods."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from queue import Queue
from typing import Any

from seatrial.base.console import Elapsed
from seatrial.base.errors import CouldNotRun, NeedsPerson, SeatrialError
from seatrial.base.verdict import Check, Verdict
from seatrial.cli import command
from seatrial.evidence.writer import Evidence
from seatrial.fleet import hosts
from seatrial.fleet.audit import audit
from seatrial.fleet.change import CHANGING, OPEN, PlannedChange
from seatrial.fleet.hosts import Member
from seatrial.fleet.plan import FleetPlan, label
from seatrial.fleet.pod_provider import PodProvider
from seatrial.fleet.pods import Pods
from seatrial.fleet.provider import Provider
from seatrial.fleet.targetfile import TargetFile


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


class FleetApply:
    """One apply. Each change adds a check to the evidence, and none is started after a check that did not pass."""

    def __init__(self, file: TargetFile, plan: FleetPlan, evidence: Evidence) -> None:
        self.file, self.fleet, self.plan, self.evidence = file, file.target.fleet, plan, evidence
        self.unknown = {name: step for name, step in plan.steps.items() if step.action in OPEN}

    def run(self, members: list[Member], services: Provider) -> Applied:
        plan, size, pods = self.plan, self.fleet.batch, PodProvider(Pods(self.file))
        rolling = [member for member in members if plan.hosts[label(member)].action in ("add", "change")]
        leaving = [member for member in members if plan.hosts[label(member)].action == "remove"]
        self._change_rented(pods, plan.pods, "remove", even_after_a_failure=True)  # nothing may keep them billing
        self._change_hosts("canary", rolling[:1], _roll_out)
        for at in range(1, len(rolling), size):
            self._change_hosts("batch", rolling[at : at + size], _roll_out)
        if not self.unknown.keys() & self.fleet.hosts.keys():  # an unknown host may be one of these, at a new address
            self._change_hosts("remove", leaving, _remove)
        hosts.forget(self.file, [member.remote.name for member in leaving if label(member) in self._changed()])
        self._change_rented(services, plan.services, "add", "change")
        if not any(step.facts.get("is_in_target") for step in self.unknown.values()):
            self._change_rented(services, plan.services, "remove")  # last, since its successor should run first
        self._change_rented(pods, plan.pods, "add")
        return self._finish()

    def _may_go_on(self) -> bool:
        return all(check.verdict == "pass" for check in self.evidence.checks) and self.fleet.canary not in self.unknown

    def _changed(self) -> list[str]:
        return [check.name for check in self.evidence.checks if check.verdict == "pass"]

    def _change_hosts(self, step: str, batch: list[Member], work: Callable[[Member, str], Check]) -> None:
        if batch and self._may_go_on():
            hosts.remember(self.file, batch)
            with self.evidence.step(step, ", ".join(map(label, batch))), Elapsed(step):
                for check in _in_parallel(batch, work, self.file.name):
                    self.evidence.add_check(check)

    def _change_rented(
        self, provider: Provider, steps: dict[str, PlannedChange], *actions: str, even_after_a_failure: bool = False
    ) -> None:
        for name, step in steps.items():
            if step.action in actions and (even_after_a_failure or self._may_go_on()):
                with self.evidence.step(step.action, name):
                    try:
                        check = Check(name, "pass", provider.apply(name, step))
                    except SeatrialError as error:
                        check = _check_of_error(name, error)
                    self.evidence.add_check(check)

    def _finish(self) -> Applied:
        plan, changed, tried = self.plan, self._changed(), {check.name for check in self.evidence.checks}
        untouched = [name for name, step in plan.steps.items() if step.action in CHANGING and name not in tried]
        outcome = f"Changed: {', '.join(changed) or 'none'}."
        if unfinished := [name for name in plan.services if name in tried and name not in changed]:
            outcome += f" Unfinished, and perhaps no longer running as before: {', '.join(unfinished)}."
        if untouched:
            outcome += f" Untouched: {', '.join(untouched)}."
        for name, step in self.unknown.items():
            self.evidence.add_check(Check(name, "inconclusive", step.reasons[0]))
        needs_person = any(check.figures.get("exit_code") == NeedsPerson.exit_code for check in self.evidence.checks)
        recorded = self.evidence.finish(outcome, NeedsPerson.exit_code if needs_person else None)
        return Applied(
            recorded.verdict, outcome, changed, untouched, recorded.checks, recorded.transcript, recorded.exit_code
        )


def _in_parallel(batch: list[Member], work: Callable[[Member, str], Check], fleet: str) -> Iterator[Check]:
    """Work on a batch in daemon threads, so that Ctrl-C need not wait for rollouts that go on without us."""
    results: Queue[Check | Exception] = Queue()

    def guarded(member: Member) -> None:
        try:
            try:
                results.put(work(member, fleet))
            except (SeatrialError, OSError) as error:
                audit(fleet, member.remote.name, "error", error=str(error))
                results.put(_check_of_error(label(member), error))
        except Exception as error:  # a bug, or an audit log that cannot be written. The caller must not wait for ever
            results.put(error)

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


def _check_of_error(name: str, error: SeatrialError | OSError) -> Check:
    code = getattr(error, "exit_code", CouldNotRun.exit_code)
    return Check(name, "inconclusive" if code == CouldNotRun.exit_code else "fail", str(error), {"exit_code": code})
