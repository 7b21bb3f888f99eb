"""What a tuning run has found so far. It is saved around each trial, so that the same command resumes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from seatrial.ab.progress import ArmProgress, SavedProgress
from seatrial.tune.space import Point

TrialState = Literal["passed", "cut short", "failed", "inconclusive", "ruled out"]


@dataclass(frozen=True)
class TuneTrial:
    number: int  # 0 for the lane as it is written
    settings: dict[str, Any]
    point: Point | None  # None if the lane as it is written is not in the space
    state: TrialState
    reason: str = ""
    metrics: dict[str, float] = field(default_factory=dict)  # the mean of each
    latency_ms: float | None = None  # of a whole request under load: the median
    scores: list[float] = field(default_factory=list)  # each measurement's mean logarithm of the deciding metrics
    seconds: float = 0


@dataclass(frozen=True)
class TuneRecord:
    """What a tuning run adds to its evidence, under `tune`. Its A/B adds what any A/B does."""

    lane: str
    deciding: list[str]
    combinations: int
    trials: list[TuneTrial]
    best: int | None = None  # that trial's number


class TuneProgress(SavedProgress):
    FOLDER = "tune"
    trials: list[TuneTrial] = Field(default_factory=list)
    incumbent: ArmProgress | None = None  # what each trial's answers are compared with
    starts: int = 0  # of the next trial. One that the run did not survive has been started already
    searched_for: int = 0  # the `max_trials` at which the search ended

    @property
    def boots(self) -> int:
        """Count the trials of the space that were booted."""
        return sum(trial.point is not None and trial.state != "ruled out" for trial in self.trials)

    def is_searched(self, max_trials: int) -> bool:
        return self.searched_for >= max_trials
