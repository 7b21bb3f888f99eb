"""The files in which a fleet lists what is its own: hosts.json, pods.json and services.json."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from seatrial.base.errors import NeedsPerson
from seatrial.base.files import write_whole

Model = TypeVar("Model", bound=BaseModel)


def read_ledger(model: type[Model], path: Path, risk: str) -> Model:
    """Read a ledger, which is empty if it has no file. `risk` tells the user what a damaged one means."""
    try:
        return model.model_validate_json(path.read_bytes()) if path.exists() else model()
    except ValidationError:
        raise NeedsPerson(f"{path} is damaged or from a newer Seatrial. {risk}") from None


def write_ledger(ledger: BaseModel, path: Path) -> None:
    write_whole(path, ledger.model_dump_json(indent=2))
