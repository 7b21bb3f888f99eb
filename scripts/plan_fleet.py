"""Show what a fleet's hosts and pods need in order to match the target file. It changes nothing.

python scripts/plan_fleet.py --target mission.target.toml --out plan.json
"""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.base.files import read_json, write_json
from seatrial.base.verdict import Verdict
from seatrial.box.changes import differences
from seatrial.cli import command
from seatrial.fleet.hosts import Member, Step, read_members
from seatrial.fleet.pods import Pods
from seatrial.fleet.targetfile import TargetFile, load_target

CHANGING, OPEN = ("add", "change", "remove"), ("unknown", "unmet")


@dataclass
class FleetPlan(command.Result):
    verdict: Verdict
    fleet: str
    has_changes: bool
    hosts: dict[str, Step]
    pods: dict[str, Step]
    spent_usd: float | None
    refusals: list[str]
    order: dict[str, Any]
    version: int = 1
    check: bool = False

    @property
    def steps(self) -> dict[str, Step]:
        return self.hosts | self.pods

    def text(self) -> str:
        lines = [step.line(name) for name, step in self.steps.items()] or ["The target has no hosts and no pods."]
        lines += [] if self.spent_usd is None else [f"Pods have cost ${self.spent_usd:.2f} so far."]
        counts = {action: sum(s.action == action for s in self.steps.values()) for action in (*CHANGING, "unknown")}
        summary = "{add} to add, {change} to change, {remove} to remove, {unknown} unknown.".format(**counts)
        return "\n".join([*lines, *(f"Refused: {each}." for each in self.refusals), summary])

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_json().items() if key != "check"}

    def exit_status(self) -> int:
        return super().exit_status() or int(self.check and self.has_changes)


def plan_fleet(target: str = "", out: str = "", *, check: bool = False) -> FleetPlan:
    file = load_target(target)
    if out and not out.lower().endswith(".json"):
        raise BadInput(f"--out: {out} is not the name of a .json file.")
    plan = make_plan(file, read_members(file), Pods(file))
    plan.check = check
    if out:
        write_json(Path(out), plan.as_json())
    return plan


def make_plan(file: TargetFile, members: list[Member], pods: Pods) -> FleetPlan:
    hosts = {label(member): member.step for member in members}
    try:
        pod_steps, refusals = pods.plan()
    except CouldNotRun as error:
        pod_steps, refusals = {"all pods": Step("unknown", [str(error)])}, []
    actions = {step.action for step in (hosts | pod_steps).values()}
    has_changes = bool(actions & set(CHANGING))
    refusals += ["fleet.readonly is true"] * (has_changes and file.target.fleet.readonly)
    verdict: Verdict = "fail" if refusals else "inconclusive" if actions & set(OPEN) else "pass"
    spent = round(pods.spent_usd, 2) if pods.ledger.rentals else None
    order = file.target.fleet.model_dump(include={"canary", "batch"})
    return FleetPlan(verdict, file.name, has_changes, hosts, pod_steps, spent, refusals, order)


def label(member: Member) -> str:
    """A host that moved to another address is in a plan twice."""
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
        raise CheckFailed("The fleet or its target has moved since that plan. Plan again.\n  " + "\n  ".join(moved))


def _comparable(plan: dict[str, Any]) -> dict[str, Any]:
    steps = (plan["hosts"] | plan["pods"]).items()
    facts = {name: {"action": step["action"], "drift": step["drift"], **step["facts"]} for name, step in steps}
    return facts | {"[fleet]": dict(plan["order"])}


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "target", "check")
    parser.add_argument("--out", default="", help="Save the plan in this .json file, for reconcile_fleet --plan.")
    args = parser.parse_args(argv)
    return command.run(lambda: plan_fleet(args.target, args.out, check=args.check), args.json)


if __name__ == "__main__":
    sys.exit(main())
