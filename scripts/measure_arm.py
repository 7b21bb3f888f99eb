"""Measure one round of an A/B on a server that is already up, and print it as rows for ab_judge.

    python scripts/measure_arm.py --url http://box:8000 --name w4a16 --round 2 --depth 8000 >> samples.csv

`invoke ab` does this for the arms of a shape. This is for servers that you switch by hand.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

from seatrial.ab.progress import Progress
from seatrial.ab.rule import Sample
from seatrial.ab.trial import BETTER, LOAD_REQUESTS, REPEATS, Trial, Workload, samples_csv
from seatrial.base.console import Elapsed, say
from seatrial.base.errors import CheckFailed, CouldNotRun, Rejected
from seatrial.base.files import write_whole
from seatrial.base.tables import shown
from seatrial.base.verdict import Check, Finding, passes_if
from seatrial.box.boot import bring_up, make_room
from seatrial.box.journal import Journal
from seatrial.box.measured import measure_memory
from seatrial.box.sampler import Sampler
from seatrial.cli import command
from seatrial.client import logprobs
from seatrial.client.api import Refused, Server
from seatrial.gate import wait_for_idle
from seatrial.probes import probing
from seatrial.probes.accuracy import TOOL_SUITE, paired_gate
from seatrial.probes.sizing import is_off
from seatrial.probes.target import Target
from seatrial.scripts import load_bench, needle_probe
from seatrial.scripts.accept_lanes import holding_probes, release_probes, run_probes
from seatrial.scripts.accuracy_bench import run_tool
from seatrial.scripts.agentic_probe import run_sessions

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


@dataclass
class Turns:
    """An arm's turn in an A/B: boot it, take it through its gates if this is its first, and measure it."""

    trial: Trial
    progress: Progress
    journal: Journal

    def take(self, arm: str, number: int) -> None:
        """A gate that the arm does not pass is left in its progress. It does not end the run."""
        release, found, evidence = self.trial.releases[arm], self.progress.arms[arm], self.journal.evidence
        make_room(release, self.journal)  # first, so that the last arm's memory is not held against this one
        with Sampler(release.board) as sampler:
            try:
                healthy = bring_up(release, self.journal)
                if not found.accepted:
                    with evidence.step(f"accept {arm}"):
                        self.require(arm, run_probes(release_probes(release, healthy, sampler)))
                        memory, _ = measure_memory(release, self.trial.lane, self.journal)
                        found.kv_tokens, found.kv_gib = memory["kv_tokens"], memory["kv_gib"]
                        self.require(arm, self._likeness(arm))
                    self.require(arm, self._accuracy(arm))
                    found.accepted = True
                try:
                    self._measure(arm, number)
                finally:  # if the lane died, that is the cause to give
                    held = run_probes(holding_probes(release, healthy, sampler))
                    self.require(arm, [check for check in held if check.verdict != "pass"], stop=False)
            except (CheckFailed, Refused) as error:
                self.require(arm, [Check(evidence.current_step, "fail", str(error))], stop=False)
            except Rejected:
                pass
            finally:
                found.saw(sampler.samples)
                self.save()

    def require(self, arm: str, checks: Iterable[Check], *, stop: bool = True) -> None:
        """An arm's checks are kept apart from the run's: a challenger that fails one is a decision, not a fault."""
        evidence = self.journal.evidence
        for check in map(evidence.with_waivers, checks):
            self.progress.arms[arm].checks.append(check)
            evidence.note(f"{arm}: {check}")
            if stop and check.verdict != "pass" and not check.waived:
                raise Rejected(check.name)

    def save(self) -> None:
        evidence, arms = self.journal.evidence, self.progress.arms
        evidence.record["arms"] = {
            arm: each.model_dump(exclude={"tops", "scenarios"}) | {"gate": each.gate.verdict}
            for arm, each in arms.items()
        }
        evidence.record["measurements"] = [asdict(each) for each in self.progress.samples]
        with evidence.writing():
            self.progress.save()
            write_whole(evidence.transcript.with_suffix(".csv"), samples_csv(self.progress.samples))

    def _measure(self, arm: str, number: int) -> None:
        trial, evidence = self.trial, self.journal.evidence
        with evidence.step(f"round {number} of {arm}"):
            target = Target.at(trial.releases[arm].url, trial.lane)
            samples = measure_arm(target, trial.work, arm, number, trial.rule.deciding, evidence.note).samples
            self.progress.samples += samples
            means = {s.metric: geometric_mean(t.value for t in samples if t.metric == s.metric) for s in samples}
            evidence.note(", ".join(f"{metric} {shown(mean)}" for metric, mean in means.items()))

    def _likeness(self, arm: str) -> list[Check]:
        trial, found, most = self.trial, self.progress.arms[arm], self.trial.settings.max_kl
        why = "the server gave too few log-probabilities"
        try:
            with Elapsed("next-token probabilities"):
                found.tops = logprobs.read_tops(Server(trial.releases[arm].url), trial.lane)
        except CouldNotRun as error:
            why = str(error)
        if arm == trial.incumbent:
            return []
        if found.tops and (reference := self.progress.arms[trial.incumbent].tops):
            found.divergence = logprobs.compare(reference, found.tops)
        if most is None:
            self.journal.evidence.note(f"{arm} against {trial.incumbent}: {found.divergence or why}")
            return []
        if found.divergence is None:
            return [Check("kl", "inconclusive", why)]
        return [Check("kl", passes_if(found.divergence.kl <= most), f"{found.divergence}; the limit is {most:g}")]

    def _accuracy(self, arm: str) -> list[Check]:
        trial, release, found = self.trial, self.trial.releases[arm], self.progress.arms[arm]
        if (max_loss := trial.settings.max_accuracy_loss) is None:
            return []
        target, filed_under = Target.at(release.url, trial.lane), release.configuration(trial.lane)
        suites = run_tool(target, trial.settings.accuracy_args, filed_under, self.journal.evidence)
        if (suite := next((each for each in suites if each.suite == TOOL_SUITE), None)) is None:
            return [Finding("inconclusive", "ab.accuracy_args ran no tool scenarios").named("accuracy")]
        found.scenarios = suite.scenarios
        if arm == trial.incumbent:
            return [suite.finding().named("accuracy")]
        return [paired_gate(self.progress.arms[trial.incumbent].scenarios, found.scenarios, max_loss).named("accuracy")]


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
        cause = ""
        for _ in range(TRIES):
            wait_for_idle(target.metrics_url, confirm=1)
            try:
                with Elapsed(metrics[0]):
                    figures = job()
                break
            except Spoiled as why:
                note(f"{metrics[0]} does not count: {(cause := str(why))}")
        if missing := [metric for metric in metrics if metric in needed and not figures.get(metric)]:
            raise CouldNotRun(f"{missing[0]} of {arm} could not be measured in {TRIES} tries: {cause}.")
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
    parser.add_argument(
        "--depth", type=number(int, 200), required=True, help="The context at which to time. The same for every arm."
    )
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
