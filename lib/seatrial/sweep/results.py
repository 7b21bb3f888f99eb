"""A sweep's results that were measured elsewhere, such as by research/measure_gpu.py."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError, model_validator

from seatrial.base.errors import BadInput, first_problem
from seatrial.base.files import read_json
from seatrial.base.verdict import Check, Verdict
from seatrial.spec.key_types import Name
from seatrial.sweep.plan import Sweep

MAX_MIB = 64
REQUIRED_CHECKS = (
    *(f"float64.{format}" for format in ("bf16", "fp8", "e2m3")),
    *(f"target.{target}" for target in ("bandwidth", "against_fp8", "against_sdpa")),
)
Positive = Annotated[float, Field(gt=0)]


class StrictNumbers(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class ReportedCheck(BaseModel):
    name: str
    verdict: Verdict
    detail: str

    def as_check(self) -> Check:
        return Check(self.name, self.verdict, self.detail)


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
    runs: list[VariantResults] = Field(max_length=100)

    @model_validator(mode="after")
    def _is_whole(self) -> "SweepResults":
        if not self.runs:
            raise ValueError("it stopped before any timing had finished")
        for run in self.runs:
            kernels = {"reference", "candidate", *(set(self.sweep.others) - set(run.found.skipped))}
            needed = {(length, kernel) for length in self.sweep.lengths for kernel in kernels}
            cells = {(cell.L, cell.kernel) for cell in run.found.cells}
            counts = Counter((length, kernel) for length, kernel, _ in run.found.samples)
            is_sampled = counts == dict.fromkeys(cells, self.sweep.repeats)
            is_asked_for = {length for length, _ in cells} <= set(self.sweep.lengths)
            if not (needed <= cells and is_sampled and is_asked_for and "device" in run.found.versions):
                raise ValueError("its samples are not those that its sweep asks for")
            if run.variant and run.variant not in self.sweep.variants:
                raise ValueError(f"its sweep has no variant {run.variant!r}")
            if missing := set(REQUIRED_CHECKS) - {check.name for check in (*self.checks, *run.checks)}:
                raise ValueError(f"it lacks the check {min(missing)}")
        return self

    def finished_check(self) -> Check:
        """Check that every variant was timed. A run that crashed leaves a file with only the earlier ones."""
        timed = {run.variant for run in self.runs}
        if missing := [variant or "the default" for variant in ("", *self.sweep.variants) if variant not in timed]:
            return Check("finished", "inconclusive", f"it stopped before it had timed {', '.join(missing)}")
        return Check("finished", "pass", f"all {len(timed)} variants were timed")


def read_results(path: Path) -> SweepResults:
    data: dict[str, Any] = read_json(path, MAX_MIB)
    try:
        return SweepResults.model_validate(data)
    except ValidationError as error:
        problem = first_problem(error, "runs").replace(": Value error, ", ": ", 1)
        raise BadInput(f"{path}: {problem}. It is not a whole file of measure_gpu.py.") from None
