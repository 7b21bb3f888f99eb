"""A tuning run in words: its plan, each trial, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any

from seatrial.ab.downtime import Costs
from seatrial.ab.rule import BALANCED_ROUNDS, Challenger, Decision, Judgement
from seatrial.ab.summary import gains_table, levels_line
from seatrial.base.tables import clock, table
from seatrial.evidence.writer import Recorded
from seatrial.rollout.request import Rollout
from seatrial.tune.progress import TuneProgress, TuneTrial
from seatrial.tune.request import TuneRequest
from seatrial.tune.space import shown_settings
from seatrial.tune.trial_runner import MEASUREMENTS

SHOWN_RULED_OUT = 10


@dataclass
class Tuned(Recorded):
    decision: Decision
    winner: str | None
    best: dict[str, Any] | None  # the best trial's value for each key of the space
    trials: list[TuneTrial]
    incumbent: TuneTrial | None
    challengers: dict[str, Challenger] = field(default_factory=dict)  # the best trial in the A/B, if there was one
    rounds: int = 0
    adoption: Rollout | None = None

    def text(self) -> str:
        outside = [self.incumbent] if self.incumbent and self.incumbent.point is None else []
        parts = [trials_table([*outside, *self.trials])] if outside or self.trials else []
        parts += [gains_table(Judgement(self.decision, None, None, self.challengers))] if self.challengers else []
        parts += [super().text(), *([self.adoption.text()] if self.adoption else [])]
        return "\n".join(parts)


def plan_text(request: TuneRequest, progress: TuneProgress, costs: Costs, *, is_live: bool) -> str:
    ab, limits, space = request.base_trial, request.settings, request.space
    most = min(limits.max_trials, space.count)
    boots = 0 if progress.is_searched(limits.max_trials) else max(most - progress.boots, 0)
    boots += not progress.trials and request.incumbent_point is None
    least_s = costs.rounds_s(BALANCED_ROUNDS, 2, 2) + boots * trial_s(costs, 1) + (costs.restore_s or 0)
    most_s = costs.rounds_s(ab.rule.rounds, 2, 2) + boots * trial_s(costs) + (costs.restore_s or 0)
    limit_s = limits.max_hours * 3600
    span = costs.span(min(least_s, limit_s), min(most_s, limit_s))
    lines = [
        f"Tuning {request.source.name}, lane {request.lane}: up to {most} of {space.count:,} combinations, for "
        f"{' and '.join(ab.rule.deciding)}. The best one then meets the lane as it is, in a fresh A/B.",
        *(f"  {shown_settings({key: values})}" for key, values in space.values.items()),
        str(ab),
        *([f"Resuming after {len(progress.trials)} trials."] if progress.trials else []),
        *(["Warning: tune.max_hours may end the search early."] if least_s > limit_s else []),
        *([f"{request.lane} stops serving, and so does any lane on demand. Other lanes go on."] if is_live else []),
        f"Downtime: {span}. It ends within {clock(limit_s)}.",
    ]
    return "\n".join(lines)


def trial_s(costs: Costs, measurements: int = MEASUREMENTS) -> float:
    """Estimate a trial's time. One that ends after its first measurement has no checks."""
    return (costs.switch_s or 0) + measurements * (costs.measure_s or 0) + (measurements > 1) * (costs.checks_s or 0)


def trial_line(trial: TuneTrial) -> str:
    state = f"{trial.state}: {trial.reason}" if trial.reason else trial.state
    return f"{state}; {levels_line(trial.metrics)}" if trial.metrics else state


def trials_table(trials: Sequence[TuneTrial]) -> str:
    ruled_out = [trial for trial in trials if trial.state == "ruled out"]
    listed = [trial for trial in trials if trial not in ruled_out[SHOWN_RULED_OUT:]]
    keys = list(dict.fromkeys(key for trial in listed for key in trial.settings))
    metrics = list(dict.fromkeys(name for trial in listed for name in trial.metrics))
    rows = [
        [
            trial.number or "as it is",
            *(str(trial.settings.get(key, "-")) for key in keys),
            trial.state,
            *(trial.metrics.get(name, "") for name in metrics),
        ]
        for trial in listed
    ]
    faults = [trial for trial in listed if trial.state not in ("passed", "cut short")]
    lines = [f"Trial {trial.number}: {shorten(trial.reason, 400)}" for trial in faults]
    lines += [f"{len(trials) - len(listed)} more were ruled out."] if len(listed) < len(trials) else []
    return "\n".join([table(["trial", *keys, "state", *metrics], rows), *lines])
