"""Measure throughput and latency under load, with proof that each cell was cold and undisturbed.

python scripts/load_bench.py --url http://127.0.0.1:8001 --concurrency 1,4 --prompt-tokens 512 --gen-tokens 128
python scripts/load_bench.py --rates 0.5,1,2 --depths 0,8000 --slo-ttft-ms 2000
"""

from __future__ import annotations

import random
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput
from seatrial.base.secrets import API_KEY
from seatrial.base.tables import shown, table
from seatrial.base.verdict import Finding
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.gate import CleanWindow, wait_for_idle
from seatrial.probes import probing, stream
from seatrial.probes.load_figures import LatencyTarget, Percentiles, client_bottleneck, drafted, in_ms, knee, total
from seatrial.probes.sizing import Size, fit, is_shortened
from seatrial.probes.target import Target
from seatrial.probes.traffic import MAX_IN_FLIGHT, Sender, Traffic

MAX_REQUESTS = 1_000_000
WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Work:
    concurrency: int | None = 1
    rate: float | None = None  # requests a second, instead of a concurrency
    requests: int = 16
    prompt_tokens: int = 512
    gen_tokens: int = 128
    depth: int = 0  # tokens of context before the prompt, as cold as the prompt

    @property
    def name(self) -> str:
        load = f"rate-{self.rate:g}" if self.rate else f"concurrency-{self.concurrency}"
        return f"{load}.depth-{self.depth}" if self.depth else load


@dataclass
class Cell:
    concurrency: int | None
    rate: float | None
    depth: int
    ok: int
    failed: int
    errors: dict[str, int]
    cold: bool | None
    clean: bool | None
    unclean_because: list[str]
    shortened: int  # prompts that the server cut, and replies that ended before their forced length
    total_prompt_tokens: int | None
    total_output_tokens: int | None
    server_counted: dict[str, float]
    wall_s: float
    request_rps: float | None
    output_tps: float | None
    goodput_rps: float | None
    ttft_ms: Percentiles
    first_answer_ms: Percentiles
    tpot_ms: Percentiles
    e2e_ms: Percentiles
    send_lag_ms: Percentiles
    client_bottleneck: str | None
    spec: dict[str, Any] | None

    def finding(self) -> Finding:
        if self.failed:
            detail = f"{self.failed} of {self.ok + self.failed} requests failed: {next(iter(self.errors))}"
            return Finding("inconclusive" if API_KEY in detail else "fail", detail, asdict(self))
        doubts = [
            *(self.unclean_because if self.clean is False else []),
            *(["the server took prompts from its cache"] if self.cold is False else []),
            *([f"the server shortened {self.shortened} prompts or replies"] if self.shortened else []),
            *(["no token was streamed"] if self.ttft_ms.p50 is None else []),
            *(["the replies have no usage"] if self.output_tps is None else []),
            *([f"the client was the bottleneck: {self.client_bottleneck}"] if self.client_bottleneck else []),
        ]
        measured = f"{shown(self.output_tps)} tokens/s, median TTFT {shown(self.ttft_ms.p50)} ms"
        unproven = [f"not proven {name}" for name in ("cold", "clean") if getattr(self, name) is None]
        return Finding("inconclusive" if doubts else "pass", "; ".join([measured, *doubts, *unproven]), asdict(self))


@dataclass
class LoadBench(Recorded):
    cells: list[Cell]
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
    sweep: Sequence[Work],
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
            with evidence.step(f"load {number} of {len(sweep)}"):
                cells.append(measure_cell(target, work, slo, wait=wait))
                evidence.add_check(cells[-1].finding().named(work.name))
            workload = {"probe": "load", **asdict(work), "slo": asdict(slo) if slo else None}
            probing.record(target, [{"workload": workload, **asdict(cells[-1])}], config, history)
        recorded = evidence.finish(f"Measured {target.model.id} at {target.server.root}.")
    return LoadBench(**vars(recorded), cells=cells, knees={cell.depth: _knee(cells, cell.depth) for cell in cells})


def warm_up(target: Target, work: Work) -> None:
    """On prompts of its own, so that it leaves nothing in the cache that a measured request could use."""
    users = min(work.concurrency or 1, 8)
    brief = Work(users, None, users, work.prompt_tokens, min(work.gen_tokens, WARM_UP_TOKENS))
    _send(target, brief, _size(target, replace(work, depth=0)))


def measure_cell(target: Target, work: Work, slo: LatencyTarget | None = None, *, wait: bool = False) -> Cell:
    size = _size(target, work)
    with CleanWindow(target.metrics_url, confirm=1, wait=wait) as window:
        traffic = _send(target, work, size)
        window.in_flight = traffic.most_in_flight
        for reply in traffic.replies:
            window.sent(reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
    good = [reply for reply in traffic.replies if not reply.error]
    output_tokens = total(reply.completion_tokens for reply in good)
    ttft_ms, e2e_ms = in_ms(reply.ttft_s for reply in good), in_ms(reply.wall_s for reply in good)

    def per_second(count: int | None) -> float | None:
        return None if count is None or not good else round(count / traffic.wall_s, 3)

    return Cell(
        concurrency=work.concurrency,
        rate=work.rate,
        depth=work.depth,
        ok=len(good),
        failed=len(traffic.replies) - len(good),
        errors=dict(Counter(reply.error for reply in traffic.replies if reply.error).most_common(5)),
        cold=target.was_cold(good, window),
        clean=window.clean,
        unclean_because=window.reasons,
        shortened=sum(
            is_shortened(size, reply.prompt_tokens, target) or reply.completion_tokens < work.gen_tokens
            for reply in good
            if reply.prompt_tokens is not None and reply.completion_tokens is not None
        ),
        total_prompt_tokens=total(reply.prompt_tokens for reply in good),
        total_output_tokens=output_tokens,
        server_counted={name: value for name, value in window.delta.items() if not name.startswith("spec_")},
        wall_s=round(traffic.wall_s, 3),
        request_rps=per_second(len(good)),
        output_tps=per_second(output_tokens),
        goodput_rps=per_second(sum(map(slo.is_met_by, good))) if slo else None,
        ttft_ms=ttft_ms,
        first_answer_ms=in_ms(reply.first_answer_s for reply in good),
        tpot_ms=in_ms(reply.tpot_s for reply in good),
        e2e_ms=e2e_ms,
        send_lag_ms=in_ms(traffic.send_lags_s),
        client_bottleneck=client_bottleneck(traffic, ttft_ms, e2e_ms),
        spec=window.spec or drafted(good),
    )


def _frame(sentences: list[str]) -> str:
    return "".join([*sentences, "\n\nGo on at length."])


def _size(target: Target, work: Work) -> Size:
    return fit(target, target.room(work.prompt_tokens + work.depth, work.gen_tokens), _frame)


def _send(target: Target, work: Work, size: Size) -> Traffic:
    rng = random.Random()  # never seeded: a prompt seen before would come from the prefix cache
    with Elapsed(work.name) as progress:

        def payload() -> bytes:
            progress.label = f"{work.name}, {len(sender.traffic.replies)} of {work.requests} done"
            return stream.encode(target.request(size.prompt(_frame, rng), work.gen_tokens, work.gen_tokens))

        sender = Sender(target.client, payload, work.requests)
        return stream.run(sender.poisson(work.rate, rng) if work.rate else sender.closed_loop(work.concurrency or 1))


def _knee(cells: list[Cell], depth: int) -> float | None:
    return knee(
        [
            (cell.rate or cell.concurrency or 1, cell.rate or cell.output_tps, cell.e2e_ms.mean)
            for cell in cells
            if cell.depth == depth and cell.output_tps and cell.e2e_ms.mean and cell.finding().verdict == "pass"
        ]
    )


def main(argv: list[str] | None = None) -> int:
    parser, number, listed = probing.parser(__doc__), command.number, command.listed
    load = parser.add_mutually_exclusive_group()
    load.add_argument("--concurrency", type=listed(number(int, 1, MAX_IN_FLIGHT)), default=[1], help="Users at once.")
    load.add_argument("--rates", type=listed(number(float, 0.001, 100_000)), help="Poisson arrivals a second.")
    parser.add_argument(
        "--requests", type=number(int, 1, MAX_REQUESTS), help="For each cell. Default: 4 a user, and at least 16."
    )
    parser.add_argument("--prompt-tokens", type=number(int, 1), default=Work.prompt_tokens)
    parser.add_argument(
        "--gen-tokens", type=number(int, 1), default=Work.gen_tokens, help="Each reply's forced length."
    )
    parser.add_argument(
        "--depths", type=listed(number(int, 0)), default=[0], metavar="TOKENS", help="Context before the prompt."
    )
    for name in ("ttft", "tpot", "e2e"):
        parser.add_argument(f"--slo-{name}-ms", type=number(float, 0), help="A latency target, for goodput.")
    args = parser.parse_args(argv)
    slo = LatencyTarget(args.slo_ttft_ms, args.slo_tpot_ms, args.slo_e2e_ms)
    loads = [(None, rate) for rate in args.rates] if args.rates else [(users, None) for users in args.concurrency]

    def job() -> LoadBench:
        sweep = [
            Work(users, rate, args.requests or max(16, 4 * (users or 0)), args.prompt_tokens, args.gen_tokens, depth)
            for depth, (users, rate) in probing.grid(args.depths, loads)
        ]
        options = {"wait": not args.no_wait, "config": args.config, "history": args.history}
        return load_bench(probing.connect(args), sweep, None if slo == LatencyTarget() else slo, **options)

    return command.run(job, args.json)


if __name__ == "__main__":
    sys.exit(main())
