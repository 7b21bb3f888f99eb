"""What an A/B is asked to do, and the result that it reports."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.ab.measurement import reply_check_names
from seatrial.ab.rule import Judgement
from seatrial.ab.summary import gains_table
from seatrial.ab.trial import ABTrial, plan_trial
from seatrial.base.waivers import Waiver, read_waivers
from seatrial.box.live import read_box
from seatrial.box.lock import operator
from seatrial.checks.acceptance import check_names
from seatrial.checks.readiness import Readiness
from seatrial.checks.worker_checks import node_check_names
from seatrial.evidence.writer import Recorded
from seatrial.render.shapefile import live_or_chosen_shape
from seatrial.rollout.request import RESTORABLE, Rollout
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
