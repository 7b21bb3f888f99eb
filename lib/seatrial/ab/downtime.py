"""How long an A/B keeps the box from serving: an estimate from earlier runs, and a deadline that holds anyway."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from seatrial.ab.trial import LOAD_REQUESTS, REPEATS, Trial
from seatrial.spec.release import Release

Record = Mapping[str, Any]

MARGIN = 1.5  # on the time that is held back for the restore
PROOF_S = 3
COMPARED_TOKENS = 4000  # in the prompts of `logprobs`, which an arm's gates have and a rollout's checks lack


@dataclass(frozen=True)
class Costs:
    """Seconds. None where nothing has been timed yet."""

    switch_s: float | None  # from one arm to another
    gates_s: float | None  # of one arm, once
    measure_s: float | None  # of one arm, each round
    restore_s: float | None

    def rounds_s(self, rounds: int, arms: int, ungated: int) -> float:
        """Of what is known. A round starts on the arm that the last one ended on, which saves a boot."""
        switches = rounds * (arms - 1)
        return switches * (self.switch_s or 0) + ungated * (self.gates_s or 0) + rounds * arms * (self.measure_s or 0)

    @property
    def unknown(self) -> list[str]:
        names = {"a boot": self.switch_s, "the gates": self.gates_s, "a round": self.measure_s}
        return [name for name, seconds in names.items() if seconds is None]


def estimate(trial: Trial, live: Release | None, records: Iterable[Record], history: Iterable[Record]) -> Costs:
    """Each step costs what it did in the newest record that has it. Pass the run in progress last."""
    steps: dict[tuple[str, str], float] = {}
    untimed_tokens = COMPARED_TOKENS
    cells = [
        cell
        for row in history
        if row.get("model") == trial.source.shape.lanes[trial.lane].model_id and isinstance(row.get("cells"), list)
        for cell in row["cells"]
    ]
    for record in records:
        timed: dict[str, list[float]] = {}
        for step in record["steps"]:
            name = step["name"].split()[0] if step["name"].startswith(("accept", "accuracy", "round")) else step["name"]
            if step["seconds"] is not None and (name != "round" or record["work"] == asdict(trial.work)):
                timed.setdefault(name, []).append(step["seconds"])
        steps |= {(record["shape"], name): fmean(seconds) for name, seconds in timed.items()}
        if record["shape"] == trial.source.name:
            if "accept" in timed:
                untimed_tokens = 0 if "work" in record else COMPARED_TOKENS
            cells += [check["figures"] for check in record["checks"] if check["name"].startswith(f"{trial.lane}.")]

    def boot_s(release: Release, after: Release) -> float | None:
        names = [name for name, each in release.services.items() if each != after.services.get(name)]
        if any((release.name, f"boot {name}") not in steps for name in names if name in release.lanes):
            return None
        return sum(steps.get((release.name, f"{verb} {name}"), 0) for name in names for verb in ("stop", "boot"))

    first, second, *_ = trial.releases.values()
    gates = ["accept", *(["accuracy"] if trial.settings.max_accuracy_loss else [])]
    gates_s = [steps.get((first.name, name)) for name in gates]
    restores = [boot_s(live, each) if live else 0 for each in trial.releases.values()]
    cells = [cell for cell in cells if isinstance(cell, dict)]
    near = _nearest_needle(cells, trial.work.depth)
    comparing_s = untimed_tokens * near["ttft_s"] / near["prompt_tokens"] if near else 0
    return Costs(
        switch_s=boot_s(second, first),
        gates_s=None if None in gates_s else sum(filter(None, gates_s)) + comparing_s,
        measure_s=steps.get((first.name, "round")) or (_from_speeds(trial, near, cells) if near else None),
        restore_s=None if None in restores else max(each or 0 for each in restores),
    )


def _nearest_needle(cells: list[Record], depth: int) -> Record | None:
    keys = ("prompt_tokens", "ttft_s", "decode_tps")
    needles = [cell for cell in cells if all(isinstance(cell.get(key), int | float) and cell[key] > 0 for key in keys)]
    return min(reversed(needles), key=lambda cell: abs(math.log(cell["prompt_tokens"] / depth)), default=None)


def _from_speeds(trial: Trial, near: Record, cells: list[Record]) -> float:
    """From a needle, as if requests took turns and prefill were linear."""
    work = trial.work
    prompts = work.depth + work.concurrency * (LOAD_REQUESTS + 1) * work.prompt_tokens
    replies = (1 + REPEATS + work.concurrency * LOAD_REQUESTS) * work.gen_tokens
    agentic = [cell["agentic_wall_s"] for cell in cells if work.sessions and cell.get("agentic_wall_s")]
    return float(prompts * near["ttft_s"] / near["prompt_tokens"] + replies / near["decode_tps"] + sum(agentic[-1:]))


def held_back_s(costs: Costs, trial: Trial, adopt: bool) -> float:
    """For the restore, and for an adoption before it that fails."""
    worst_boot_s = min(trial.source.shape.lanes[trial.lane].boot_timeout_s, trial.max_hours * 3600 / 4)
    restore_s = worst_boot_s if costs.restore_s is None else costs.restore_s * MARGIN + PROOF_S
    return restore_s + adopt * ((costs.switch_s or 0) + (costs.gates_s or 0))


class Deadline:
    """When the time is up it interrupts the main thread, as Ctrl-C would: one prefill can outlast any plan."""

    def __init__(self, allowed_s: float) -> None:
        self.has_struck = False
        self._allowed_s, self._began = allowed_s, time.monotonic()
        self._held_back_s = 0.0
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Deadline:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return self._allowed_s - self._held_back_s - self.spent_s

    def hold_back(self, seconds: float) -> None:
        self.__exit__()
        self._held_back_s = seconds
        self._timer = threading.Timer(max(self.left_s, 0), self._strike)
        self._timer.daemon = True
        self._timer.start()

    def _strike(self) -> None:
        self.has_struck = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
