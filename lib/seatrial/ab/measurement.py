"""One round of measurements on an arm that is serving. What is timed must be right, and is timed again if disturbed."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from seatrial.ab.rule import Sample
from seatrial.ab.trial import BETTER, REPEATS, Workload, samples_csv
from seatrial.base.console import Elapsed, say
from seatrial.base.errors import CheckFailed, CouldNotRun, quoted
from seatrial.base.verdict import Check
from seatrial.cli import command
from seatrial.gate import wait_for_idle
from seatrial.probes.agent_sessions import run_sessions
from seatrial.probes.load_cell import LoadCell, LoadWork, measure_cell, warm_up
from seatrial.probes.needle_cell import NeedleWork, probe_cell
from seatrial.probes.replay import Replay
from seatrial.probes.replay_file import ReplayFile
from seatrial.probes.sizing import is_off
from seatrial.probes.target import Target

TRIES = 3
DOWN_S = 5  # nothing restarts an arm that has died, and users wait for as long as the run does
WHOLE_REPLIES = "whole_replies"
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


def _raise_fault(check: Check) -> None:
    raise (CheckFailed if check.verdict == "fail" else CouldNotRun)(f"{check.name}: {check.detail}")


@dataclass
class TimedReplies:
    """Takes what a round finds in the replies that it times."""

    on_fault: Callable[[Check], None] = _raise_fault  # it returns only if the check is waived
    texts: dict[str, str] = field(default_factory=dict)  # the start of one reply of each kind of work
    load: LoadCell | None = None  # the latest that was sound


def reply_check_names(work: Workload) -> list[str]:
    return [_recall_check_name(work), WHOLE_REPLIES]


def measure_arm(
    target: Target,
    work: Workload,
    arm: str,
    number: int,
    needed: Collection[str],
    note: Callable[[str], None] = say,
    replies: TimedReplies | None = None,
    guard: Callable[[Callable[[], Figures]], Figures] = lambda window: window(),
    traffic: ReplayFile | None = None,
) -> Measured:
    """Measure one round. A failed request raises CheckFailed, and a missing `needed` metric CouldNotRun.

    `guard` runs each timed window, and may run it again. `traffic` takes the place of the made-up load.
    """
    timed = replies or TimedReplies()
    load = LoadWork(work.concurrency, None, work.load_requests, work.prompt_tokens, work.gen_tokens)
    replay = Replay(target, traffic) if traffic else None

    def load_cell() -> LoadCell:
        if replay is None:
            return measure_cell(target, load, work.slo)
        return replay.measure(replay.work(None if replay.arrivals_s else work.concurrency), work.slo)

    jobs: dict[tuple[str, ...], Callable[[], Figures]] = {
        ("decode_tps", "ttft_s"): lambda: _at_depth(target, work, timed),
        ("output_tps", *(["goodput_rps"] if work.slo else [])): lambda: _under_load(load_cell(), timed),
    }
    if work.sessions:
        jobs["agentic_wall_s",] = lambda: _agentic(target, work.sessions)
    for replica in target.each_replica():  # so that an arm which has just booted is as warm as one that has not
        warm_up(replica, load)
    samples = []
    for metrics, job in jobs.items():
        figures: Figures = {}
        cause = ""
        for _ in range(TRIES):
            try:
                figures = guard(partial(_once_idle, target, metrics[0], job))
                break
            except Spoiled as why:
                note(f"{metrics[0]} was discarded: {(cause := str(why))}")
        if missing := [metric for metric in metrics if metric in needed and not figures.get(metric)]:
            raise CouldNotRun(f"{missing[0]} of {arm} could not be measured in {TRIES} tries: {cause}.")
        samples += [Sample(arm, number, name, round(v, 6), BETTER[name]) for name in figures for v in figures[name]]
    return Measured(samples)


def _once_idle(target: Target, label: str, job: Callable[[], Figures]) -> Figures:
    wait_for_idle(target.metrics_url, confirm=1, down_s=DOWN_S)
    with Elapsed(label):
        return job()


def _recall_check_name(work: Workload) -> str:
    return f"needle.{work.depth}.timed"


def _at_depth(target: Target, work: Workload, replies: TimedReplies) -> Figures:
    cell = probe_cell(target, NeedleWork(work.depth, gen_tokens=work.gen_tokens, repeats=REPEATS))
    replies.texts["at_depth"] = cell.answer
    if cell.verdict == "fail" and (cell.recalled is None or cell.has_failed_repeat):  # no timing, so no waiver
        raise CheckFailed(f"a request at depth failed: {cell.detail}")
    if cell.verdict == "fail" or not cell.recalled:
        verdict = "fail" if cell.recalled is False else cell.verdict
        replies.on_fault(Check(_recall_check_name(work), verdict, cell.detail))
    if cell.shortest_forced_reply < work.gen_tokens:
        detail = f"a reply at depth stopped after {cell.shortest_forced_reply} of {work.gen_tokens} tokens"
        replies.on_fault(Check(WHOLE_REPLIES, "fail", detail))
    if cell.prompt_tokens is None or is_off(cell.prompt_tokens, work.depth):
        raise Spoiled(cell.detail)
    if not cell.clean:
        raise Spoiled("; ".join(cell.unclean_because))
    if not cell.cold:
        raise Spoiled("the prompt was not proven cold")
    if not (rates := [repeat.decode_tps for repeat in cell.repeats if repeat.decode_tps]) or not cell.ttft_s:
        raise Spoiled("the replies were too short, or came too fast, to time")
    return {"decode_tps": rates, "ttft_s": [cell.ttft_s]}


def _under_load(cell: LoadCell, replies: TimedReplies) -> Figures:
    replies.texts["under_load"], finding = cell.sample, cell.finding()
    if finding.verdict == "fail":
        raise CheckFailed(finding.detail)
    if cell.garbled:
        raise CheckFailed(f"{cell.garbled} of {cell.ok} replies under load are garbled: {quoted(cell.sample, 100)}")
    if cell.shortened:
        detail = f"the server cut the prompt or the reply of {cell.shortened} of {cell.ok} requests under load"
        replies.on_fault(Check(WHOLE_REPLIES, "fail", detail))
    if finding.verdict != "pass" or not (cell.clean and (cell.cold or cell.replayed) and cell.output_tps):
        raise Spoiled(finding.detail)
    replies.load = cell
    return {"output_tps": [cell.output_tps]} | ({} if cell.goodput_rps is None else {"goodput_rps": [cell.goodput_rps]})


def _agentic(target: Target, sessions: int) -> Figures:
    result = run_sessions(target, sessions)
    if (finding := result.finding()).verdict != "pass":  # a session that ends early would look fast
        raise Spoiled(finding.detail)
    if not result.clean:
        raise Spoiled("the window was not proven clean")
    return {"agentic_wall_s": [result.agentic_wall_s]}
