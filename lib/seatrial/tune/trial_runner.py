"""One trial on the box: rule its settings out if that needs no boot, else boot, measure and check them."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean

from seatrial.ab.arm_runner import ArmRunner
from seatrial.ab.disturbance import UserTraffic
from seatrial.ab.progress import ABProgress, ArmProgress
from seatrial.ab.rule import levels_of
from seatrial.ab.trial import BETTER, ABTrial
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.verdict import Check
from seatrial.box.budget_plan import plan_budget
from seatrial.box.live import observe
from seatrial.checks.readiness import Readiness
from seatrial.checks.worker_checks import WorkerChecks, prepare_workers
from seatrial.evidence.writer import Evidence
from seatrial.render.store import store_release
from seatrial.rollout.fetch import fetch_release
from seatrial.rollout.session import BoxSession
from seatrial.tune.progress import TrialState, TuneProgress, TuneTrial
from seatrial.tune.request import TuneRequest

MEASUREMENTS = 3  # of one boot
ZERO_GOODPUT = 0.25  # requests of a measurement. So of settings that all miss the target, the faster are nearer


@dataclass
class TrialRunner:
    request: TuneRequest
    progress: TuneProgress
    session: BoxSession

    def __post_init__(self) -> None:
        self.users = UserTraffic(self.session.journal.router, self.request.lane, self.session.evidence.note)

    def run(self, asked: TuneTrial, is_hopeless: Callable[[list[float]], bool]) -> TuneTrial:
        """Return the trial with what it found. `is_hopeless` judges its scores so far."""
        request, began = self.request, time.monotonic()
        arm = f"trial-{asked.number}" if asked.number else request.lane
        try:
            ab = request.trial_against(arm, request.varied(arm, asked.settings)) if asked.number else request.base_trial
            failure = first_failure(self._prepare(ab, arm), self.session.evidence) if asked.number else None
        except BadInput as error:
            return replace(asked, state="ruled out", reason=str(error))
        if failure:
            return replace(asked, state="ruled out", reason=f"{failure.name}: {failure.detail}")
        return replace(self._measured(asked, ab, arm, is_hopeless), seconds=round(time.monotonic() - began, 1))

    def _prepare(self, ab: ABTrial, arm: str) -> Iterator[Check]:
        """Get the settings ready to boot, and yield each check that can rule them out beforehand."""
        release, observed = ab.releases[arm], observe(self.session.journal.state)
        yield plan_budget(release, observed).finding().named("budget")
        store_release(release, ab.sources[arm].copied_files)
        fetch_release(release, observed)
        yield from Readiness.of_plan(release, [ab.lane], is_on_the_board=True, has_its_files=True).run()
        if release.services[ab.lane].workers:
            yield WorkerChecks(release, ab.lane, may_install=True).free().named(f"{ab.lane}.workers")
            yield from prepare_workers(release, ab.lane)

    def _measured(
        self, asked: TuneTrial, ab: ABTrial, arm: str, is_hopeless: Callable[[list[float]], bool]
    ) -> TuneTrial:
        """Measure once before the checks, which may take longer than the boot and are lost on a poor trial."""
        found = ArmProgress(release=ab.releases[arm].hash)
        saved = ABProgress(key=ab.key, arms={ab.lane: self.progress.incumbent or found, arm: found})
        stage = self.session.stage(ab.releases[arm].with_awake([ab.lane]))
        runner = ArmRunner(ab, saved, self.session.journal, {arm: stage}, self.session.box.live, is_search=True)
        runner.users, scores, trial = self.users, list[float](), replace(asked, state="passed")
        for number in range(1, MEASUREMENTS + 1):
            try:
                runner.take(arm, number, with_checks=number > 1 or not asked.number)
            except CouldNotRun as error:
                runner.require(arm, [Check("measurement", "inconclusive", str(error))], stop=False)
            if fault := found.fault:
                state: TrialState = "failed" if fault.verdict == "fail" else "inconclusive"
                trial = replace(trial, state=state, reason=f"{fault.name}: {fault.detail}")
                break
            scores.append(_score(runner, arm, number))
            if asked.number and number < MEASUREMENTS and is_hopeless(scores):
                trial = replace(trial, state="cut short", reason="it is clearly behind the best so far")
                break
        if not asked.number:
            self.progress.incumbent = found
        metrics = {metric: round(level, 6) for metric, level in levels_of(saved.samples).items()}
        latency_ms = runner.loads[arm].e2e_ms.p50 if arm in runner.loads else None
        return replace(trial, metrics=metrics, latency_ms=latency_ms, scores=scores)


def first_failure(checks: Iterable[Check], evidence: Evidence) -> Check | None:
    """Return the first check that fails and is not waived. Those after it are not run."""
    return next((c for c in map(evidence.with_waivers, checks) if c.verdict == "fail" and not c.waived), None)


def _score(runner: ArmRunner, arm: str, number: int) -> float:
    """Return the mean logarithm of one measurement's deciding metrics. Higher is better."""
    levels, logs = levels_of(sample for sample in runner.progress.samples if sample.round == number), []
    for metric in runner.trial.rule.deciding:
        level = levels[metric] or ZERO_GOODPUT / runner.loads[arm].wall_s
        logs.append(math.log(level) * (1 if BETTER[metric] == "higher" else -1))
    return fmean(logs)
