"""Boards: what a kind of machine offers, and which kind this machine is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from seatrial.base import paths, runner
from seatrial.base.errors import BadInput, suggest
from seatrial.base.tomlfile import Table, read_toml, validate

RuntimeName = Literal["compose", "process", "kubernetes"]
EngineName = Literal["vllm", "llamacpp"]
GpuAccess = Literal["none", "runtime", "reservation"]

DEVICE_TREE_MODEL = Path("/proc/device-tree/model")


class Board(Table):
    schema_version: Literal[1] = Field(alias="schema")
    summary: str = ""
    arch: str | None = None
    memory_gib: float | None = Field(default=None, gt=0)  # what the engine sees; unset: ask the machine
    host_used_gib: float = Field(default=0, ge=0)
    unified_memory: bool = False
    gpu_access: GpuAccess = "none"
    runtime: RuntimeName = "compose"
    default_shape: str | None = None
    device_tree: str | None = None  # recognized when the device tree's model contains this
    gpu_name: str | None = None  # or when a GPU's name in nvidia-smi does
    images: dict[EngineName, str] = Field(default_factory=dict)
    power_mode: str | None = None  # the nvpmodel mode that a very long context needs

    @property
    def has_discrete_gpus(self) -> bool:
        return self.gpu_access != "none" and not self.unified_memory

    def identity(self, name: str) -> dict[str, Any]:
        """Return what of the board goes into a shape's hash. What the built-in boards gained later stays out."""
        data = self.model_dump(exclude_defaults=True, exclude={"power_mode"})
        if name.lower() in ("orin", "thor", "spark"):
            data.get("images", {}).pop("llamacpp", None)  # a lane's own hash covers its image
        return data


@dataclass(frozen=True)
class Machine:
    device_tree: str = ""
    gpus: tuple[str, ...] = ()

    def describe(self) -> str:
        return self.device_tree or ", ".join(self.gpus) or "no NVIDIA GPU found"


def built_in_boards() -> dict[str, Path]:
    return {path.stem: path for path in sorted(paths.packaged("shapes/boards").glob("*.toml"))}


def load_board(name_or_path: str, folder: Path = Path()) -> Board:
    built_in = built_in_boards()
    path = built_in.get(name_or_path.lower()) or folder / paths.expand(name_or_path)
    if not path.is_file():
        raise BadInput(f"No board is named {name_or_path!r}. {suggest(name_or_path, built_in)}")
    return validate(Board, read_toml(path), path)


def read_machine() -> Machine:
    model = DEVICE_TREE_MODEL.read_text().strip("\0\n") if DEVICE_TREE_MODEL.exists() else ""
    names = runner.attempt(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]) or ""
    return Machine(model, tuple(name.strip() for name in names.splitlines() if name.strip()))


def is_this_machine(board: Board) -> bool:
    return board.gpu_access == "none" or can_act_as(read_machine(), board)


def can_act_as(machine: Machine, board: Board) -> bool:
    if board.gpu_access == "none":
        return True
    if board.device_tree or board.gpu_name:
        return bool(
            (board.device_tree and board.device_tree in machine.device_tree)
            or (board.gpu_name and any(board.gpu_name in gpu for gpu in machine.gpus))
        )
    integrated = "Jetson" in machine.device_tree or any("GB10" in gpu for gpu in machine.gpus)
    return integrated if board.unified_memory else bool(machine.gpus) and not integrated


def detect_board(machine: Machine) -> str:
    gpu_boards = (name for name in built_in_boards() if name != "cpu")
    return next((name for name in gpu_boards if can_act_as(machine, load_board(name))), "cpu")
