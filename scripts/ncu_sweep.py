"""Time a candidate kernel against a reference at each length, or sum up a CSV that ncu wrote.

python scripts/ncu_sweep.py research/sweep.toml
python scripts/ncu_sweep.py --import profile.csv
"""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from seatrial.base.errors import BadInput
from seatrial.base.tables import table
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.sweep.measure import Timings, measure, sharing_servers, timings_table
from seatrial.sweep.ncu import read_launches
from seatrial.sweep.plan import Timer, load_sweep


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


def ncu_sweep(path: Path, timer: str = "", url: str = "") -> Swept:
    sweep, servers = load_sweep(path, timer), sharing_servers(url)
    timings = measure(sweep, path.parent, servers)
    with Evidence("sweep", path.stem) as evidence:
        evidence.add_versions(timings.versions)
        evidence.attach(SweepRecord(sweep.model_dump(by_alias=True), timings))
        evidence.describe(timings_table(timings))
        for check in timings.checks(sweep.tolerance):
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
        "--import", dest="profile", type=Path, metavar="NCU.csv", help="Read ncu's details or raw page instead."
    )
    parser.add_argument("--timer", choices=get_args(Timer), default="", help="Default: the sweep's.")
    parser.add_argument("--url", default="", help="A server that shares the device. Default: the live release.")
    args = parser.parse_args(argv)

    def job() -> command.Result:
        if bool(args.sweep) == bool(args.profile):
            raise BadInput("Give either a sweep file or --import.")
        return import_profile(args.profile) if args.profile else ncu_sweep(args.sweep, args.timer, args.url)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
