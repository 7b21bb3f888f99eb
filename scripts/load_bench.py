"""Measure throughput and latency under load, with proof that each cell was cold and undisturbed.

python scripts/load_bench.py --url http://127.0.0.1:8001 --concurrency 1,4 --prompt-tokens 512 --gen-tokens 128
python scripts/load_bench.py --rates 0.5,1,2 --depths 0,8000 --slo-ttft-ms 2000
python scripts/load_bench.py --replay requests.jsonl --find-capacity --slo-ttft-ms 2000
"""

import argparse
import gc
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.base.tables import shown, table
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.gate import wait_for_idle
from seatrial.probes import probing
from seatrial.probes.capacity import MAX_USERS, CapacitySearch, requests_for
from seatrial.probes.load_cell import LoadCell, LoadWork, measure_cell, warm_up
from seatrial.probes.load_figures import LatencyTarget, knee
from seatrial.probes.replay import WARM_UP, Replay
from seatrial.probes.replay_file import MAX_REQUESTS, read_replay
from seatrial.probes.target import Target
from seatrial.probes.traffic import MAX_IN_FLIGHT

CAPACITY_REPLAY = 100  # the requests of a file that --find-capacity takes by default


@dataclass
class LoadBench(Recorded):
    cells: list[LoadCell]
    knees: dict[int, float | None]  # by depth: a concurrency or a rate
    capacity: int | None = None  # users at once

    def text(self) -> str:
        load = "rate" if self.cells[0].rate else "concurrency"
        columns = [load, "depth", "ok", "failed", "cold", "clean", "output_tps"]
        columns = columns if self.cells[0].rate or self.cells[0].concurrency else columns[2:]
        times = ["ttft_ms", "tpot_ms", "e2e_ms"]
        rows = [
            [getattr(cell, name) for name in columns]
            + ["/".join(map(shown, (getattr(cell, name).p50, getattr(cell, name).p99))) for name in times]
            + [cell.send_lag_ms.p99, "" if cell.goodput_rps is None else cell.goodput_rps]
            + ["" if cell.slo_attainment is None else f"{cell.slo_attainment:.0%}"]
            + [f"{cell.cache_hit_rate:.0%}" if cell.replayed and cell.cache_hit_rate is not None else ""]
            + [cell.spec["acceptance_rate"] if cell.spec else ""]
            for cell in self.cells
        ]
        headers = [*columns, *(f"{name}\np50/p99" for name in times), "lag_ms\np99", "goodput_rps"]
        lines = [table([*headers, "within\ntarget", "cache\nhits", "accepted"], rows)]
        if len(self.cells) > len(self.knees) > 0:
            lines += [
                f"Knee at depth {depth}: " + (f"{load} {at:g}" if at else "not reached")
                for depth, at in self.knees.items()
            ]
        return "\n".join([*lines, super().text()])


@dataclass
class CapacityRecord:
    users: int | None
    slo: LatencyTarget
    cells: list[LoadCell]


@dataclass
class CellRunner:
    """Measures cells of made-up prompts or of a replay, and files each in the history."""

    target: Target
    slo: LatencyTarget | None
    wait: bool = True
    config: str = ""
    history: Path | None = None
    replay: Replay | None = None

    def begin(self, work: LoadWork, evidence: Evidence) -> None:
        if self.wait:
            wait_for_idle(self.target.metrics_url)
        with evidence.step("warm up"):
            warm_up(self.target, replace(WARM_UP, concurrency=work.concurrency) if self.replay else work)
            if self.replay:
                evidence.note(f"Replaying {self.replay}")

    def measure(self, work: LoadWork, *, fresh: bool = True) -> LoadCell:
        workload = {"probe": "load", **asdict(work), "slo": asdict(self.slo) if self.slo else None}
        if self.replay:
            cell = self.replay.measure(work, self.slo, fresh=fresh, wait=self.wait)
            workload |= {"replay": self.replay.file.name, "replay_hash": self.replay.file.hash}
        else:
            cell = measure_cell(self.target, work, self.slo, wait=self.wait)
        probing.record(self.target, [{"workload": workload, **asdict(cell)}], self.config, self.history)
        return cell


def load_bench(
    target: Target,
    sweep: Sequence[LoadWork],
    slo: LatencyTarget | None = None,
    *,
    wait: bool = True,
    config: str = "",
    history: Path | None = None,
    replay: Replay | None = None,
    fresh: bool = False,
) -> LoadBench:
    for work in sweep:
        if not replay:
            target.room(work.prompt_tokens + work.depth, work.gen_tokens)
        if work.requests < (work.concurrency or 1):
            remedy = "Replay more" if replay else "Raise --requests"
            raise BadInput(f"{work.requests} requests cannot reach a concurrency of {work.concurrency}. {remedy}.")
    runner, cells = CellRunner(target, slo, wait, config, history, replay), []
    with Evidence("load", target.model.id) as evidence:
        runner.begin(max(sweep, key=lambda work: work.concurrency or 1), evidence)
        for number, work in enumerate(sweep, 1):
            with evidence.step("load", f"{number} of {len(sweep)}"):
                cells.append(runner.measure(work, fresh=fresh or len(sweep) > 1))
                evidence.add_check(cells[-1].finding().named(work.name))
        recorded = evidence.finish(f"Measured {target.model.id} at {target.server.root}.")
    return LoadBench(**vars(recorded), cells=cells, knees={cell.depth: _knee(cells, cell.depth) for cell in cells})


def find_capacity(runner: CellRunner, work: LoadWork, max_users: int = MAX_USERS) -> LoadBench:
    """Find the most users at once that meet the runner's target. Each cell has at least `work.requests` requests."""
    if (slo := runner.slo) is None:
        raise BadInput("--find-capacity needs a latency target. Add --slo-ttft-ms, --slo-tpot-ms or --slo-e2e-ms.")
    if not runner.replay:
        runner.target.room(work.prompt_tokens + work.depth, work.gen_tokens)

    def measure(users: int) -> LoadCell:
        with evidence.step("load", f"{users} at once"):
            cell = runner.measure(replace(work, concurrency=users, requests=max(work.requests, requests_for(users))))
            evidence.note(f"{cell.slo_attainment or 0:.0%} within the target; {cell.finding().detail}")
        return cell

    search = CapacitySearch(measure, max_users)
    with Evidence("capacity", runner.target.model.id) as evidence:
        runner.begin(work, evidence)
        finding = search.run()
        evidence.attach(CapacityRecord(search.capacity, slo, search.cells), "capacity")
        evidence.add_check(finding.named("capacity"))
        recorded = evidence.finish(f"{runner.target.model.id}: {finding.detail}.")
    return LoadBench(**vars(recorded), cells=search.cells, knees={}, capacity=search.capacity)


def _knee(cells: list[LoadCell], depth: int) -> float | None:
    return knee(
        [
            (cell.rate or cell.concurrency or 1, cell.rate or cell.output_tps, cell.e2e_ms.mean)
            for cell in cells
            if cell.depth == depth and cell.output_tps and cell.e2e_ms.mean and cell.finding().verdict == "pass"
        ]
    )


def make_parser() -> argparse.ArgumentParser:
    parser, number, listed = probing.parser(__doc__), command.number, command.listed
    load = parser.add_mutually_exclusive_group()
    load.add_argument(
        "--concurrency",
        type=listed(number(int, 1, MAX_IN_FLIGHT)),
        help="Users at once, such as 1,4,16. Default: 1, or a replay's own times.",
    )
    load.add_argument("--rates", type=listed(number(float, 0.001, 100_000)), help="Poisson arrivals a second.")
    parser.add_argument(
        "--requests",
        type=number(int, 1, MAX_REQUESTS),
        help="Requests for each cell. Default: 4 a user, and at least 16. Of a replay: all.",
    )
    command.option(parser, LoadWork, "prompt_tokens", number(int, 1), "Each prompt's length.")
    command.option(parser, LoadWork, "gen_tokens", number(int, 1), "Each reply's forced length.")
    parser.add_argument(
        "--depths", type=listed(number(int, 0)), default=[0], metavar="TOKENS", help="Context before the prompt."
    )
    for name, meaning in {"ttft": "time to first token", "tpot": "time for each token", "e2e": "time in all"}.items():
        parser.add_argument(
            f"--slo-{name}-ms", type=number(float, 0), help=f"The most {meaning} that counts as goodput."
        )
    replay_help = "Send these requests: JSON Lines of OpenAI bodies, or a Mooncake trace."
    parser.add_argument("--replay", type=Path, metavar="FILE", help=replay_help)
    fresh_help = "Mark each replayed request, so that none can use what an earlier run left in the cache."
    parser.add_argument("--fresh", action="store_true", help=fresh_help)
    capacity_help = "Find the most users at once that meet the latency target."
    load.add_argument("--find-capacity", action="store_true", help=capacity_help)
    users_help = "The most users that --find-capacity tries. Default: %(default)s."
    parser.add_argument("--max-users", type=number(int, 1, MAX_IN_FLIGHT), default=MAX_USERS, help=users_help)
    return parser


def _run(args: argparse.Namespace) -> LoadBench:
    given = LatencyTarget(args.slo_ttft_ms, args.slo_tpot_ms, args.slo_e2e_ms)
    slo, sizes = None if given == LatencyTarget() else given, (args.prompt_tokens, args.gen_tokens)
    if args.replay and (sizes, args.depths) != ((LoadWork.prompt_tokens, LoadWork.gen_tokens), [0]):
        raise BadInput("--replay takes its lengths from the file. Drop --prompt-tokens, --gen-tokens and --depths.")
    if args.find_capacity and len(args.depths) > 1:
        raise BadInput("--find-capacity takes one depth. Run it once for each.")
    loads = [(None, rate) for rate in args.rates or []] or [(users, None) for users in args.concurrency or [None]]
    cells = probing.grid(args.depths, loads)
    file = args.replay and read_replay(args.replay, args.requests or (CAPACITY_REPLAY if args.find_capacity else None))
    target = probing.connect(args)
    replay = file and Replay(target, file)
    options = {"wait": not args.no_wait, "config": args.config, "history": args.history, "replay": replay}
    if args.find_capacity:
        work = replay.work(1) if replay else LoadWork(1, None, args.requests or 0, *sizes, args.depths[0])
        return find_capacity(CellRunner(target, slo, **options), work, args.max_users)
    sweep = [
        replay.work(users, rate)
        if replay
        else LoadWork(None if rate else users or 1, rate, args.requests or max(16, 4 * (users or 0)), *sizes, depth)
        for depth, (users, rate) in cells
    ]
    return load_bench(target, sweep, slo, **options, fresh=args.fresh)


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    return command.run(lambda: _run(args), args.json)


if __name__ == "__main__":
    gc.freeze()  # or each collection, and the exit, would go through all that was imported
    raise SystemExit(main())
