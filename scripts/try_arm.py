"""One arm's turn in an A/B: boot it, take it through its gates if this is its first, and measure it.

`run_ab` calls this. To try an arm by itself, use `invoke rollout --arm` and `measure_arm`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from statistics import geometric_mean

from seatrial import logprobs
from seatrial.ab_progress import Progress
from seatrial.ab_trial import Trial, samples_csv
from seatrial.accuracy import TOOL_SUITE, paired_gate
from seatrial.api import Refused, Server
from seatrial.boot import bring_up, make_room
from seatrial.errors import CheckFailed, CouldNotRun, Rejected
from seatrial.files import write_whole
from seatrial.journal import Journal
from seatrial.measured import measure_memory
from seatrial.sampler import Sampler
from seatrial.scripts.accept_lanes import holding_probes, release_probes, run_probes
from seatrial.scripts.accuracy_bench import run_tool
from seatrial.scripts.measure_arm import measure_arm
from seatrial.tables import shown
from seatrial.target import Target
from seatrial.verdict import Check, Finding, passes_if


@dataclass
class Turns:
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
