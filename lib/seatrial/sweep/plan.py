"""A sweep file. docs/research.md describes each key."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from seatrial.base import paths
from seatrial.base.errors import BadInput, BadKey, suggest
from seatrial.base.tomlfile import Table, read_toml, validate
from seatrial.spec.key_types import Name

Timer = Literal["ncu", "cuda-events", "wall"]


class Sweep(Table):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    timer: Timer
    lengths: list[Annotated[int, Field(gt=0)]] = Field(min_length=1, max_length=100)
    candidate: str
    reference: str
    others: dict[Name, str] = Field(default_factory=dict, max_length=20)
    params: dict[str, JsonValue] = Field(default_factory=dict)
    variants: dict[Name, dict[str, JsonValue]] = Field(default_factory=dict, max_length=20)  # laid over `params`
    repeats: int = Field(default=30, ge=3, le=10_000)
    tolerance: float | None = Field(default=None, ge=0)
    timeout_s: float = Field(default=3600, gt=0)
    python: str | None = None
    clock_control: Literal["none", "base"] = "none"
    cache_control: Literal["all", "none"] = "all"

    @property
    def kernels(self) -> dict[str, str]:
        return {"reference": self.reference, "candidate": self.candidate, **self.others}

    def varied(self, variant: str) -> Sweep:
        if variant and variant not in self.variants:
            raise BadInput(f"--variant: the sweep has no variant {variant!r}. {suggest(variant, self.variants)}")
        return self.model_copy(update={"params": self.params | self.variants.get(variant, {})})

    def worker_argv(self, folder: Path, out: Path) -> list[str]:
        python = self.python or sys.executable
        return [
            str(folder / paths.expand(python)) if "/" in python else python,
            str(paths.packaged("sweep/worker.py")),
            f"--timer={self.timer}",
            f"--lengths={','.join(map(str, self.lengths))}",
            f"--repeats={self.repeats}",
            f"--params={json.dumps(self.params)}",
            f"--out={out}",
            *([] if self.tolerance is None else ["--compare"]),
            *(f"--optional={name}" for name in self.others),
            *(f"{name}={folder / paths.expand(kernel)}" for name, kernel in self.kernels.items()),
        ]

    def mistakes(self) -> Iterator[BadKey]:
        if len(set(self.lengths)) < len(self.lengths):
            yield BadKey("lengths", "a length is given twice. Keep one.")
        for taken in sorted(self.others.keys() & {"reference", "candidate"}):
            yield BadKey(f"others.{taken}", "that name is taken. Rename it.")


def load_sweep(path: Path, timer: str = "") -> Sweep:
    sweep = validate(Sweep, read_toml(path) | ({"timer": timer} if timer else {}), path)
    for name, kernel in sweep.kernels.items():
        file, _, function = kernel.rpartition(":")
        if not (function.isidentifier() and (path.parent / paths.expand(file)).is_file()):
            raise BadInput(f"{path}: {name}: {kernel!r} is not FILE.py:FUNCTION of a file that exists. Fix it.")
    return sweep
