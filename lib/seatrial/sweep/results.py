"""A sweep's results that were measured elsewhere, such as by research/measure_gpu.py."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError, model_validator

from seatrial.base.errors import BadInput
from seatrial.base.files import read_json
from seatrial.base.verdict import Check, passes_if
from seatrial.spec.shape import Name
from seatrial.sweep.plan import Sweep

MAX_MIB = 64
Positive = Annotated[float, Field(gt=0)]


class StrictNumbers(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class ReportedCheck(BaseModel):
    name: str
    is_met: bool
    detail: str

    def as_check(self) -> Check:
        return Check(self.name, passes_if(self.is_met), self.detail)


class ReportedCell(StrictNumbers):
    L: int
    kernel: str
    bytes: int | None
    error: float | None


class WorkerOutput(StrictNumbers):
    copy_gb_s: Positive
    skipped: dict[str, str]
    cells: list[ReportedCell]
    samples: list[tuple[int, str, Positive]]
    versions: dict[str, str]


class VariantResults(BaseModel):
    variant: Name | Literal[""]
    found: WorkerOutput
    checks: list[ReportedCheck]


class SweepResults(BaseModel):
    format: Literal["seatrial.sweep_results"]
    version: Literal[1]
    name: Name
    measured_at: AwareDatetime
    source_hash: str  # of the kernels that were timed
    sweep: Sweep
    checks: list[ReportedCheck]  # they hold for every run
    runs: list[VariantResults] = Field(min_length=1, max_length=100)

    @model_validator(mode="after")
    def _is_whole(self) -> "SweepResults":
        needed = {(length, kernel) for length in self.sweep.lengths for kernel in ("reference", "candidate")}
        for run in self.runs:
            cells = {(cell.L, cell.kernel) for cell in run.found.cells}
            counts = Counter((length, kernel) for length, kernel, _ in run.found.samples)
            is_sampled = counts == dict.fromkeys(cells, self.sweep.repeats)
            is_asked_for = {length for length, _ in cells} <= set(self.sweep.lengths)
            if not (needed <= cells and is_sampled and is_asked_for and "device" in run.found.versions):
                raise ValueError("its samples are not those that its sweep asks for")
            if run.variant and run.variant not in self.sweep.variants:
                raise ValueError(f"its sweep has no variant {run.variant!r}")
        return self


def read_results(path: Path) -> SweepResults:
    data: dict[str, Any] = read_json(path, MAX_MIB)
    try:
        return SweepResults.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "runs"
        raise BadInput(f"{path}: {key}: {first['msg']}. It is not a whole file of measure_gpu.py.") from None
