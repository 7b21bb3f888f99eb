"""An arm's turn in an A/B: boot it, check it the first time, and measure it."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from seatrial.ab.answers import KL_SHARE, kl_prompts, questions_finding, read_more_tops
from seatrial.ab.disturbance import UserTraffic
from seatrial.ab.measurement import TimedReplies, measure_arm
from seatrial.ab.progress import ABProgress, ABRecord
from seatrial.ab.rule import levels_of
from seatrial.ab.summary import levels_line
from seatrial.ab.trial import ABTrial, samples_csv
from seatrial.base.errors import CheckFailed, CouldNotRun, Rejected
from seatrial.base.files import write_whole
from seatrial.base.verdict import Check, Finding, passes_if
from seatrial.box.drain import drain_lanes
from seatrial.box.journal import Journal
from seatrial.box.measured import measure_memory
from seatrial.box.sampler import Sampler
from seatrial.checks.acceptance import CheckList, release_checks, run_checks, stability_checks
from seatrial.client import logprobs
from seatrial.client.api import Refused, Server, Silent
from seatrial.probes.accuracy import TOOL_SUITE, paired_check
from seatrial.probes.accuracy_tool import TOOL, run_tool
from seatrial.probes.load_cell import LoadCell
from seatrial.probes.target import Target
from seatrial.quality.asking import ask_questions
from seatrial.rollout.staging import Stage, readmit
from seatrial.spec.release import Release


@dataclass
class ArmRunner:
    trial: ABTrial
    progress: ABProgress
    journal: Journal
    stages: dict[str, Stage] = field(default_factory=dict)  # by arm. One without a stage replaces what differs
    live: Release | None = None
    is_beside: bool = False  # the live lane goes on serving
    is_search: bool = False  # a trial of `tune`, which saves its own progress and runs only what decides

    def __post_init__(self) -> None:
        self.users = UserTraffic(self.journal.router, self.trial.lane, self.journal.evidence.note)
        self.loads: dict[str, LoadCell] = {}  # each arm's latest
        self._kl_prompts, self._spare_s = kl_prompts(self.trial), dict[str, float]()

    def take(self, arm: str, number: int, *, with_checks: bool = True) -> None:
        """Boot, check and measure the arm. A failed check is saved in its progress, and does not end the run."""
        began = time.monotonic()
        stage, found, evidence = self._stage(arm), self.progress.arms[arm], self.journal.evidence
        release, kept = stage.release, stage.make_room(self.journal)  # first: the last arm's memory is not this one's
        replicas = release.replicas_of(self.trial.lane)
        if not self.is_beside and (own := [kept[name] for name in replicas if name in kept]):  # measured without users
            drain_lanes(own, self.journal.router, evidence)
        with Sampler(release.board) as sampler:
            try:
                healthy = stage.bring_up(self.journal)
                if self.live:  # a lane that had to restart to make room
                    readmit(self.live, release, set(release.lanes) - set(replicas), self.journal)
                if not found.accepted and with_checks:
                    self._check(arm, stage.own(release_checks(release, healthy, sampler)))
                try:
                    self._measure(arm, number)
                    self._compare_in_spare_time(arm, time.monotonic() - began)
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
        if self.is_search:
            return
        trial, progress, evidence = self.trial, self.progress, self.journal.evidence
        evidence.attach(ABRecord(trial.rule, trial.work, trial.lane, progress.arm_summaries(), progress.samples))
        with evidence.writing():
            progress.save()
            write_whole(evidence.transcript.with_suffix(".csv"), samples_csv(progress.samples))

    def _measure(self, arm: str, number: int) -> None:
        trial, evidence = self.trial, self.journal.evidence
        replies = TimedReplies(lambda check: self.require(arm, [replace(check, name=f"{trial.lane}.{check.name}")]))
        with evidence.step("round", f"{number} of {arm}"):
            asked = (self._target(arm), trial.work, arm, number, trial.rule.deciding)
            try:
                samples = measure_arm(*asked, evidence.note, replies, self.users.undisturbed, trial.traffic).samples
            finally:
                self.progress.arms[arm].texts |= replies.texts
                for kind, text in replies.texts.items():
                    evidence.note(f"a reply {kind.replace('_', ' ')}: {text!r}", quiet=True)
            self.progress.samples += samples
            self.loads |= {arm: replies.load} if replies.load else {}
            evidence.note(levels_line(levels_of(samples)))

    def _stage(self, arm: str) -> Stage:
        return self.stages.get(arm) or Stage(self.trial.releases[arm].with_awake([self.trial.lane]))

    def _target(self, arm: str) -> Target:
        server = self._server(arm)
        return Target(server, server.chat_model(self.trial.lane), silence_s=None)

    def _server(self, arm: str) -> Server:
        release = self._stage(arm).release
        lane = release.shape.lanes[self.trial.lane]
        return Server(release.url, lane.answer_timeout_s, lane.accept.chat_options)

    def _check(self, arm: str, checks: CheckList) -> None:
        found, evidence = self.progress.arms[arm], self.journal.evidence
        with evidence.step("accept", arm):
            self.require(arm, run_checks(checks))
            memory, _ = measure_memory(self._stage(arm).release, self.trial.lane, self.journal)
            found.kv_tokens, found.kv_gib = memory["kv_tokens"], memory["kv_gib"]
            self.require(arm, self._divergence(arm))
        if questions := self.trial.questions:
            with evidence.step("questions", arm):
                found.answers = ask_questions(self._target(arm), questions, users=self.trial.work.concurrency)
                self.require(arm, [questions_finding(self.trial, self.progress.arms, arm).named("questions")])
        self.require(arm, self._accuracy(arm))
        found.accepted = True

    def _divergence(self, arm: str) -> list[Check]:
        if (most := self.trial.settings.max_kl) is None:
            return []
        why, arms = self._compare_tops(arm, math.inf), self.progress.arms
        if arm == self.trial.incumbent:
            return []
        compared = min(len(arms[arm].tops), len(arms[self.trial.incumbent].tops))
        if (divergence := arms[arm].divergence) is None or compared < len(self._kl_prompts):
            return [Check("kl", "inconclusive", why or "the server gave too few log-probabilities")]
        return [Check("kl", passes_if(divergence.kl <= most), f"{divergence}; the limit is {most:g}")]

    def _compare_in_spare_time(self, arm: str, turn_s: float) -> None:
        """Go on with a comparison that decides nothing, in its share of the time. What it leaves is carried over."""
        found, evidence = self.progress.arms[arm], self.journal.evidence
        if self.is_search or self.trial.settings.max_kl is not None or len(found.tops) >= len(self._kl_prompts):
            return
        ttfts_s = [s.value for s in self.progress.samples if (s.arm, s.metric) == (arm, "ttft_s")]
        allowed_s, began = self._spare_s.get(arm, 0) + KL_SHARE * turn_s, time.monotonic()
        with evidence.step("probabilities", arm):
            why = self._compare_tops(arm, allowed_s, max(ttfts_s, default=0) / self.trial.work.depth)
            done = f"{len(found.tops)} of {len(self._kl_prompts)} prompts so far"
            evidence.note(why or (f"{done}: {found.divergence}" if found.divergence else done))
        self._spare_s[arm] = allowed_s - (time.monotonic() - began)

    def _compare_tops(self, arm: str, allowed_s: float, token_s: float = 0) -> str:
        """Read more of the arm's probabilities, and compare all that there are. Return why it could not."""
        arms, why = self.progress.arms, ""
        try:
            read_more_tops(self._server(arm), self.trial.lane, self._kl_prompts, arms[arm].tops, allowed_s, token_s)
        except CouldNotRun as error:
            why = str(error)
        reference = arms[self.trial.incumbent].tops
        for found in (found for name, found in arms.items() if name != self.trial.incumbent):
            count = min(len(reference), len(found.tops))
            found.divergence = logprobs.compare(reference[:count], found.tops[:count])
        return why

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
