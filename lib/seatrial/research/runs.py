"""A run of the loop: one branch, and the ledger of every experiment on it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from seatrial.base.errors import BadInput, first_problem
from seatrial.base.files import read_text, write_whole
from seatrial.history import append_record, load_records
from seatrial.ledger import Status
from seatrial.research.repository import Repository
from seatrial.research.settings import Setup

BRANCH, PARKED = "ar/", "ar/parked/"
EXPORTS = "research/runs"
HEADER, LEDGER = "run.json", "ledger.jsonl"


class Header(BaseModel):
    version: Literal[1] = 1
    tag: str
    board: str
    base: str  # the commit whose harness judges the whole run
    setup: Setup


class Experiment(BaseModel):
    version: Literal[1] = 1
    number: int
    date: str
    status: Status
    reason: str
    hypothesis: str
    author: str
    sources: list[str] = Field(default_factory=list)
    commit: str
    against: str | None = None  # the best commit at the time
    stacked: list[str] = Field(default_factory=list)
    correctness: bool
    geomean: float | None = None
    per_L: dict[str, float] = Field(default_factory=dict)
    ref_us: dict[str, float] = Field(default_factory=dict)
    rel: dict[str, float] = Field(default_factory=dict)
    sweeps: list[dict[str, Any]] = Field(default_factory=list)


@dataclass
class ResearchRun:
    folder: Path
    header: Header
    rows: list[Experiment]

    @classmethod
    def load(cls, folder: Path) -> ResearchRun:
        try:
            header = Header.model_validate_json(read_text(folder / HEADER, 1))
            return cls(folder, header, [Experiment.model_validate(row) for row in load_records(folder / LEDGER)])
        except ValidationError as error:
            raise BadInput(f"{folder}: damaged, or from a newer Seatrial ({first_problem(error, HEADER)}).") from None

    @classmethod
    def find(cls, repository: Repository, tag: str = "") -> ResearchRun:
        """Load the run with this tag, or else that of the branch that is checked out."""
        name = tag or repository.branch.removeprefix(BRANCH)
        folder = folder_of(repository, name)
        if not ((tag or repository.branch.startswith(BRANCH)) and (folder / HEADER).exists()):
            tags = ", ".join(path.parent.name for path in sorted(folder_of(repository, "").glob(f"*/{HEADER}")))
            raise BadInput(
                f"No run is on {name!r}. Start one with research.init" + (f", or use one of: {tags}." if tags else ".")
            )
        return cls.load(folder)

    @property
    def best(self) -> Experiment | None:
        return next((row for row in reversed(self.rows) if row.status in ("baseline", "keep")), None)

    def append(self, row: Experiment) -> None:
        if not self.rows:
            write_whole(self.folder / HEADER, self.header.model_dump_json(indent=2) + "\n")
        append_record(self.folder / LEDGER, row.model_dump())
        self.rows.append(row)


def folder_of(repository: Repository, tag: str) -> Path:
    return repository.private_folder / "research" / tag


def run_folders(*places: Path) -> list[Path]:
    """List the runs of the repositories around these places. A run's own ledger is preferred to its export."""
    folders: dict[str, Path] = {}
    for place in places:
        with suppress(BadInput):
            repository = Repository.around(place)
            for parent in (repository.root / EXPORTS, folder_of(repository, "")):
                folders |= {path.parent.name: path.parent for path in sorted(parent.glob(f"*/{HEADER}"))}
    return list(folders.values())
