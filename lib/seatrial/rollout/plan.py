"""The plan of a rollout: what would stop, start and stay, and whether it fits. Planning changes nothing."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.cluster import attached
from seatrial.base.masking import without_url_passwords
from seatrial.base.verdict import Check, Finding, Verdict
from seatrial.box.budget_plan import BudgetPlan, plan_budget
from seatrial.box.changes import Change
from seatrial.box.differences import shape_differences
from seatrial.box.hosted_nodes import why_reserved
from seatrial.box.live import Box
from seatrial.box.lock import lock_holder
from seatrial.box.notify import missing_notify_command
from seatrial.checks.scales_checks import unscaled_caches
from seatrial.checks.six_bit_checks import six_bit_warnings
from seatrial.cli import command
from seatrial.render.shapefile import known_shapes
from seatrial.rollout.downtime import Downtime, expected_downtime
from seatrial.rollout.turns import plan_turns
from seatrial.spec.release import Release


@dataclass
class Plan(command.Result):
    verdict: Verdict
    shape: str
    board: str
    runtime: str
    release: str
    live: str | None
    url: str
    has_changes: bool
    changes: list[Change]
    differences: list[str]  # between the live release's shape and this one
    budget: BudgetPlan
    interrupted: str | None  # a run that died, which this one would repair
    starts_a_lane: bool
    argv: dict[str, list[str]]  # of each lane that would start
    check: bool = False
    warnings: list[str] = field(default_factory=list)
    refusals: list[Check] = field(default_factory=list)  # besides the budget's
    replaces: str | None = None  # if another shape is live: that it is, and how to name it
    downtime: Downtime = field(default_factory=lambda: Downtime([], None, ""))
    no_room: str | None = None  # if the lanes do not fit beside what must stay: the live ones, or another box's node
    turns: list[list[str]] = field(default_factory=lambda: [[]])  # the lanes on demand that are checked together
    stay_awake: list[str] = field(default_factory=list)  # unchanged ones that serve through the others' turns
    later: list[str] = field(default_factory=list)  # replicas that boot one at a time, once the rest have passed
    workers: dict[str, list[str]] = field(default_factory=dict)  # by lane: its other boxes, which a plan does not ask
    cluster: str | None = None

    @property
    def beside(self) -> list[str]:
        """The lanes whose live instance serves until the commit."""
        return [change.service for change in self.changes if change.strategy == "beside"] + self.stay_awake

    @property
    def interrupts_users(self) -> bool:
        return any(c.action in ("stop", "restart") and c.strategy not in ("beside", "rolling") for c in self.changes)

    @property
    def stops_something(self) -> bool:
        return any(change.action in ("stop", "restart") for change in self.changes)

    def finding(self) -> Finding:
        return (
            Finding("fail", f"{self.no_room}.") if self.no_room and not self.budget.refusals else self.budget.finding()
        )

    def steps(self) -> list[str]:
        return [line for change in self.changes for line in (str(change), *_how(change))]

    def summary(self) -> str:
        lines = [self.replaces] if self.replaces else []
        lines += [f"{self.shape} ({self.release}) on board {self.board}, runtime {self.runtime}, at {self.url}"]
        lines += [f"On Kubernetes: {self.cluster}"] if self.cluster else []
        if self.differences:
            lines += [f"Differences from the live release ({self.live}):", *(f"  {d}" for d in self.differences)]
        lines += ["In this order:" if self.has_changes else "It is live already:"]
        lines += [f"  {line}" for line in self.steps()]
        if len(self.turns) > 1:
            lines += [f"Lanes on demand are checked in turn: {', then '.join(map(' + '.join, self.turns))}."]
        lines += [f"{name} also runs on {', '.join(boxes)}." for name, boxes in self.workers.items()]
        lines += [self.downtime.text] if self.live and self.has_changes and not self.no_room else []
        lines += [f"Does not fit beside: {self.no_room}."] if self.no_room else []
        lines += [f"This also recovers the box: {self.interrupted}."] if self.interrupted else []
        lines += [self.budget.text(), *(f"Warning: {warning}" for warning in self.warnings), *map(str, self.refusals)]
        return "\n".join(lines)

    def text(self) -> str:
        return "\n".join([self.summary(), *(f"{name}: {shlex.join(argv)}" for name, argv in self.argv.items())])

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_json().items() if key != "check"}

    def exit_status(self) -> int:
        return super().exit_status() or int(self.check and self.has_changes)


def plan_release(release: Release, box: Box, *, is_driver: bool = False) -> Plan:
    turns = plan_turns(release, box)
    changes, handover = turns.changes, turns.handover
    starting = [change.service for change in changes if change.action in ("start", "restart")]
    budget, starts_a_lane = plan_budget(release, box.observed), bool(set(starting) & set(release.lanes))
    no_room = handover.refusal or (why_reserved(release, box.observed) if starts_a_lane else None)
    return Plan(
        # What already runs needs no admission.
        verdict="fail" if (budget.refusals or no_room) and starts_a_lane else "pass",
        no_room=no_room,
        turns=turns.groups,
        later=turns.later,
        cluster=str(cluster) if (cluster := attached()) else None,
        workers={name: [w.ssh for w in lane.workers] for name, lane in release.shape.lanes.items() if lane.workers},
        stay_awake=[c.service for c in changes if c.action == "keep" and c.service in handover.beside],
        downtime=expected_downtime(release, changes, box.live),
        budget=budget,
        interrupted=str(box.state.run) if box.state.run and (is_driver or not lock_holder()) else None,
        starts_a_lane=starts_a_lane,
        shape=release.name,
        board=release.shape.board,
        runtime=release.runtime,
        release=release.hash,
        live=box.state.live,
        url=release.url,
        has_changes=release.hash != box.state.live or any(change.action != "keep" for change in changes),
        changes=changes,
        differences=shape_differences(box.live, release) if box.live else [],
        argv={
            name: [*map(without_url_passwords, release.services[name].argv)]
            for name in release.lanes
            if name in starting
        },
        warnings=[*unscaled_caches(release), *six_bit_warnings(release), *missing_notify_command(release)],
        replaces=_replacement(box.live, release),
    )


def _how(change: Change) -> list[str]:
    if change.strategy == "beside":
        how = "beside: the live instance serves until the new one has passed"
        return [f"{'':8}{how if change.action == 'restart' else 'it serves until the release has passed'}"]
    if change.strategy == "rolling":
        return [f"{'':8}rolling: it stops while another replica serves, since {change.why_replaced}"]
    if change.strategy == "replace":
        return [f"{'':8}{'replace' if change.action == 'restart' else 'it stops first'}, since {change.why_replaced}"]
    return []


def _replacement(live: Release | None, release: Release) -> str | None:
    if live is None or Path(live.source).resolve() == Path(release.source).resolve():
        return None
    is_sent = any(Path(source).is_relative_to(paths.sent()) for source in (live.source, release.source))
    if live.name == release.name and (is_sent or not Path(live.source).exists()):  # the same shape, in a new place
        return None
    is_named = str(known_shapes().get(live.name, Path()).absolute()) == live.source
    flags = ["--shape", live.name if is_named else live.source, *(["--arm", live.arm] if live.arm else [])]
    return f"The shape {release.name} would replace the live one. To keep {live.name}, pass {shlex.join(flags)}"
