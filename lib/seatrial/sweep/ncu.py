"""Nsight Compute: its argv, and both pages of its CSV. Columns are found by header, and figures scaled by unit."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from seatrial.base import sheets
from seatrial.base.errors import BadInput, CouldNotRun, quoted
from seatrial.base.files import read_text
from seatrial.sweep.plan import Sweep

MAX_MIB = 256
DURATION = "gpu__time_duration.sum"
MARKER = "spin_kernel"  # what `torch.cuda._sleep` launches
MICROSECONDS = {"n": 1e-3, "u": 1, "\N{MICRO SIGN}": 1, "m": 1e3, "": 1e6}
UNIT = re.compile(rf"([{''.join(MICROSECONDS)}]?)s(?:ec(?:ond)?s?)?")
NO_PERMISSION, PROGRAM_FAILED = "ERR_NVGPUCTRPERM", "The application returned an error code"
FAULTS = {
    NO_PERMISSION: "ncu may not read the GPU's counters. Run it as root, give its container SYS_ADMIN, or use the "
    "timer cuda-events.",
    "No kernels were profiled": "the profile is empty. Check that the program launches a kernel, and any filter.",
}


@dataclass(frozen=True)
class Launch:
    kernel: str
    time_us: float


def argv(sweep: Sweep, log: Path) -> list[str]:
    return [
        *("ncu", "--csv", "--page=raw", "--print-units=base", f"--metrics={DURATION}", "--profile-from-start=off"),
        *(f"--clock-control={sweep.clock_control}", f"--cache-control={sweep.cache_control}", f"--log-file={log}"),
    ]


def fault(text: str) -> str | None:
    """Return ncu's error, if it had one. That invalidates the whole profile: the launches after it are missing."""
    if known := next((remedy for sign, remedy in FAULTS.items() if sign in text), None):
        return known
    error = re.search(r"^==ERROR== *(.*)", text, re.MULTILINE)
    return f"ncu failed: {error[1].strip():.300}" if error else None


def read_launches(path: Path) -> list[Launch]:
    text = read_text(path, MAX_MIB, errors="replace")  # the program's own output is in it too
    if problem := fault(text) or (None if text.strip() else FAULTS["No kernels were profiled"]):
        raise BadInput(f"{path}: {problem}")
    if "kernel name" not in text.lower():
        raise BadInput(f"{path}: it has no table of kernels. Run ncu with --csv, and save its output as UTF-8.")
    sheet = sheets.parse_sheet(path, re.sub(r"(?m)^==[A-Z]+==.*", "", text), ("id", "kernel name"))
    for line in [line for line, row in sheet.rows.items() if re.search(r"\D", row["id"])]:
        del sheet.rows[line]  # the program's last words
    timed, others = _details(sheet) if "metric value" in sheet.header else _raw(sheet)
    if not timed:
        cause = (
            f"it has no durations. Profile with --metrics {DURATION}."
            if sheet.rows
            else FAULTS["No kernels were profiled"]
        )
        raise BadInput(f"{path}: {cause}")
    if untimed := {row["id"] for row in sheet.rows.values() if row["id"]} - {sheet.rows[line]["id"] for line in timed}:
        raise BadInput(f"{path}: launch {quoted(min(untimed), 40)} has no duration. Is the file cut short?")
    values = [value for value, _ in timed.values()]
    try:
        mark = sheets.decimal_mark(path, values)
    except BadInput:  # the file's other figures may show its locale
        mark = sheets.decimal_mark(path, values + others)
    launches = {}
    for line, (value, unit) in timed.items():
        number, scale, row = sheets.read_number(value, mark), UNIT.fullmatch(unit.lower()), sheet.rows[line]
        if number is None or number <= 0 or scale is None or not row["kernel name"]:
            raise BadInput(
                f"{path}: line {line}: {quoted(value, 40)} {quoted(unit, 20)} "
                "is not a kernel's duration, with its unit."
            )
        # One launch may have its duration in two sections.
        launches[row.get("process id"), row["id"]] = Launch(row["kernel name"], number * MICROSECONDS[scale[1]])
    return list(launches.values())


def call_times(launches: list[Launch], calls: int) -> list[float]:
    """Return each call's time: the sum of the launches after its marker."""
    starts = [at for at, launch in enumerate(launches) if MARKER in launch.kernel]
    times = [
        sum(launch.time_us for launch in launches[a + 1 : b]) for a, b in itertools.pairwise([*starts, len(launches)])
    ]
    if len(times) != calls or not all(times):
        raise CouldNotRun(f"ncu saw kernels in {sum(map(bool, times))} calls of {calls}. Try the timer cuda-events.")
    return times


def _details(sheet: sheets.Sheet) -> tuple[dict[int, tuple[str, str]], list[str]]:
    """Read a page with one metric a row. Return each duration and its unit by line, and the other figures."""
    timed = {
        line: (row["metric value"], row.get("metric unit", ""))
        for line, row in sheet.rows.items()
        if row.get("metric name", "").lower() in ("duration", DURATION)
    }
    return timed, [row["metric value"] for row in sheet.rows.values() if row.get("metric unit")]


def _raw(sheet: sheets.Sheet) -> tuple[dict[int, tuple[str, str]], list[str]]:
    """Read a page with one launch a row, under a row of units."""
    units = next((row for row in sheet.rows.values() if not row["id"]), {})
    rows = {line: row for line, row in sheet.rows.items() if row["id"] and DURATION in row}
    others = [row[name] for row in itertools.islice(rows.values(), 100) for name, unit in units.items() if unit]
    return {line: (row[DURATION], units.get(DURATION, "")) for line, row in rows.items()}, others
