"""How long an A/B keeps the box from serving, as estimated from earlier runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from seatrial.ab.answers import KL_SHARE
from seatrial.ab.trial import REPEATS, ABTrial, identity_of
from seatrial.base import paths
from seatrial.base.tables import clock
from seatrial.box.live import Box
from seatrial.evidence.reader import order_of, read_records
from seatrial.evidence.record import Step
from seatrial.history import load_records
from seatrial.spec.release import Release

Record = Mapping[str, Any]

MARGIN = 1.5  # on the time that is held back for the restore
PROOF_S = 3
COMPARED_TOKENS = 4000  # in the prompts of `logprobs`, which an arm's checks have and a rollout's checks lack


@dataclass(frozen=True)
class Costs:
    """The seconds that each part takes. None where nothing has been timed yet."""

    switch_s: float | None  # from one arm to another
    checks_s: float | None  # of one arm, once
    measure_s: float | None  # of one arm, each round
    restore_s: float | None

    def rounds_s(self, rounds: int, arms: int, unchecked: int) -> float:
        """Sum the known costs of some rounds. Each starts on the arm that the last ended on, which saves a boot."""
        round_s = (arms - 1) * (self.switch_s or 0) + arms * (self.measure_s or 0)
        return rounds * round_s + unchecked * (self.checks_s or 0)

    @property
    def unknown(self) -> list[str]:
        names = {"a boot": self.switch_s, "the checks": self.checks_s, "a round": self.measure_s}
        return [name for name, seconds in names.items() if seconds is None]

    def span(self, least_s: float, most_s: float) -> str:
        """Put an estimate that was made from these costs in words."""
        if self.unknown:
            return f"not known yet, since no earlier run here has timed {' or '.join(self.unknown)}"
        least, most = clock(least_s), clock(most_s)
        return f"about {least} by earlier runs" if least == most else f"{least} to {most} by earlier runs"


@dataclass(frozen=True)
class TimedRun:
    """The part of a run's record that the estimate uses."""

    shape: str
    steps: list[Step]
    figures: list[tuple[str, Record]]  # of each check, with its name
    work: Record | None  # the workload, if the run was an A/B

    @classmethod
    def from_json(cls, record: Record) -> TimedRun:
        figures = [(check["name"], check["figures"]) for check in record["checks"]]
        return cls(record["shape"], list(map(Step.from_json, record["steps"])), figures, record.get("work"))


class PastTimings:
    """Earlier runs on this board, for the estimate. An A/B that was cut short counts up to its last round."""

    def __init__(self, trial: ABTrial, box: Box) -> None:
        self._trial, self._live, self._runs, board = trial, box.live, [], trial.source.shape.board
        records = [record for record in read_records(paths.evidence())[0].values() if record["board"] == board]
        for record in sorted(records, key=order_of):
            run = TimedRun.from_json(record)
            rounds = [index for index, step in enumerate(run.steps) if step.action == "round"]
            if record["verdict"] == "pass" or rounds:
                self._runs.append(run if record["verdict"] == "pass" else replace(run, steps=run.steps[: rounds[-1]]))
        self._history = [row for row in load_records(paths.evidence() / "history.jsonl") if row.get("board") == board]

    def costs(self, *now: TimedRun | Record) -> Costs:
        return estimate(self._trial, self._live, [*self._runs, *now], self._history)

    def costs_after(self, steps: list[Step]) -> Costs:
        """Estimate with the steps that the run in progress has timed."""
        return self.costs(TimedRun(self._trial.source.name, steps, [], asdict(self._trial.work)))


def estimate(
    trial: ABTrial, live: Release | None, records: Iterable[TimedRun | Record], history: Iterable[Record]
) -> Costs:
    """Estimate each step's time from the newest record that has it. Pass the run in progress last."""
    steps: dict[tuple[str, str, str], float] = {}  # by shape, action and service
    untimed_tokens, work = COMPARED_TOKENS, identity_of(asdict(trial.work))
    cells = [
        cell
        for row in history
        if row.get("model") == trial.source.shape.lanes[trial.lane].model_id and isinstance(row.get("cells"), list)
        for cell in row["cells"]
    ]
    for run in (record if isinstance(record, TimedRun) else TimedRun.from_json(record) for record in records):
        timed: dict[tuple[str, str], list[float]] = {}
        for step in run.steps:
            if step.seconds is not None and (step.action != "round" or identity_of(run.work) == work):
                service = step.subject if step.action in ("stop", "boot") else ""
                timed.setdefault((step.action, service), []).append(step.seconds)
        steps |= {(run.shape, *key): fmean(seconds) for key, seconds in timed.items()}
        if run.shape == trial.source.name:
            if ("accept", "") in timed:
                untimed_tokens = 0 if run.work else COMPARED_TOKENS
            cells += [figures for name, figures in run.figures if name.startswith(f"{trial.lane}.")]

    def boot_s(release: Release, after: Release) -> float | None:
        names = [name for name, service in release.services.items() if service != after.services.get(name)]
        if any((release.name, "boot", name) not in steps for name in names if name in release.lanes):
            return None
        return sum(steps.get((release.name, verb, name), 0) for name in names for verb in ("stop", "boot"))

    first, second, *_ = trial.releases.values()
    checking = ["accept", *(["accuracy"] if trial.settings.max_accuracy_loss else [])]
    checking += ["questions"] if trial.questions else []
    checks_s = [steps.get((first.name, action, "")) for action in checking]
    restores = [boot_s(live, release) if live else 0 for release in trial.releases.values()]
    cells = [cell for cell in cells if isinstance(cell, dict)]
    near = _nearest_needle(cells, trial.work.depth)
    comparing_s = untimed_tokens * near["ttft_s"] / near["prompt_tokens"] if near else 0
    if trial.settings.max_kl is None:
        comparing_s = min(comparing_s, KL_SHARE * sum(filter(None, [boot_s(second, first), *checks_s])))
    from_speeds = _from_speeds(trial, near, cells) if near and not trial.traffic else None
    return Costs(
        switch_s=boot_s(second, first),
        checks_s=None if None in checks_s else sum(filter(None, checks_s)) + comparing_s,
        measure_s=steps.get((first.name, "round", "")) or from_speeds,
        restore_s=None if None in restores else max(seconds or 0 for seconds in restores),
    )


def _nearest_needle(cells: list[Record], depth: int) -> Record | None:
    keys = ("prompt_tokens", "ttft_s", "decode_tps")
    needles = [cell for cell in cells if all(isinstance(cell.get(key), int | float) and cell[key] > 0 for key in keys)]
    return min(reversed(needles), key=lambda cell: abs(math.log(cell["prompt_tokens"] / depth)), default=None)


def _from_speeds(trial: ABTrial, near: Record, cells: list[Record]) -> float:
    """Estimate a round from a needle's speeds, as if requests ran one at a time and prefill were linear."""
    work = trial.work
    prompts = work.depth + (work.load_requests + work.concurrency) * work.prompt_tokens
    replies = (1 + REPEATS + work.load_requests) * work.gen_tokens
    agentic = [cell["agentic_wall_s"] for cell in cells if work.sessions and cell.get("agentic_wall_s")]
    return float(prompts * near["ttft_s"] / near["prompt_tokens"] + replies / near["decode_tps"] + sum(agentic[-1:]))


def held_back_s(costs: Costs, trial: ABTrial, adopt: bool) -> float:
    """Return the time to reserve for the restore, and for a failed adoption before it."""
    worst_boot_s = min(trial.source.shape.lanes[trial.lane].boot_timeout_s, trial.max_hours * 3600 / 4)
    restore_s = worst_boot_s if costs.restore_s is None else costs.restore_s * MARGIN + PROOF_S
    return restore_s + (costs.switch_s or 0) + (costs.checks_s or 0) if adopt else restore_s
