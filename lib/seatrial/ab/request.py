"""What an A/B is asked to do, confirming its downtime, and the result that it reports."""

from __future__ import annotations

from collections.abc import Sequence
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
from seatrial.box.live import read_box
from seatrial.box.state import operator
from seatrial.checks.acceptance import check_names
from seatrial.checks.readiness import Readiness
from seatrial.evidence.writer import Recorded
from seatrial.probes.accuracy_tool import require_tool
from seatrial.render.shapefile import live_or_chosen_shape
from seatrial.rollout.request import RESTORABLE, Rollout
from seatrial.rollout.session import BoxSession


@dataclass
class ABRequest:
    trial: ABTrial
    adopt: bool = False
    waivers: list[Waiver] = field(default_factory=list)

    @classmethod
    def of(
        cls, arms: str, board: str = "", shape: str = "", runtime: str = "", *, adopt: bool = False, **limits: Any
    ) -> ABRequest:
        source, live_runtime = live_or_chosen_shape(read_box().live, board, shape)
        names = [name.strip() for name in arms.split(",") if name.strip()]
        return cls(plan_trial(source, names, runtime or live_runtime, **limits), adopt)

    def waiving(self, checks: Sequence[str], reason: str, approver: str = "") -> ABRequest:
        known = [name for release in self.trial.releases.values() for name in check_names(release)]
        known += [
            name for release in self.trial.releases.values() for name in Readiness.of(release, release.lanes).pending
        ]
        known += [f"{self.trial.lane}.{name}" for name in reply_check_names(self.trial.work)]
        self.waivers = read_waivers(checks, reason, approver or operator(), ["budget", RESTORABLE, *known])
        return self


@dataclass
class Compared(Judgement, Recorded):
    rounds: int
    arms: dict[str, dict[str, Any]]
    samples: Path
    adoption: Rollout | None = None

    def text(self) -> str:
        return "\n".join([gains_table(self), super().text(), *([self.adoption.text()] if self.adoption else [])])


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
    summary = "\n".join([*lines, f"Downtime: {span}. It ends within {clock(trial.max_hours * 3600)}."])
    say(summary)
    if any(seen.running for seen in box.observed):
        session.confirm("The live release is down, or serves an arm, for that long. Continue?")
    return progress, past, summary
