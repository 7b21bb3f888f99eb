"""One round of measurements on an arm that is serving. A disturbed measurement is taken again."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Any

from seatrial.ab.rule import Sample
from seatrial.ab.trial import BETTER, LOAD_REQUESTS, REPEATS, Workload, samples_csv
from seatrial.base.console import Elapsed, say
from seatrial.base.errors import CheckFailed, CouldNotRun
from seatrial.cli import command
from seatrial.gate import wait_for_idle
from seatrial.probes.agent_sessions import run_sessions
from seatrial.probes.load_cell import LoadWork, measure_cell, warm_up
from seatrial.probes.needle_cell import NeedleWork, probe_cell
from seatrial.probes.sizing import is_off
from seatrial.probes.target import Target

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
        return {"samples": [asdict(sample) for sample in self.samples]}


def measure_arm(
    target: Target, work: Workload, arm: str, number: int, needed: Collection[str], note: Callable[[str], None] = say
) -> Measured:
    """Measure one round. A failed request raises CheckFailed, and a missing `needed` metric CouldNotRun."""
    load = LoadWork(work.concurrency, None, work.concurrency * LOAD_REQUESTS, work.prompt_tokens, work.gen_tokens)
    jobs: dict[tuple[str, ...], Callable[[], Figures]] = {
        ("decode_tps", "ttft_s"): lambda: _at_depth(target, work),
        ("output_tps",): lambda: _under_load(target, load),
    }
    if work.sessions:
        jobs["agentic_wall_s",] = lambda: _agentic(target, work.sessions)
    warm_up(target, load)  # so that an arm which has just booted is as warm as one that has not
    samples = []
    for metrics, job in jobs.items():
        figures: Figures = {}
        cause = ""
        for _ in range(TRIES):
            wait_for_idle(target.metrics_url, confirm=1)
            try:
                with Elapsed(metrics[0]):
                    figures = job()
                break
            except Spoiled as why:
                note(f"{metrics[0]} was discarded: {(cause := str(why))}")
        if missing := [metric for metric in metrics if metric in needed and not figures.get(metric)]:
            raise CouldNotRun(f"{missing[0]} of {arm} could not be measured in {TRIES} tries: {cause}.")
        samples += [Sample(arm, number, name, round(v, 6), BETTER[name]) for name in figures for v in figures[name]]
    return Measured(samples)


def _at_depth(target: Target, work: Workload) -> Figures:
    cell = probe_cell(target, NeedleWork(work.depth, gen_tokens=work.gen_tokens, repeats=REPEATS))
    # Recall is acceptance's to judge. Here a miss leaves the timing good, and an error or a cut prompt does not.
    if cell.verdict == "fail" and (cell.recalled is None or cell.has_failed_repeat):
        raise CheckFailed(f"a request at depth failed: {cell.detail}")
    if cell.prompt_tokens is None or is_off(cell.prompt_tokens, work.depth):
        raise Spoiled(cell.detail)
    if not cell.clean:
        raise Spoiled("; ".join(cell.unclean_because))
    if not cell.cold:
        raise Spoiled("the prompt was not proven cold")
    if not (rates := [repeat.decode_tps for repeat in cell.repeats if repeat.decode_tps]) or not cell.ttft_s:
        raise Spoiled("the replies were too short, or came too fast, to time")
    return {"decode_tps": rates, "ttft_s": [cell.ttft_s]}


def _under_load(target: Target, work: LoadWork) -> Figures:
    cell = measure_cell(target, work)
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
