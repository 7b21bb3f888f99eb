"""What an A/B is asked to do, confirming its downtime, and the result that it reports."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.ab.adoption import plan_edit
from seatrial.ab.downtime import PastTimings
from seatrial.ab.measurement import reply_check_names
from seatrial.ab.progress import ABProgress, load_progress
from seatrial.ab.rule import BALANCED_ROUNDS, Judgement
from seatrial.ab.summary import gains_table
from seatrial.ab.trial import ABTrial, plan_trial
from seatrial.base.console import say
from seatrial.base.errors import BadInput
from seatrial.base.stats import LEAST_ROUNDS
from seatrial.base.tables import clock
from seatrial.base.waivers import Waiver, read_waivers
from seatrial.box import preflight
from seatrial.box.changes import plan_changes
from seatrial.box.handover import Handover, plan_handover
from seatrial.box.live import Box, read_box
from seatrial.box.lock import operator
from seatrial.checks.acceptance import check_names
from seatrial.checks.readiness import Readiness
from seatrial.checks.worker_checks import node_check_names
from seatrial.evidence.writer import Recorded
from seatrial.probes.accuracy_tool import require_tool
from seatrial.render.shapefile import live_or_chosen_shape
from seatrial.rollout.request import RESTORABLE, Rollout
from seatrial.rollout.session import BoxSession
from seatrial.spec.release import Release


@dataclass
class ABRequest:
    trial: ABTrial
    adopt: bool = False
    waivers: list[Waiver] = field(default_factory=list)
    unwritten_arms: dict[str, dict[str, Any]] = field(default_factory=dict)  # those that the shape's file lacks

    @classmethod
    def of(
        cls, arms: str, board: str = "", shape: str = "", runtime: str = "", *, adopt: bool = False, **limits: Any
    ) -> ABRequest:
        source, live_runtime = live_or_chosen_shape(read_box().live, board, shape)
        names = [name.strip() for name in arms.split(",") if name.strip()]
        return cls(plan_trial(source, names, runtime or live_runtime, **limits), adopt)

    def waiving(self, checks: Sequence[str], reason: str, approver: str = "") -> ABRequest:
        known = waivable_checks(self.trial, self.trial.releases.values())
        self.waivers = read_waivers(checks, reason, approver or operator(), known)
        return self


@dataclass
class Compared(Judgement, Recorded):
    rounds: int
    arms: dict[str, dict[str, Any]]
    samples: Path
    adoption: Rollout | None = None

    def text(self) -> str:
        return "\n".join([gains_table(self), super().text(), *([self.adoption.text()] if self.adoption else [])])


def waivable_checks(trial: ABTrial, releases: Iterable[Release]) -> list[str]:
    """List the checks that any of these releases gets as an arm of the trial."""
    names = ["budget", RESTORABLE, *(f"{trial.lane}.{name}" for name in reply_check_names(trial.work))]
    for release in releases:
        names += [*check_names(release), *Readiness.of(release, release.lanes).pending, *node_check_names(release)]
    return list(dict.fromkeys(names))


def confirm_downtime(request: ABRequest, session: BoxSession) -> tuple[ABProgress, PastTimings, str]:
    """Check every arm's preflight, show the plan, and ask. Return the saved progress, the timings and that plan."""
    trial, box = request.trial, session.box
    for arm, release in trial.releases.items():
        preflight.require_all(release, trial.sources[arm].copied_files, box)
        if request.adopt:
            plan_edit(trial.source, arm)
    if trial.settings.max_accuracy_loss:
        require_tool(trial.settings.accuracy_args)
    progress, past = load_progress(trial), PastTimings(trial, box)
    costs, unchecked = past.costs(), sum(not found.accepted for found in progress.arms.values())

    def downtime_s(rounds: int) -> float:
        more = max(min(rounds, trial.rule.rounds) - progress.rounds, 0)
        return costs.rounds_s(more, len(trial.releases), unchecked) + (costs.restore_s or 0)

    if (least_s := downtime_s(LEAST_ROUNDS)) > trial.max_hours * 3600:
        raise BadInput(
            f"By earlier runs, the {LEAST_ROUNDS} rounds that a decision needs take {clock(least_s)}, and the limit is "
            f"{clock(trial.max_hours * 3600)}. Raise --max-hours, or lower --depth."
        )
    least, most = clock(downtime_s(BALANCED_ROUNDS)), clock(downtime_s(trial.rule.rounds))
    span = f"about {least} by earlier runs" if least == most else f"{least} to {most} by earlier runs"
    if costs.unknown:
        span = f"not known yet, since no earlier run here has timed {' or '.join(costs.unknown)}"
    lines = [
        f"A/B of {trial.source.name}, lane {trial.lane}: "
        + ", ".join(f"{arm} ({release.hash})" for arm, release in trial.releases.items()),
        str(trial),
    ]
    lines += [f"Resuming after round {progress.rounds}."] if progress.path.exists() else []
    if trial.rule.rounds < LEAST_ROUNDS:
        lines.append(f"Warning: with fewer than {LEAST_ROUNDS} rounds, no arm can be adopted.")
    handovers = plan_handovers(trial, box, trial.releases)
    if refusal := next((handover.refusal for handover in handovers.values() if handover.refusal), None):
        raise BadInput(f"An arm does not fit beside the live lane: {refusal}.")
    is_beside = box.live is not None and not any(handover.replaced for handover in handovers.values())
    lines += [who_is_down(handovers, box.live)] if box.live else []
    lines += [f"{'Time' if is_beside else 'Downtime'}: {span}. It ends within {clock(trial.max_hours * 3600)}."]
    say(summary := "\n".join(lines))
    if any(seen.running for seen in box.observed):
        session.confirm("The arms share the board with users. Continue?" if is_beside else "Continue?")
    return progress, past, summary


def plan_handovers(trial: ABTrial, box: Box, arms: Iterable[str]) -> dict[str, Handover]:
    releases = {arm: trial.releases[arm].with_awake([trial.lane]) for arm in arms}
    return {arm: plan_handover(new, box, plan_changes(new, box.observed, box.live)) for arm, new in releases.items()}


def who_is_down(handovers: dict[str, Handover], live: Release | None = None) -> str:
    asleep = ", ".join(live.on_demand) if live else ""
    return _who_stops(handovers) + (f" But no lane on demand is woken until the end: {asleep}." if asleep else "")


def _who_stops(handovers: dict[str, Handover]) -> str:
    replaced = {lane: f"for {arm}, {why}" for arm, found in handovers.items() for lane, why in found.replaced.items()}
    if not replaced:
        return (
            "Every lane goes on serving, since each arm fits beside them. A window with users' requests is discarded."
        )
    return " ".join([*(f"{lane} stops serving: {why}." for lane, why in replaced.items()), "Other lanes go on."])
