"""A fleet's plan: what each host and pod needs to match the target, and whether a saved plan still holds."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.base.files import read_json
from seatrial.base.verdict import Verdict
from seatrial.box.differences import differences
from seatrial.cli import command
from seatrial.fleet.hosts import Member, PlannedChange
from seatrial.fleet.pods import Pods
from seatrial.fleet.targetfile import TargetFile

CHANGING, OPEN = ("add", "change", "remove"), ("unknown", "unmet")


@dataclass
class FleetPlan(command.Result):
    verdict: Verdict
    fleet: str
    has_changes: bool
    hosts: dict[str, PlannedChange]
    pods: dict[str, PlannedChange]
    spent_usd: float | None
    refusals: list[str]
    order: dict[str, Any]
    version: int = 1
    check: bool = False

    @property
    def steps(self) -> dict[str, PlannedChange]:
        return self.hosts | self.pods

    def text(self) -> str:
        lines = [step.line(name) for name, step in self.steps.items()] or ["The target has no hosts and no pods."]
        lines += [] if self.spent_usd is None else [f"Pods have cost ${self.spent_usd:.2f} so far."]
        counts = {action: sum(s.action == action for s in self.steps.values()) for action in (*CHANGING, "unknown")}
        summary = "{add} to add, {change} to change, {remove} to remove, {unknown} unknown.".format(**counts)
        return "\n".join([*lines, *(f"Refused: {refusal}." for refusal in self.refusals), summary])

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_json().items() if key != "check"}

    def exit_status(self) -> int:
        return super().exit_status() or int(self.check and self.has_changes)


def make_plan(file: TargetFile, members: list[Member], pods: Pods) -> FleetPlan:
    hosts = {label(member): member.step for member in members}
    try:
        pod_steps, refusals = pods.plan()
    except CouldNotRun as error:
        pod_steps, refusals = {"all pods": PlannedChange("unknown", [str(error)])}, []
    actions = {step.action for step in (hosts | pod_steps).values()}
    has_changes = bool(actions & set(CHANGING))
    refusals += ["fleet.readonly is true"] if has_changes and file.target.fleet.readonly else []
    verdict: Verdict = "fail" if refusals else "inconclusive" if actions & set(OPEN) else "pass"
    spent = round(pods.spent_usd, 2) if pods.ledger.rentals else None
    order = file.target.fleet.model_dump(include={"canary", "batch"})
    return FleetPlan(verdict, file.name, has_changes, hosts, pod_steps, spent, refusals, order)


def label(member: Member) -> str:
    """Name a host in a plan. One that moved to another address is in it twice."""
    return member.remote.name if member.bundle else f"{member.remote.name} (at {member.remote.host.ssh or 'this box'})"


def read_saved(path: Path) -> dict[str, Any]:
    try:
        saved = read_json(path, 256)
        if saved["version"] != 1:
            raise BadInput(f"{path}: it is from a newer Seatrial. Plan again.")
        return _comparable(saved)
    except (LookupError, TypeError, AttributeError):
        raise BadInput(f"{path}: not a plan. `seatrial fleet.plan --out` writes one.") from None


def require_unmoved(saved: dict[str, Any], plan: FleetPlan) -> None:
    if moved := list(differences(saved, _comparable(json.loads(json.dumps(plan.as_json()))))):
        raise CheckFailed("The fleet or its target has changed since that plan. Plan again.\n  " + "\n  ".join(moved))


def _comparable(plan: dict[str, Any]) -> dict[str, Any]:
    steps = (plan["hosts"] | plan["pods"]).items()
    facts = {name: {"action": step["action"], "drift": step["drift"], **step["facts"]} for name, step in steps}
    return facts | {"[fleet]": dict(plan["order"])}
