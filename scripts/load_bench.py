"""Measure throughput and latency under load, with proof that each cell was cold and undisturbed.

python scripts/load_bench.py --url http://127.0.0.1:8001 --concurrency 1,4 --prompt-tokens 512 --gen-tokens 128
python scripts/load_bench.py --rates 0.5,1,2 --depths 0,8000 --slo-ttft-ms 2000
"""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.base.tables import shown, table
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.gate import wait_for_idle
from seatrial.probes import probing
from seatrial.probes.load_cell import LoadCell, LoadWork, measure_cell, warm_up
from seatrial.probes.load_figures import LatencyTarget, knee
from seatrial.probes.target import Target
from seatrial.probes.traffic import MAX_IN_FLIGHT

MAX_REQUESTS = 1_000_000


@dataclass
class LoadBench(Recorded):
    cells: list[LoadCell]
    knees: dict[int, float | None]  # by depth: a concurrency or a rate

    def text(self) -> str:
        load = "rate" if self.cells[0].rate else "concurrency"
        columns = [load, "depth", "ok", "failed", "cold", "clean", "output_tps"]
        times = ["ttft_ms", "tpot_ms", "e2e_ms"]
        rows = [
            [getattr(cell, name) for name in columns]
            + ["/".join(map(shown, (getattr(cell, name).p50, getattr(cell, name).p99))) for name in times]
            + [cell.send_lag_ms.p99, "" if cell.goodput_rps is None else cell.goodput_rps]
            + [cell.spec["acceptance_rate"] if cell.spec else ""]
            for cell in self.cells
        ]
        headers = [*columns, *(f"{name}\np50/p99" for name in times), "lag_ms\np99", "goodput_rps", "accepted"]
        lines = [table(headers, rows)]
        if len(self.cells) > len(self.knees):
            lines += [
                f"Knee at depth {depth}: " + (f"{load} {at:g}" if at else "not reached")
                for depth, at in self.knees.items()
            ]
        return "\n".join([*lines, super().text()])


def load_bench(
    target: Target,
    sweep: Sequence[LoadWork],
    slo: LatencyTarget | None = None,
    *,
    wait: bool = True,
    config: str = "",
    history: Path | None = None,
) -> LoadBench:
    for work in sweep:
        target.room(work.prompt_tokens + work.depth, work.gen_tokens)
        if work.requests < (work.concurrency or 1):
            raise BadInput(
                f"{work.requests} requests cannot reach a concurrency of {work.concurrency}. Raise --requests."
            )
    cells = []
    with Evidence("load", target.model.id) as evidence:
        if wait:
            wait_for_idle(target.metrics_url)
        with evidence.step("warm up"):
            warm_up(target, max(sweep, key=lambda work: work.concurrency or 1))
        for number, work in enumerate(sweep, 1):
            with evidence.step("load", f"{number} of {len(sweep)}"):
                cells.append(measure_cell(target, work, slo, wait=wait))
                evidence.add_check(cells[-1].finding().named(work.name))
            workload = {"probe": "load", **asdict(work), "slo": asdict(slo) if slo else None}
            probing.record(target, [{"workload": workload, **asdict(cells[-1])}], config, history)
        recorded = evidence.finish(f"Measured {target.model.id} at {target.server.root}.")
    return LoadBench(**vars(recorded), cells=cells, knees={cell.depth: _knee(cells, cell.depth) for cell in cells})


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
        default=[1],
        help="Users at once, such as 1,4,16. Default: 1.",
    )
    load.add_argument("--rates", type=listed(number(float, 0.001, 100_000)), help="Poisson arrivals a second.")
    parser.add_argument(
        "--requests",
        type=number(int, 1, MAX_REQUESTS),
        help="Requests for each cell. Default: 4 a user, and at least 16.",
    )
    parser.add_argument(
        "--prompt-tokens",
        type=number(int, 1),
        default=LoadWork.prompt_tokens,
        help="Each prompt's length. Default: %(default)s.",
    )
    parser.add_argument(
        "--gen-tokens",
        type=number(int, 1),
        default=LoadWork.gen_tokens,
        help="Each reply's forced length. Default: %(default)s.",
    )
    parser.add_argument(
        "--depths", type=listed(number(int, 0)), default=[0], metavar="TOKENS", help="Context before the prompt."
    )
    for name, meaning in {"ttft": "time to first token", "tpot": "time for each token", "e2e": "time in all"}.items():
        parser.add_argument(
            f"--slo-{name}-ms", type=number(float, 0), help=f"The most {meaning} that counts as goodput."
        )
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    slo = LatencyTarget(args.slo_ttft_ms, args.slo_tpot_ms, args.slo_e2e_ms)
    loads = [(None, rate) for rate in args.rates] if args.rates else [(users, None) for users in args.concurrency]

    def job() -> LoadBench:
        sweep = [
            LoadWork(
                users, rate, args.requests or max(16, 4 * (users or 0)), args.prompt_tokens, args.gen_tokens, depth
            )
            for depth, (users, rate) in probing.grid(args.depths, loads)
        ]
        options = {"wait": not args.no_wait, "config": args.config, "history": args.history}
        return load_bench(probing.connect(args), sweep, None if slo == LatencyTarget() else slo, **options)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
