"""Measure one round of an A/B on a server that is already up, and print it as rows for ab_judge.

    python scripts/measure_arm.py --url http://box:8000 --name w4a16 --round 2 --depth 8000 >> samples.csv

`invoke ab` does this for the arms of a shape. This is for servers that you switch by hand.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Any

from seatrial import command, probing
from seatrial.ab_rule import Sample
from seatrial.ab_trial import BETTER, LOAD_REQUESTS, REPEATS, Workload, samples_csv
from seatrial.console import Elapsed, say
from seatrial.errors import CheckFailed, CouldNotRun
from seatrial.gate import wait_for_idle
from seatrial.scripts import load_bench, needle_probe
from seatrial.scripts.agentic_probe import run_sessions
from seatrial.sizing import is_off
from seatrial.target import Target

TRIES = 3

Figures = dict[str, list[float]]


class Spoiled(Exception):
    """The window was not clean, or the figure would mislead."""


@dataclass
class Measured(command.Result):
    samples: list[Sample]

    def text(self) -> str:
        return samples_csv(self.samples).rstrip()

    def as_json(self) -> dict[str, Any]:
        return {"samples": [asdict(each) for each in self.samples]}


def measure_arm(
    target: Target, work: Workload, arm: str, number: int, needed: Collection[str], note: Callable[[str], None] = say
) -> Measured:
    """A request that fails raises CheckFailed. A `needed` metric that cannot be had cleanly raises CouldNotRun."""
    load = load_bench.Work(
        work.concurrency, None, work.concurrency * LOAD_REQUESTS, work.prompt_tokens, work.gen_tokens
    )
    jobs: dict[tuple[str, ...], Callable[[], Figures]] = {
        ("decode_tps", "ttft_s"): lambda: _at_depth(target, work),
        ("output_tps",): lambda: _under_load(target, load),
    }
    if work.sessions:
        jobs["agentic_wall_s",] = lambda: _agentic(target, work.sessions)
    load_bench.warm_up(target, load)  # so that an arm which has just booted is as warm as one that has not
    samples = []
    for metrics, job in jobs.items():
        figures: Figures = {}
        for _ in range(TRIES):
            wait_for_idle(target.metrics_url, confirm=1)
            try:
                with Elapsed(metrics[0]):
                    figures = job()
                break
            except Spoiled as why:
                note(f"{metrics[0]} does not count: {why}")
        if missing := [metric for metric in metrics if metric in needed and not figures.get(metric)]:
            raise CouldNotRun(f"{missing[0]} of {arm} could not be measured cleanly. Keep other clients off the lane.")
        samples += [Sample(arm, number, name, round(v, 6), BETTER[name]) for name in figures for v in figures[name]]
    return Measured(samples)


def _at_depth(target: Target, work: Workload) -> Figures:
    cell = needle_probe.probe_cell(target, needle_probe.Work(work.depth, gen_tokens=work.gen_tokens, repeats=REPEATS))
    # Recall is acceptance's to judge. Here a miss leaves the timing good, and an error or a cut prompt does not.
    if cell.verdict == "fail" and (cell.recalled is None or cell.detail.startswith(needle_probe.REPEAT_FAILED)):
        raise CheckFailed(f"a request at depth failed: {cell.detail}")
    if cell.prompt_tokens is None or is_off(cell.prompt_tokens, work.depth):
        raise Spoiled(cell.detail)
    if not cell.clean:
        raise Spoiled("; ".join(cell.unclean_because))
    if not cell.cold:
        raise Spoiled("the prompt was not proven cold")
    if not (rates := [each.decode_tps for each in cell.repeats if each.decode_tps]) or not cell.ttft_s:
        raise Spoiled("the replies were too short or too bunched to time")
    return {"decode_tps": rates, "ttft_s": [cell.ttft_s]}


def _under_load(target: Target, work: load_bench.Work) -> Figures:
    cell = load_bench.measure_cell(target, work)
    finding = cell.finding()
    if finding.verdict == "fail":
        raise CheckFailed(finding.detail)
    if finding.verdict != "pass" or not (cell.clean and cell.cold and cell.output_tps):
        raise Spoiled(finding.detail)
    return {"output_tps": [cell.output_tps]}


def _agentic(target: Target, sessions: int) -> Figures:
    result = run_sessions(target, sessions)
    if (finding := result.finding()).verdict != "pass":  # a session that ends early would look fast
        raise Spoiled(finding.detail)
    if not result.clean:
        raise Spoiled("the window was not proven clean")
    return {"agentic_wall_s": [result.agentic_wall_s]}


def main(argv: list[str] | None = None) -> int:
    parser, number = command.parser(__doc__, "url", "model"), command.number
    parser.add_argument("--name", required=True, help="The arm's name in the rows.")
    parser.add_argument("--round", type=number(int, 0), default=1)
    parser.add_argument("--depth", type=number(int, 200), help="The context at which decoding is timed, in tokens.")
    parser.add_argument("--gen-tokens", type=number(int, needle_probe.MIN_TIMED_TOKENS), default=128)
    parser.add_argument("--concurrency", type=number(int, 1, 1000), default=2)
    parser.add_argument("--sessions", type=number(int, 0, 1000), default=0, help="Agentic sessions. They need tools.")
    args = parser.parse_args(argv)

    def job() -> Measured:
        target = Target.at(args.url or probing.live_url(), args.model)
        work = Workload.within(target.model.context, args.depth, args.gen_tokens, args.concurrency, args.sessions)
        return measure_arm(target, work, args.name, args.round, BETTER)

    return command.run(job, args.json)


if __name__ == "__main__":
    sys.exit(main())
