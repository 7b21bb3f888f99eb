"""A fleet's plan: what each host, pod and service needs to match the target, and whether a saved plan still holds."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput, CheckFailed
from seatrial.base.files import content_hash, read_json
from seatrial.base.verdict import Verdict
from seatrial.box.differences import differences
from seatrial.cli import command
from seatrial.fleet.change import CHANGING, OPEN, PlannedChange
from seatrial.fleet.hosts import Member
from seatrial.fleet.pod_provider import PodProvider
from seatrial.fleet.pods import Pods
from seatrial.fleet.service_provider import ServiceProvider
from seatrial.fleet.targetfile import TargetFile

TARGET_HASH = "[target]"  # its key among the steps of a saved plan
# What a change means, for each fact of a step that is a hash or an id and would tell a reader nothing.
OPAQUE_FACTS = {
    "settings": "its table in the target file was edited",
    "shape": "its shape, or a file that the shape names, was edited",
    "release": "what it serves was rolled out, rolled back or stopped",
    "seatrial": "the Seatrial on it was installed, replaced or removed",
    "spec": "the pods' settings in [fleet.runpod] were edited",
    "id": "it was made or deleted at its provider",
    "environment": "its table now means another environment",
    "deployment": "its latest deployment is another one",
}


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
    services: dict[str, PlannedChange] = field(default_factory=dict)
    target_hash: str = ""  # of the [fleet] tables

    @property
    def steps(self) -> dict[str, PlannedChange]:
        return self.hosts | self.pods | self.services

    @property
    def removals(self) -> list[str]:
        """All that an apply would take away, for which it needs --yes."""
        removed = [name for name, step in self.steps.items() if step.action == "remove"]
        deletes = {name: step.facts.get("deletes", ()) for name, step in self.services.items()}
        return removed + [f"the variable {variable} of {name}" for name in deletes for variable in deletes[name]]

    def text(self) -> str:
        lines = [step.line(name) for name, step in self.steps.items()]
        lines += [] if lines or self.refusals else ["The target has no hosts, pods or services."]
        lines += [] if self.spent_usd is None else [f"Pods have cost ${self.spent_usd:.2f} so far."]
        counts = {action: sum(s.action == action for s in self.steps.values()) for action in (*CHANGING, "unknown")}
        summary = "{add} to add, {change} to change, {remove} to remove, {unknown} unknown.".format(**counts)
        return "\n".join([*lines, *(f"Refused: {refusal}." for refusal in self.refusals), summary])

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_json().items() if key != "check"} | {"removals": self.removals}

    def exit_status(self) -> int:
        return super().exit_status() or int(self.check and self.has_changes)


def make_plan(
    file: TargetFile, members: list[Member], pods: Pods, services: ServiceProvider | None = None
) -> FleetPlan:
    hosts = {label(member): member.step for member in members}
    pod_steps, refusals = PodProvider(pods).plan()
    service_steps, service_refusals = (services or ServiceProvider(file)).plan()
    refusals += service_refusals
    actions = {step.action for steps in (hosts, pod_steps, service_steps) for step in steps.values()}
    has_changes = bool(actions & set(CHANGING))
    refusals += ["fleet.readonly is true"] if has_changes and file.target.fleet.readonly else []
    verdict: Verdict = "fail" if refusals else "inconclusive" if actions & set(OPEN) else "pass"
    spent = round(pods.spent_usd, 2) if pods.ledger.rentals else None
    order = file.target.fleet.model_dump(include={"canary", "batch"})
    plan = FleetPlan(verdict, file.name, has_changes, hosts, pod_steps, spent, refusals, order)
    plan.services, plan.target_hash = service_steps, content_hash(file.target.fleet.model_dump())
    return plan


def label(member: Member) -> str:
    """Name a host in a plan. One that moved to another address is in it twice."""
    return member.remote.name if member.bundle else f"{member.remote.name} (at {member.remote.host.ssh or 'this box'})"


def require_applicable(refusals: list[str], removals: list[str], *, may_remove: bool, permission: str) -> None:
    """Raise if a plan is refused, or removes something that it may not. `permission` names the flag that allows it."""
    if refusals:
        raise CheckFailed(f"Nothing was changed: {'; '.join(refusals)}.")
    if removals and not may_remove:
        raise BadInput(f"Nothing was changed: removing {', '.join(removals)} needs {permission}.")


def read_saved(path: Path) -> dict[str, Any]:
    """Read a saved plan, in the form that `require_unmoved` takes."""
    try:
        saved = read_json(path, 256)
        if saved["version"] != 1:
            raise BadInput(f"{path}: it is from a newer Seatrial. Plan again.")
        return _comparable(saved)
    except (LookupError, TypeError, AttributeError):
        raise BadInput(f"{path}: not a plan. `seatrial fleet.plan --out` writes one.") from None


def require_unmoved(saved: dict[str, Any], plan: FleetPlan) -> None:
    """Raise if the new plan differs from the saved one, and say how."""
    then, now = dict(saved), _comparable(json.loads(json.dumps(plan.as_json())))
    is_edited = then.pop(TARGET_HASH, None) not in (None, now.pop(TARGET_HASH))  # a released plan has none
    moved = ["The [fleet] tables of the target file were edited."] if is_edited else []
    moved += [f"{name}: it is no longer in the plan" for name in then if name not in now]
    moved += [f"{name}: it is new in the plan" for name in now if name not in then]
    moved += [f"{name}: {change}" for name in then if name in now for change in _changes(then[name], now[name])]
    if moved:
        raise CheckFailed("The fleet or its target has changed since that plan. Plan again.\n  " + "\n  ".join(moved))


def _changes(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Say how one step differs between two plans."""
    if then.get("action") != now.get("action") and "unknown" in (then.get("action"), now.get("action")):
        then, now = {"action": then["action"]}, {"action": now["action"]}  # an unknown step has no facts to compare
    opaque = [text for fact, text in OPAQUE_FACTS.items() if then.get(fact) != now.get(fact)]
    readable = [{fact: value for fact, value in step.items() if fact not in OPAQUE_FACTS} for step in (then, now)]
    return [*opaque, *differences(readable[0], readable[1])]


def _comparable(plan: dict[str, Any]) -> dict[str, Any]:
    steps = (plan["hosts"] | plan["pods"] | plan.get("services", {})).items()
    facts = {name: {"action": step["action"], "drift": step["drift"], **step["facts"]} for name, step in steps}
    return facts | {"[fleet]": dict(plan["order"]), TARGET_HASH: plan.get("target_hash")}
