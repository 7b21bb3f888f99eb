"""One sweep: wait for the servers that share the device, run the worker, and sum up its samples."""

import json
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seatrial.base import runner
from seatrial.base.console import Elapsed, say
from seatrial.base.errors import CheckFailed, CouldNotRun
from seatrial.base.tables import table
from seatrial.base.verdict import Check
from seatrial.box.live import read_box
from seatrial.client.api import Server
from seatrial.gate import CleanWindow
from seatrial.probes.target import Target
from seatrial.sweep import ncu, worker
from seatrial.sweep.plan import Sweep

TRIES = 3
MAX_SPREAD = 1.0  # with quartiles further apart than the median is large, the median says little
# Stale bytecode could stand in for a kernel that was edited within the same second.
FRESH_CODE = {"PYTHONDONTWRITEBYTECODE": "1"}


@dataclass(frozen=True)
class SweepCell:
    L: int
    kernel: str
    median_us: float
    spread: float  # the interquartile range over the median
    ratio: float  # the reference's time over this one's
    gb_s: float | None
    of_copy: float | None
    error: float | None  # relative to the reference's result


@dataclass(frozen=True)
class Timings:
    timer: str
    copy_gb_s: float  # bytes read and written
    cells: list[SweepCell]
    geomean: dict[str, float]
    skipped: dict[str, str]
    versions: dict[str, str]
    servers: int
    clean: bool | None
    unclean_because: list[str]

    def by_length(self, kernel: str) -> dict[int, SweepCell]:
        return {cell.L: cell for cell in self.cells if cell.kernel == kernel}

    def results_check(self, tolerance: float) -> Check:
        for cell in self.cells:
            if cell.error is None or cell.error > tolerance:
                how = "cannot be compared with" if cell.error is None else f"is {cell.error:.3g} away from"
                return Check("results", "fail", f"{cell.kernel}'s result at L={cell.L} {how} the reference's")
        return Check("results", "pass", f"each is within {tolerance:g} of the reference's")

    def checks(self, tolerance: float | None) -> list[Check]:
        widest = max(self.cells, key=lambda cell: cell.spread)
        typical = statistics.median(cell.spread for cell in self.cells)
        detail = (
            f"the typical spread is {typical:.1%}, and the widest {widest.spread:.1%} ({widest.kernel}, L={widest.L})"
        )
        checks = [Check("steady", "pass" if typical <= MAX_SPREAD else "inconclusive", detail)]
        if self.servers:
            detail = "; ".join(self.unclean_because) or "no server had work during the sweep"
            checks.append(Check("clean", "pass" if self.clean else "inconclusive", detail))
        return checks + ([] if tolerance is None else [self.results_check(tolerance)])


def sharing_servers(url: str = "") -> list[str]:
    """Return the metrics pages of the server at `url`, or else of the live release's lanes."""
    if not url:
        box = read_box()
        if box.live is None or not any(seen.running for seen in box.observed):
            return []
        url = box.live.url
    server = Server(url)
    return [Target(server, model).metrics_url for model in server.models() if not model.is_asleep]


def measure(sweep: Sweep, folder: Path, servers: Sequence[str] = ()) -> Timings:
    """Time the sweep, again if a server disturbed it. Raise CheckFailed if a kernel raises."""
    for _ in range(TRIES):
        with ExitStack() as stack:
            windows = [stack.enter_context(CleanWindow(url, in_flight=0)) for url in servers]
            found = _run_worker(sweep, folder)
        reasons = [reason for window in windows for reason in window.reasons]
        if not (is_spoiled := any(window.clean is False for window in windows)):
            break
        say(f"That sweep was discarded: {reasons[0]}.")
    clean = False if is_spoiled else True if windows and not reasons else None
    return replace(timings_of(found, sweep.timer), servers=len(servers), clean=clean, unclean_because=reasons)


def timings_of(found: dict[str, Any], timer: str) -> Timings:
    """Sum up what the worker found, with no server watched."""
    cells = summed_up(found)
    ratios = defaultdict(list)
    for cell in cells:
        ratios[cell.kernel].append(cell.ratio)
    return Timings(
        timer=timer,
        copy_gb_s=found["copy_gb_s"],
        cells=cells,
        geomean={name: statistics.geometric_mean(values) for name, values in ratios.items() if name != "reference"},
        skipped=found["skipped"],
        versions=found["versions"],
        servers=0,
        clean=None,
        unclean_because=[],
    )


def summed_up(found: dict[str, Any]) -> list[SweepCell]:
    samples, cells = defaultdict(list), []
    for length, kernel, time_us in found["samples"]:
        samples[length, kernel].append(time_us)
    for entry in found["cells"]:
        low, median, high = statistics.quantiles(samples[entry["L"], entry["kernel"]], method="inclusive")
        if median <= 0:
            raise CheckFailed(f"{entry['kernel']} took no time at L={entry['L']}. Does its call launch anything?")
        gb_s = entry["bytes"] / median / 1000 if entry["bytes"] else None
        ratio = statistics.median(samples[entry["L"], "reference"]) / median
        of_copy = gb_s and gb_s / found["copy_gb_s"]
        cells.append(
            SweepCell(entry["L"], entry["kernel"], median, (high - low) / median, ratio, gb_s, of_copy, entry["error"])
        )
    return cells


def _run_worker(sweep: Sweep, folder: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, Elapsed("sweeping"):
        out, log = Path(scratch, "samples.json"), Path(scratch, "ncu.csv")
        profiler = ncu.argv(sweep, log) if sweep.timer == "ncu" else []
        if profiler and not shutil.which(profiler[0]):
            raise CouldNotRun("ncu is not on the PATH. Install Nsight Compute, or use the timer cuda-events.")
        argv = [*profiler, *sweep.worker_argv(folder.absolute(), out)]
        done = runner.outcome(argv, env=FRESH_CODE | {"LC_ALL": "C"}, timeout_s=sweep.timeout_s)
        last_line = done.stdout.strip().rpartition("\n")[2]
        if done.returncode == worker.REFUSED:
            raise CouldNotRun(last_line)
        said = log.read_text(errors="replace") if log.exists() else ""
        has_crashed = "Traceback" in done.stdout or (ncu.PROGRAM_FAILED in said and ncu.NO_PERMISSION not in said)
        if not has_crashed and (problem := ncu.fault(said)):
            raise CouldNotRun(problem)
        if done.returncode or not out.exists():
            say(done.stdout[-4000:].rstrip())
            raise CheckFailed(f"The sweep ended with code {done.returncode}: {last_line:.300}")
        found: dict[str, Any] = json.loads(out.read_text())
        if profiler:
            times = ncu.call_times(ncu.read_launches(log), len(found["samples"]))
            found["samples"] = [[*sample[:2], time] for sample, time in zip(found["samples"], times, strict=True)]
    return found


def timings_table(timings: Timings) -> str:
    rows = [
        [c.L, c.kernel, c.median_us, f"{c.spread:.1%}", c.gb_s, c.of_copy and f"{c.of_copy:.0%}", f"{c.ratio:.3f}"]
        for c in timings.cells
    ]
    lines = [
        f"Timed by {timings.timer} on {timings.versions['device']}, which copies {timings.copy_gb_s:.0f} GB/s.",
        table(["L", "kernel", "median us", "spread", "GB/s", "of copy", "ratio"], rows),
        "Geomean ratio: " + ", ".join(f"{name} {ratio:.3f}" for name, ratio in timings.geomean.items()),
    ]
    return "\n".join(lines + [f"Skipped {name}: {why}" for name, why in timings.skipped.items()])
