"""Time a candidate kernel against a reference at each length, or import what was measured elsewhere.

python scripts/ncu_sweep.py research/sweep.toml
python scripts/ncu_sweep.py --import profile.csv
python scripts/ncu_sweep.py --import gpu.json
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from seatrial.base.errors import BadInput
from seatrial.base.tables import table
from seatrial.base.verdict import Check, Verdict, overall
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.sweep.measure import Timings, measure, sharing_servers, timings_of, timings_table
from seatrial.sweep.ncu import read_launches
from seatrial.sweep.plan import Sweep, Timer, load_sweep
from seatrial.sweep.results import read_results


@dataclass
class SweepRecord:
    sweep: dict[str, Any]  # its file
    timings: Timings


@dataclass
class Swept(Recorded):
    timings: Timings

    def text(self) -> str:
        return f"{timings_table(self.timings)}\n{super().text()}"

    def as_json(self) -> dict[str, Any]:
        fields = super().as_json()
        timings: dict[str, Any] = fields.pop("timings")
        return fields | timings


@dataclass
class Kernel:
    name: str
    launches: int
    time_us: float  # of all its launches
    median_us: float


@dataclass
class Imported(command.Result):
    kernels: list[Kernel]

    def text(self) -> str:
        rows = [[kernel.name[:100], kernel.launches, kernel.time_us, kernel.median_us] for kernel in self.kernels]
        return table(["kernel", "launches", "total us", "median us"], rows)


@dataclass
class ImportedSweeps(command.Result):
    verdict: Verdict
    sweeps: list[Swept]

    def text(self) -> str:
        return "\n\n".join(swept.text() for swept in self.sweeps)

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "sweeps": [swept.as_json() for swept in self.sweeps]}


def ncu_sweep(path: Path, timer: str = "", url: str = "", variant: str = "") -> Swept:
    sweep, servers = load_sweep(path, timer).varied(variant), sharing_servers(url)
    return _record(path.stem, variant, sweep, measure(sweep, path.parent, servers))


def import_results(path: Path) -> ImportedSweeps:
    """Record each variant of a sweep that was measured elsewhere, with the checks that were made there."""
    results, sweeps = read_results(path), []
    origin = {"measured_at": results.measured_at.isoformat(), "kernel_source": results.source_hash}
    for run in results.runs:
        found = run.found.model_dump() | {"versions": run.found.versions | origin}
        reported = [check.as_check() for check in (*results.checks, *run.checks)]
        checks = [*reported, results.finished_check()]
        sweep = results.sweep.varied(run.variant)
        sweeps.append(_record(results.name, run.variant, sweep, timings_of(found, sweep.timer), checks))
    return ImportedSweeps(overall([check for swept in sweeps for check in swept.checks]), sweeps)


def _record(name: str, variant: str, sweep: Sweep, timings: Timings, more_checks: Sequence[Check] = ()) -> Swept:
    with Evidence("sweep", f"{name}.{variant}" if variant else name) as evidence:
        evidence.add_versions(timings.versions)
        if measured_at := timings.versions.get("measured_at"):
            evidence.note(f"Imported. It was measured on {timings.versions['device']} at {measured_at}.")
        evidence.attach(SweepRecord(sweep.model_dump(by_alias=True), timings))
        evidence.describe(timings_table(timings))
        own = {check.name: check for check in timings.checks(sweep.tolerance)}
        for check in (*own.values(), *(check for check in more_checks if check.name not in own)):
            evidence.add_check(check)
        outcome = f"The candidate is {timings.geomean['candidate']:.3f} times as fast as the reference."
        compared = "" if sweep.tolerance is not None else " Their results were not compared."
        return Swept(**vars(evidence.finish(outcome + compared)), timings=timings)


def import_profile(path: Path) -> Imported:
    times = defaultdict(list)
    for launch in read_launches(path):
        times[launch.kernel].append(launch.time_us)
    return Imported(
        [Kernel(name, len(us), round(sum(us), 6), round(statistics.median(us), 6)) for name, us in times.items()]
    )


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__)
    parser.add_argument("sweep", type=Path, nargs="?", metavar="SWEEP.toml")
    parser.add_argument(
        "--import", dest="profile", type=Path, metavar="FILE", help="Read ncu's CSV, or measure_gpu.py's JSON, instead."
    )
    parser.add_argument("--timer", choices=get_args(Timer), default="", help="Default: the sweep's.")
    parser.add_argument("--url", default="", help="A server that shares the device. Default: the live release.")
    parser.add_argument("--variant", default="", help="One of the sweep's `variants`. Default: none.")
    args = parser.parse_args(argv)

    def job() -> command.Result:
        if bool(args.sweep) == bool(args.profile):
            raise BadInput("Give either a sweep file or --import.")
        if args.sweep:
            return ncu_sweep(args.sweep, args.timer, args.url, args.variant)
        if args.variant:
            raise BadInput("--variant is for a sweep file. --import records all that its file holds.")
        return import_results(args.profile) if args.profile.suffix.lower() == ".json" else import_profile(args.profile)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
