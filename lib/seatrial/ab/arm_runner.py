"""An arm's turn in an A/B: boot it, check it the first time, and measure it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

from seatrial.ab.disturbance import UserTraffic
from seatrial.ab.measurement import TimedReplies, measure_arm
from seatrial.ab.progress import ABProgress, ABRecord
from seatrial.ab.trial import ABTrial, samples_csv
from seatrial.base.console import Elapsed
from seatrial.base.errors import CheckFailed, CouldNotRun, Rejected
from seatrial.base.files import write_whole
from seatrial.base.tables import shown
from seatrial.base.verdict import Check, Finding, passes_if
from seatrial.box.drain import drain_lanes
from seatrial.box.journal import Journal
from seatrial.box.measured import measure_memory
from seatrial.box.sampler import Sampler
from seatrial.checks.acceptance import release_checks, run_checks, stability_checks
from seatrial.client import logprobs
from seatrial.client.api import Refused, Server, Silent
from seatrial.probes.accuracy import TOOL_SUITE, paired_check
from seatrial.probes.accuracy_tool import TOOL, run_tool
from seatrial.probes.target import Target
from seatrial.rollout.staging import Stage, readmit
from seatrial.spec.release import Release


@dataclass
class ArmRunner:
    """An arm's turn in an A/B: boot it, run its checks if this is its first, and measure it."""

    trial: ABTrial
    progress: ABProgress
    journal: Journal
    stages: dict[str, Stage] = field(default_factory=dict)  # by arm. One without a stage replaces what differs
    live: Release | None = None
    is_beside: bool = False  # the live lane goes on serving

    def __post_init__(self) -> None:
        self.users = UserTraffic(self.journal.router, self.trial.lane, self.journal.evidence.note)

    def take(self, arm: str, number: int) -> None:
        """Boot, check and measure the arm. A failed check is saved in its progress, and does not end the run."""
        stage, found, evidence = self._stage(arm), self.progress.arms[arm], self.journal.evidence
        release, kept = stage.release, stage.make_room(self.journal)  # first: the last arm's memory is not this one's
        if not self.is_beside and self.trial.lane in kept:  # the live instance is this arm, and is measured alone
            drain_lanes([kept[self.trial.lane]], self.journal.router, evidence)
        with Sampler(release.board) as sampler:
            try:
                healthy = stage.bring_up(self.journal)
                if self.live:  # a lane that had to restart to make room
                    readmit(self.live, release, set(release.lanes) - {self.trial.lane}, self.journal)
                if not found.accepted:
                    with evidence.step("accept", arm):
                        self.require(arm, run_checks(stage.own(release_checks(release, healthy, sampler))))
                        memory, _ = measure_memory(release, self.trial.lane, self.journal)
                        found.kv_tokens, found.kv_gib = memory["kv_tokens"], memory["kv_gib"]
                        self.require(arm, self._divergence(arm))
                    self.require(arm, self._accuracy(arm))
                    found.accepted = True
                try:
                    self._measure(arm, number)
                finally:  # if the lane died, that is the cause to give
                    held = run_checks(stability_checks(release, healthy, sampler))
                    self.require(arm, [check for check in held if check.verdict != "pass"], stop=False)
            except (CheckFailed, Refused, Silent) as error:
                self.require(arm, [Check(evidence.current_step, "fail", str(error))], stop=False)
            except Rejected:
                pass
            finally:
                found.saw(sampler.samples)
                self.save()

    def require(self, arm: str, checks: Iterable[Check], *, stop: bool = True) -> None:
        """Record checks for the arm, not for the run: a challenger that fails one is a result, not an error."""
        evidence = self.journal.evidence
        for check in map(evidence.with_waivers, checks):
            self.progress.arms[arm].checks.append(check)
            evidence.note(f"{arm}: {check}")
            if stop and check.verdict != "pass" and not check.waived:
                raise Rejected(check.name)

    def save(self) -> None:
        trial, progress, evidence = self.trial, self.progress, self.journal.evidence
        evidence.attach(ABRecord(trial.rule, trial.work, trial.lane, progress.arm_summaries(), progress.samples))
        with evidence.writing():
            progress.save()
            write_whole(evidence.transcript.with_suffix(".csv"), samples_csv(progress.samples))

    def _measure(self, arm: str, number: int) -> None:
        trial, evidence = self.trial, self.journal.evidence
        replies = TimedReplies(lambda check: self.require(arm, [replace(check, name=f"{trial.lane}.{check.name}")]))
        with evidence.step("round", f"{number} of {arm}"):
            server = self._server(arm)
            target, deciding = Target(server, server.chat_model(trial.lane), silence_s=None), trial.rule.deciding
            guard = self.users.undisturbed
            try:
                samples = measure_arm(target, trial.work, arm, number, deciding, evidence.note, replies, guard).samples
            finally:
                self.progress.arms[arm].texts |= replies.texts
                for kind, text in replies.texts.items():
                    evidence.note(f"a reply {kind.replace('_', ' ')}: {text!r}", quiet=True)
            self.progress.samples += samples
            means = {s.metric: geometric_mean(t.value for t in samples if t.metric == s.metric) for s in samples}
            evidence.note(", ".join(f"{metric} {shown(mean)}" for metric, mean in means.items()))

    def _stage(self, arm: str) -> Stage:
        return self.stages.get(arm) or Stage(self.trial.releases[arm].with_awake([self.trial.lane]))

    def _server(self, arm: str) -> Server:
        release = self._stage(arm).release
        lane = release.shape.lanes[self.trial.lane]
        return Server(release.url, lane.answer_timeout_s, lane.accept.chat_options)

    def _divergence(self, arm: str) -> list[Check]:
        trial, found, most = self.trial, self.progress.arms[arm], self.trial.settings.max_kl
        why = "the server gave too few log-probabilities"
        try:
            with Elapsed("next-token probabilities"):
                found.tops = logprobs.read_tops(self._server(arm), trial.lane)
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
        trial, release, found = self.trial, self._stage(arm).release, self.progress.arms[arm]
        if (max_loss := trial.settings.max_accuracy_loss) is None:
            return []
        target, filed_under = Target.at(release.url, trial.lane), release.configuration(trial.lane)
        guard = self.journal.router.must_reach_candidate(trial.lane, TOOL)
        suites = run_tool(target, trial.settings.accuracy_args, filed_under, self.journal.evidence, guard)
        if (suite := next((suite for suite in suites if suite.suite == TOOL_SUITE), None)) is None:
            return [Finding("inconclusive", "ab.accuracy_args ran no tool scenarios").named("accuracy")]
        found.scenarios = suite.scenarios
        if arm == trial.incumbent:
            return [suite.finding().named("accuracy")]
        reference = self.progress.arms[trial.incumbent].scenarios
        return [paired_check(reference, found.scenarios, max_loss).named("accuracy")]
