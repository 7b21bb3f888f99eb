"""The steps of tuning, which tasks.py chains: plan, fetch, search, compare and adopt."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from seatrial.ab.adoption import plan_edit
from seatrial.ab.deadline import Deadline
from seatrial.ab.downtime import PastTimings, held_back_s
from seatrial.ab.request import ABRequest
from seatrial.ab.steps import ABSteps
from seatrial.base.console import say
from seatrial.base.errors import BadInput, Rejected
from seatrial.base.files import content_hash
from seatrial.base.stats import LEAST_ROUNDS
from seatrial.base.tables import clock
from seatrial.base.verdict import Check, Verdict
from seatrial.base.waivers import as_flags
from seatrial.box import preflight
from seatrial.checks.readiness import Readiness
from seatrial.quality.answers import compare, least_questions
from seatrial.render.renderer import render_release
from seatrial.rollout.detach import Detached, detach
from seatrial.rollout.fetch import prepare_trial
from seatrial.rollout.request import Rollout
from seatrial.rollout.session import BoxSession
from seatrial.spec.experiments import as_arm
from seatrial.tune.progress import TuneProgress, TuneRecord, TuneTrial
from seatrial.tune.request import TuneRequest
from seatrial.tune.search import Search
from seatrial.tune.space import Point, shown_settings
from seatrial.tune.summary import Tuned, plan_text, trial_line, trial_s
from seatrial.tune.trial_runner import TrialRunner, first_failure

FETCHED_KEYS = (
    "engine",
    "model",
    "revision",
    "quantization",
    "gguf_file",
    "mmproj",
    "image",
    "kv_scales",
    "kv_cache",
    "adapter",
    "workers",
)
MAX_RULED_OUT = 1000
MAX_STARTS = 2  # of one trial. If the run died in each, its settings may be what takes the box down


class TuneSteps:
    """Call the steps in order, inside `with steps.session`. The session restores the live release at the end."""

    def __init__(self, request: TuneRequest, *, yes: bool = False) -> None:
        self.request, self._base = request, request.base_trial
        self._incumbent = self._base.releases[request.lane]
        self.session = BoxSession(f"the tuning of {request.lane}", self._incumbent.runtime, yes=yes)
        self.session.outcome_on_error = self._outcome_on_error
        self._search = Search(request.space, seed=int(request.key, 16))
        self._ab: ABSteps | None = None

    def confirm(self) -> str:
        """Show the space, the rule and the expected downtime, and ask for confirmation. Return that plan."""
        request, box = self.request, self.session.box
        preflight.require_all(self._incumbent, request.source.copied_files, box)
        for key, examples in request.examples.items():
            for example, release in zip(examples, request.example_releases[key], strict=True):
                preflight.require_files(release, example.copied_files)
        if request.adopt:
            plan_edit(request.source, request.lane)
        if (loss := self._base.settings.max_quality_loss) and len(self._base.questions) < least_questions(loss):
            raise BadInput(
                f"{request.source.path}: ab.max_quality_loss: no trial could pass, since it takes "
                f"{least_questions(loss)} questions to show that. Add questions, or raise it."
            )
        self._progress, self._past = TuneProgress(key=request.key).resumed(), PastTimings(self._base, box)
        costs, limit_s = self._past.costs(), request.settings.max_hours * 3600
        if (least_s := trial_s(costs, 1) + costs.rounds_s(LEAST_ROUNDS, 2, 2) + (costs.restore_s or 0)) > limit_s:
            raise BadInput(
                f"By earlier runs, one trial and the shortest A/B take {clock(least_s)}, and the limit is "
                f"{clock(limit_s)}. Raise tune.max_hours, or lower ab.depth_tokens."
            )
        is_live = any(seen.running for seen in box.observed)
        say(plan := plan_text(request, self._progress, costs, is_live=is_live))
        if is_live:
            self.session.confirm("Continue?")
        return plan

    def plan(self) -> None:
        """Ask for confirmation, and open the run."""
        plan = self.confirm()
        self.session.begin("tune", self._incumbent, self.request.waivers)
        self.session.evidence.describe(plan)
        for trial in self._progress.trials:
            self._learn(trial)

    def fetch(self) -> None:
        """Fetch each model and image of the space, and look for misspelt flags, while the live release serves."""
        request, session = self.request, self.session
        fits = prepare_trial(self._incumbent, request.source.copied_files, session.box, session.journal)
        session.evidence.require(fits.named("budget"))
        fetched = {key: values for key, values in request.space.values.items() if key in FETCHED_KEYS}
        for values in itertools.product(*fetched.values()) if fetched else ():
            try:
                source = request.example(dict(zip(fetched, values, strict=True)))
            except BadInput:  # a trial of these is ruled out
                continue
            prepare_trial(render_release(source, request.runtime), source.copied_files, session.box, session.journal)
        for key in (key for key in request.space.values if key.startswith("args.")):
            self._require_flag(key)

    def search(self) -> None:
        """Run trials, until the limit of trials or of time, or the end of the space."""
        progress, self._runner = self._progress, TrialRunner(self.request, self._progress, self.session)
        self._deadline = Deadline(self.request.settings.max_hours * 3600)
        try:
            with self._deadline:
                while not self._is_searched and self._has_time_for_a_trial():
                    if asked := self._next_trial():
                        self._try(asked)
                    else:
                        progress.searched_for = self.request.settings.max_trials
        except KeyboardInterrupt:
            if not self._deadline.has_struck:
                raise
            self.session.go_on_after_interrupt()
        if not self._is_searched:
            self.session.evidence.note("The search ends here, to leave time for the A/B and the restore.")

    def compare(self) -> None:
        """Decide by a fresh A/B of the best trial against the incumbent. The trial's own figures have had luck."""
        request, progress, best = self.request, self._progress, self._best()
        if best is None or best.number == 0:
            self._keep_without_an_ab()
            return
        progress.searched_for = self.request.settings.max_trials
        self._save()
        trial = request.trial_against(request.challenger, request.varied(request.challenger, best.settings))
        arms = {request.challenger: as_arm(request.lane, best.settings)}
        hours_left = request.settings.max_hours - self._deadline.spent_s / 3600
        trial = replace(trial, max_hours=max(hours_left, 0), own_key=content_hash([request.key, best.point]))
        ab = ABRequest(trial, request.adopt, request.waivers, arms)
        self._ab = ABSteps(ab, session=self.session)
        about = f"{request.challenger} is trial {best.number}, with {shown_settings(best.settings)}."
        self._ab.join(about, self._past, self._runner.users, self._deadline.spent_s)
        self._ab.measure()
        self._ab.decide()
        if not self._ab.can_resume:
            progress.path.unlink(missing_ok=True)

    def adopt(self, roll_out: Callable[..., Rollout]) -> None:
        """Write a winner's settings into the shape and roll it out, if --adopt was given."""
        if self._ab:
            self._ab.adopt(roll_out)

    def result(self) -> Tuned:
        trials, best, recorded = self._progress.trials, self._best(), self.session.recorded
        is_decided = any(check.name == "decision" and check.verdict == "pass" for check in recorded.checks)
        tuned = Tuned(
            **vars(recorded),
            decision="keep" if is_decided else "inconclusive",
            winner=self.request.lane if is_decided else None,
            best=best.settings if best else None,
            trials=[trial for trial in trials if trial.point is not None],
            incumbent=trials[0] if trials else None,
        )
        if self._ab is None:
            return tuned
        compared = vars(self._ab.result())
        keys = ("verdict", "exit_code", "decision", "winner", "challengers", "rounds", "adoption")
        return replace(tuned, **{key: compared[key] for key in keys})

    @property
    def _is_searched(self) -> bool:
        return self._progress.is_searched(self.request.settings.max_trials)

    def _require_flag(self, key: str) -> None:
        """Refuse a flag with none of whose values the engine would start."""
        for release in self.request.example_releases[key]:
            checks = Readiness.of_plan(release, [self.request.lane], is_on_the_board=True, has_its_files=False).run()
            if (failure := first_failure(checks, self.session.evidence)) is None:
                return
        if failure:
            self.session.evidence.require(failure)

    def _has_time_for_a_trial(self) -> bool:
        """Hold back the time for the restore, and up to half of the whole for the A/B."""
        base, costs = self._base, self._past.costs_after(self.session.evidence.run.steps)
        ab_s = min(costs.rounds_s(base.rule.rounds, 2, 2) + (costs.switch_s or 0), base.max_hours * 3600 / 2)
        self._deadline.hold_back(held_back_s(costs, base, self.request.adopt) + ab_s)
        return not self.session.journal.run.touched or trial_s(costs) < self._deadline.left_s

    def _next_trial(self) -> TuneTrial | None:
        request, progress = self.request, self._progress
        if not progress.trials:
            point = request.incumbent_point
        elif (
            progress.boots >= request.settings.max_trials
            or len(progress.trials) - progress.boots > MAX_RULED_OUT
            or (point := self._search.next_point()) is None
        ):
            return None
        return TuneTrial(len(progress.trials), request.space.settings(point) if point else {}, point, "inconclusive")

    def _try(self, asked: TuneTrial) -> None:
        progress, evidence = self._progress, self.session.evidence
        most = min(self.request.settings.max_trials, self.request.space.count)
        title = f"Trial {asked.number}: {shown_settings(asked.settings)}" if asked.number else "The lane as it is"
        evidence.note(f"{title}. {progress.boots} of at most {most} are done.")
        if progress.starts >= MAX_STARTS and asked.number:
            trial = replace(asked, state="failed", reason=f"the run died {MAX_STARTS} times while it tried them")
        else:
            progress.starts += 1
            self._save()
            try:
                trial = self._runner.run(asked, partial(self._is_hopeless, asked.point))
            finally:  # only a kill or a power cut leaves it counted
                progress.starts -= 1
                with suppress(OSError):
                    progress.save()
        evidence.note(f"{title}: {trial_line(trial)}")
        if not asked.number and (fault := self._fault_of_incumbent(trial)):
            progress.path.unlink(missing_ok=True)
            evidence.add_check(fault)
            raise Rejected(fault.name)
        progress.trials, progress.starts = [*progress.trials, trial], 0
        self._learn(trial)
        self._save()

    def _fault_of_incumbent(self, trial: TuneTrial) -> Check | None:
        if trial.state != "passed":
            detail = (
                f"the lane as it is did not pass its own checks, so nothing can be compared with it. {trial.reason}"
            )
            return Check("incumbent", "fail" if trial.state == "failed" else "inconclusive", detail)
        if (loss := self._base.settings.max_quality_loss) and (found := self._progress.incumbent):
            with_itself = compare(found.answers, found.answers, ("a trial", self.request.lane), loss)
            return None if with_itself.verdict == "pass" else Check("incumbent", "inconclusive", with_itself.sentence)
        return None

    def _is_hopeless(self, point: Point | None, scores: list[float]) -> bool:
        return point is not None and self._search.is_hopeless(point, scores)

    def _learn(self, trial: TuneTrial) -> None:
        if trial.point is not None and trial.state in ("passed", "cut short"):
            self._search.add(trial.point, trial.scores, has_passed=trial.state == "passed")
        elif trial.point is not None:
            self._search.failed.add(trial.point)

    def _best(self) -> TuneTrial | None:
        point = self._search.best()
        return next((trial for trial in self._progress.trials if point and trial.point == point), None)

    def _save(self) -> None:
        request, best, evidence = self.request, self._best(), self.session.evidence
        searched = (request.lane, self._base.rule.deciding, request.space.count, self._progress.trials)
        evidence.attach(TuneRecord(*searched, best.number if best else None), "tune")
        with evidence.writing():
            self._progress.save()

    def _keep_without_an_ab(self) -> None:
        progress, lane = self._progress, self.request.lane
        states = [trial.state for trial in progress.trials[1:]]
        verdict: Verdict = "inconclusive"
        if not self._is_searched:
            outcome = f"The time ran out after {progress.boots} trials, with none ahead. Raise tune.max_hours to go on."
        elif unsure := states.count("inconclusive"):
            outcome = f"No trial that passed is ahead of {lane}, and {unsure} could not be judged."
        elif {"passed", "cut short"} & set(states):
            verdict, outcome = "pass", f"keep {lane}. As it is, it was the best of {progress.boots} trials."
        else:
            verdict, outcome = "pass", f"keep {lane}. None of the {len(states)} other combinations passed."
        self.session.conclude(outcome)
        self._save()
        if self._is_searched:
            progress.path.unlink(missing_ok=True)
        self.session.evidence.add_check(Check("decision", verdict, outcome))

    def _outcome_on_error(self) -> str:
        resumes = " The same command resumes." if self._progress.path.exists() else ""
        return f"Stopped after {self._progress.boots} trials.{resumes}"


def detach_tune(request: TuneRequest, *, yes: bool = False) -> Detached:
    steps = TuneSteps(request, yes=yes)
    with steps.session:
        steps.confirm()
    flags = [f"--shape={request.source.path}", f"--runtime={request.base_trial.releases[request.lane].runtime}"]
    return detach("run_tune", *flags, *(["--adopt"] if request.adopt else []), *as_flags(request.waivers))
