"""What an adapt run is asked to do, and the result that it reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seatrial.evidence.writer import Recorded

TRAIN_MODULES = ("torch", "transformers", "peft", "accelerate")
REGRESSION_MARGIN = 0.15  # nats a token


@dataclass(frozen=True)
class TrainSettings:
    """The settings that change what is learnt."""

    rank: int = 8
    alpha: int = 0
    lr: float = 2e-4
    epochs: float = 2.0
    batch_size: int = 4
    max_tokens: int = 1024
    seed: int = 0
    qlora: bool = False


@dataclass(frozen=True)
class AdaptRequest:
    corpus: Sequence[str]
    board: str = ""
    shape: str = ""
    lane: str = ""
    base: str = ""
    out: str = ""
    probes: str = ""
    regression: str = ""
    rank: int = TrainSettings.rank
    lr: float = TrainSettings.lr
    epochs: float = TrainSettings.epochs
    qlora: bool = False
    prompt_column: str = ""
    answer_column: str = ""
    margin: float = REGRESSION_MARGIN
    batch_size: int = TrainSettings.batch_size
    max_tokens: int = TrainSettings.max_tokens
    seed: int = TrainSettings.seed
    mix: str = ""

    def flags(self, *names: str) -> list[str]:
        """Return the flags of those settings that are not at their default, so that a new one repeats no stage."""
        changed = [name for name in names if getattr(self, name) != getattr(AdaptRequest, name)]
        return [f"--{name.replace('_', '-')}={getattr(self, name)}" for name in changed]


@dataclass
class Adapted(Recorded):
    folder: Path
    skipped: list[str]
    hashes: dict[str, str]


@dataclass
class AdaptRecord:
    hashes: dict[str, str]  # of the base, the data, the adapter and the release, as each becomes known
    skipped: list[str] | None = None
