"""research/research.toml: what may be edited on each board, and how it is checked and timed."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from seatrial.base.errors import BadInput, suggest
from seatrial.base.tomlfile import Table, read_toml, validate

FILE = "research/research.toml"


class Setup(Table):
    """Paths start at the repository's root."""

    boards: list[str] = Field(min_length=1)
    editable: list[str] = Field(min_length=1)
    program: str
    sweep: str
    check: list[str] = Field(default_factory=list)
    check_timeout_s: float = Field(default=1800, gt=0)
    min_gain: float = Field(default=0.02, ge=0, lt=1)
    noise: float = Field(default=0.03, ge=0, lt=1)


class ResearchSettings(Table):
    schema_version: Literal[1] = Field(alias="schema")
    agent: list[str] = Field(default_factory=list)
    setups: list[Setup] = Field(min_length=1)


def load_settings(root: Path) -> ResearchSettings:
    return validate(ResearchSettings, read_toml(root / FILE), root / FILE)


def setup_for(root: Path, board: str) -> Setup:
    setups = load_settings(root).setups
    if (setup := next((candidate for candidate in setups if board in candidate.boards), None)) is None:
        known = suggest(board, [name for other in setups for name in other.boards])
        raise BadInput(f"{root / FILE}: setups: none is for the board {board!r}. {known}")
    for name in (*setup.editable, setup.program, setup.sweep):
        if not (root / name).exists():
            raise BadInput(f"{root / FILE}: setups: {name} does not exist. Paths start at the repository's root.")
    return setup
