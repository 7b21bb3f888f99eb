"""What an A/B has found so far. It is saved after each arm's turn, so that the same command resumes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from seatrial.ab.rule import DecisionRule, Judgement, Sample
from seatrial.ab.trial import ABTrial, Workload
from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.files import write_whole
from seatrial.base.verdict import Check, Finding, overall
from seatrial.box.sampler import Samples
from seatrial.client.logprobs import Divergence, Top
from seatrial.quality.answers import ScoredReply

Saved = TypeVar("Saved", bound="SavedProgress")


class ArmProgress(BaseModel):
    release: str
    checks: list[Check] = Field(default_factory=list)
    accepted: bool = False  # every check that is run once has been run
    kv_tokens: float | None = None
    kv_gib: float | None = None
    min_available_mib: int | None = None
    max_temp_c: float | None = None
    divergence: Divergence | None = None  # from the incumbent
    tops: list[Top] = Field(default_factory=list)
    scenarios: dict[str, float] = Field(default_factory=dict)
    texts: dict[str, str] = Field(default_factory=dict)  # the start of its latest timed reply, by the kind of work
    answers: list[ScoredReply] = Field(default_factory=list)  # to `[ab] questions`

    @property
    def fault(self) -> Check | None:
        """The check that rules the arm out."""
        verdict = overall(self.checks)
        return next((c for c in self.checks if c.verdict == verdict != "pass" and not c.waived), None)

    @property
    def acceptance(self) -> Finding:
        if self.fault:
            return Finding(self.fault.verdict, f"{self.fault.name}: {self.fault.detail}")
        return Finding("pass", "") if self.accepted else Finding("inconclusive", "not all of them were run")

    def saw(self, box: Samples) -> None:
        lows, highs = (self.min_available_mib, box.min_available_mib), (self.max_temp_c, box.max_temp_c)
        self.min_available_mib = min((mib for mib in lows if mib is not None), default=None)
        self.max_temp_c = max((degrees for degrees in highs if degrees is not None), default=None)


@dataclass
class ABRecord:
    """What an A/B adds to its evidence. A field is stored once it is set."""

    rule: DecisionRule
    work: Workload
    lane: str
    arms: dict[str, dict[str, Any]] | None = None
    measurements: list[Sample] | None = None
    judgement: Judgement | None = None
    rounds: int | None = None


class SavedProgress(BaseModel):
    """A run's progress, in a file of the home that is named by the hash of what the run does."""

    FOLDER: ClassVar[str]
    version: Literal[1] = 1
    key: str

    @property
    def path(self) -> Path:
        return paths.home() / self.FOLDER / f"{self.key}.json"

    def save(self) -> None:
        write_whole(self.path, self.model_dump_json())

    def resumed(self: Saved) -> Saved:
        """Return what an earlier run saved under this key, or else this fresh progress."""
        try:
            return self.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return self
        except ValidationError:
            raise BadInput(f"{self.path} is damaged or from a newer Seatrial. Delete it to start afresh.") from None


class ABProgress(SavedProgress):
    FOLDER = "ab"
    rounds: int = 0  # that are whole
    samples: list[Sample] = Field(default_factory=list)
    arms: dict[str, ArmProgress]

    def arm_summaries(self) -> dict[str, dict[str, Any]]:
        return {
            arm: found.model_dump(exclude={"tops", "scenarios", "answers"}) | {"gate": found.acceptance.verdict}
            for arm, found in self.arms.items()
        }


def load_progress(trial: ABTrial) -> ABProgress:
    arms = {arm: ArmProgress(release=release.hash) for arm, release in trial.releases.items()}
    fresh = ABProgress(key=trial.key, arms=arms)
    saved = fresh.resumed()
    # Half a round is dropped: a pair must be measured back to back, or it would carry the drift between two runs.
    saved.samples = [sample for sample in saved.samples if sample.round <= saved.rounds]
    # A check that could not be run is run again. So is one that was waived, since this run may have no such waiver.
    for arm, found in saved.arms.items():
        if found.acceptance.verdict == "inconclusive" or any(check.waived for check in found.checks):
            saved.arms[arm] = fresh.arms[arm]
    return saved
