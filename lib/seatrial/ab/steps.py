"""The steps of an A/B, which tasks.py chains: plan, fetch, measure, decide and adopt."""

from collections.abc import Callable
from dataclasses import replace

from seatrial.ab.adoption import Edit, plan_edit
from seatrial.ab.answers import comparisons, how_answers_differ
from seatrial.ab.arm_runner import ArmRunner
from seatrial.ab.deadline import Deadline
from seatrial.ab.disturbance import UserTraffic
from seatrial.ab.downtime import Costs, PastTimings, held_back_s
from seatrial.ab.plan import confirm_downtime, plan_handovers, who_is_down, why_refused
from seatrial.ab.progress import ABRecord, load_progress
from seatrial.ab.request import ABRequest, Compared
from seatrial.ab.rule import Judgement, judge, next_round
from seatrial.ab.summary import arms_table, conclusion, gains_table
from seatrial.ab.trial import ABTrial
from seatrial.base.console import say
from seatrial.base.errors import CouldNotRun, Rejected
from seatrial.base.tables import clock
from seatrial.base.verdict import Check
from seatrial.base.waivers import as_flags
from seatrial.box.sampler import Sampler
from seatrial.quality.record import QualityRecord
from seatrial.render.shapefile import load_shape
from seatrial.render.store import store_release
from seatrial.rollout.detach import Detached, detach
from seatrial.rollout.fetch import prepare_trial
from seatrial.rollout.request import Rollout, RolloutRequest
from seatrial.rollout.session import BoxSession
from seatrial.spec.release import Release
from seatrial.spec.replicas import lane_name

OUT_OF_TIME = "The time ran out before a decision. The same command resumes."


class ABSteps:
    """Call the steps in order, inside `with steps.session`. The session restores the live release at the end."""

    def __init__(self, request: ABRequest, *, yes: bool = False, session: BoxSession | None = None) -> None:
        """With the `session` of a run that has begun, call `join` in place of `plan` and `fetch`."""
        self.request, self.trial = request, request.trial
        self.session = session or _session_for(request.trial, yes)
        if session is None:
            self.session.outcome_on_error = self._outcome_on_error
        self._about, self._down_before_s = "", 0.0
        self._is_decided = False
        self._adoption: Rollout | None = None

    def plan(self) -> None:
        """Show the rule and the expected downtime, and ask for confirmation."""
        trial, session = self.trial, self.session
        self._progress, self._past, summary = confirm_downtime(self.request, session)
        session.begin("ab", trial.releases[trial.incumbent], self.request.waivers)
        self._runner = ArmRunner(trial, self._progress, session.journal)
        session.evidence.attach(ABRecord(trial.rule, trial.work, trial.lane))
        session.evidence.describe(summary)

    def join(self, about: str, past: PastTimings, users: UserTraffic, down_s: float) -> None:
        """Go on from a run that has fetched the arms and taken their lane down. `about` says what the challenger is."""
        trial, session = self.trial, self.session
        self._progress, self._past, self._about = load_progress(trial), past, f" {about}"
        self._down_before_s = down_s
        stages = {arm: session.stage(release.with_awake([trial.lane])) for arm, release in trial.releases.items()}
        for arm, release in trial.releases.items():
            store_release(release, trial.sources[arm].copied_files)
        self._runner = ArmRunner(trial, self._progress, session.journal, stages, session.box.live)
        self._runner.users = users
        session.evidence.attach(ABRecord(trial.rule, trial.work, trial.lane))
        session.evidence.note(f"The A/B begins. {about}")

    @property
    def can_resume(self) -> bool:
        return self._progress.path.exists()

    def fetch(self) -> None:
        """Fetch every arm while the live release still serves, and rule out those that cannot fit."""
        for arm, source in self.trial.sources.items():
            fits = prepare_trial(self.trial.releases[arm], source.copied_files, self.session.box, self.session.journal)
            self._runner.require(arm, [fits.named("budget")], stop=False)

    def measure(self) -> None:
        """Boot, check and measure the arms in alternating rounds, until the rule or the time limit ends them."""
        deadline = Deadline(self.trial.max_hours * 3600)
        with Sampler(self.trial.source.board) as sampler:
            try:
                with deadline:
                    self._is_complete = self._run_rounds(deadline)
            except KeyboardInterrupt:
                if not deadline.has_struck:
                    raise
                self._is_complete = False
            finally:
                self.session.evidence.attach(sampler.samples, "samples")

    def decide(self) -> None:
        """Apply the rule to the whole rounds, and record the decision."""
        trial, progress, evidence, judgement = self.trial, self._progress, self.session.evidence, self._judge()
        undecided = "No decision." if self._is_complete else OUT_OF_TIME
        self.session.conclude((self._conclusion() if judgement.winner else undecided) + self._caveat())
        self._runner.save()
        evidence.attach(QualityRecord(comparisons(trial, progress.arms) or None))
        if self._is_complete or judgement.winner:
            progress.path.unlink(missing_ok=True)
        if fault := progress.arms[trial.incumbent].fault:
            detail = f"{trial.incumbent} did not pass its own checks, so nothing can be compared with it."
            evidence.add_check(Check("incumbent", fault.verdict, f"{detail} {fault.name}: {fault.detail}"))
            raise Rejected("incumbent")
        with evidence.step("decide"):
            evidence.note(f"{arms_table(progress.arms)}\n{gains_table(judgement)}", quiet=True)
            evidence.attach(ABRecord(trial.rule, trial.work, trial.lane, judgement=judgement, rounds=progress.rounds))
            evidence.add_check(Check("decision", "pass" if judgement.winner else "inconclusive", self._conclusion()))
            self._is_decided = True

    def adopt(self, roll_out: Callable[..., Rollout]) -> None:
        """Write a winning challenger into the shape and roll it out from the arm that is up, if --adopt was given."""
        trial, judgement = self.trial, self._judge()
        if not (self.request.adopt and judgement.decision == "adopt" and (winner := judgement.winner)):
            return
        if load_shape(trial.source.path).hash != trial.source.hash:
            raise CouldNotRun(f"{trial.source.path} changed during the A/B, so {winner} was not written into it.")
        edit = plan_edit(trial.source, winner, self.request.unwritten_arms.get(winner))
        try:
            request = self._write_shape(edit, trial.releases[winner])
            successor = self.session.successor(
                f"{self._conclusion()}{self._caveat()} A rollout of {edit.path} follows."
            )
            self._adoption = roll_out(request, session=successor)
        finally:
            if self._adoption is None or self._adoption.verdict != "pass":
                edit.undo()
                say(f"{edit.path} is as it was before.")

    def result(self) -> Compared:
        recorded, judgement, adoption = self.session.recorded, self._judge(), self._adoption
        if not self._is_decided:
            judgement.decision, judgement.winner = "inconclusive", None
        if adoption:
            recorded = replace(recorded, verdict=adoption.verdict, exit_code=adoption.exit_code)
        return Compared(
            **vars(recorded),
            **vars(judgement),
            rounds=self._progress.rounds,
            arms=self._progress.arm_summaries(),
            samples=recorded.transcript.with_suffix(".csv"),
            adoption=adoption,
        )

    def _conclusion(self) -> str:
        return conclusion(self._judge(), how_answers_differ(self.trial, self._progress.arms))

    def _caveat(self) -> str:
        lanes = self._runner.users.background
        return self._about + (f" It was measured while {lanes} served users." if lanes else "")

    def _run_rounds(self, deadline: Deadline) -> bool:
        """Return True if the rule ended the rounds, and False if the time did."""
        trial, progress = self.trial, self._progress
        if self._next_arms() and not self._runner.stages:
            self._stage_arms()
        while arms := self._next_arms():
            costs = self._reserve_restore_time(deadline)
            if self.session.journal.run.touched:
                round_s = costs.rounds_s(1, len(arms), sum(not progress.arms[arm].accepted for arm in arms))
                most_s = max(min(round_s * (trial.rule.rounds - progress.rounds), deadline.left_s), 0)
                spent_s = self._down_before_s + deadline.spent_s
                so_far = f"{'running' if self._runner.is_beside else 'down'} for {clock(spent_s)}"
                self.session.evidence.note(f"{so_far}, and at most {clock(most_s)} of rounds to go")
                if round_s > deadline.left_s:
                    return False
            for arm in arms:
                if self._next_arms():  # else a failed check has decided it in mid-round
                    self._runner.take(arm, progress.rounds + 1)
                    self._reserve_restore_time(deadline)
            progress.rounds += 1
            self._runner.save()
        return True

    def _stage_arms(self) -> None:
        """Decide which live lanes stay up, now that each arm's files can be read. Their lane stays for all or none."""
        trial, session, runner = self.trial, self.session, self._runner
        arms = [arm for arm, found in self._progress.arms.items() if not found.fault]
        handovers = plan_handovers(trial, session.box, arms)
        if refusal := why_refused(handovers):  # the shape was sound when the run began
            raise CouldNotRun(refusal)
        runner.is_beside = not any(trial.lane in map(lane_name, found.replaced) for found in handovers.values())
        session.evidence.note(who_is_down(trial.lane, handovers, session.box.live), quiet=session.box.live is None)
        for arm, handover in handovers.items():
            beside = [lane for lane in handover.beside if runner.is_beside or lane_name(lane) != trial.lane]
            runner.stages[arm] = session.stage(trial.releases[arm].with_awake([trial.lane]), beside)
        runner.live = session.box.live

    def _reserve_restore_time(self, deadline: Deadline) -> Costs:
        costs = self._past.costs_after(self.session.evidence.run.steps)
        deadline.hold_back(held_back_s(costs, self.trial, self.request.adopt))
        return costs

    def _next_arms(self) -> list[str]:
        progress, rule = self._progress, self.trial.rule
        barred = [arm for arm, found in progress.arms.items() if found.fault]
        if rule.arms[0] in barred:
            return []
        arms = next_round(progress.rounds + 1, rule, self._judge(), barred)
        # A challenger's checks compare it with the incumbent, which must then have gone before it.
        return arms if progress.arms[rule.arms[0]].accepted else sorted(arms, key=rule.arms.index)

    def _judge(self) -> Judgement:
        progress = self._progress
        whole = [sample for sample in progress.samples if sample.round <= progress.rounds]
        return judge(whole, self.trial.rule, {arm: found.acceptance for arm, found in progress.arms.items()})

    def _write_shape(self, edit: Edit, measured: Release) -> RolloutRequest:
        with self.session.evidence.step("adopt"):
            edit.write()
            request = RolloutRequest.of_shape(load_shape(edit.path), measured.runtime)
            if any(request.release.services[name].hash != measured.services[name].hash for name in measured.lanes):
                raise CouldNotRun(f"{edit.path} could not be edited to serve what was measured. Edit it by hand.")
            self.session.evidence.note("\n".join([f"wrote {edit.path}", *edit.notes]))
        return replace(request, waivers=self.request.waivers)

    def _outcome_on_error(self) -> str:
        resumes = " The same command resumes." if self.can_resume else ""
        return f"Stopped after {self._progress.rounds} rounds.{resumes}"


def detach_ab(contest: ABRequest, *, yes: bool = False) -> Detached:
    trial = contest.trial
    with _session_for(trial, yes) as session:
        confirm_downtime(contest, session)
    flags = [f"--arms={','.join(trial.rule.arms)}", f"--shape={trial.source.path}", f"--depth={trial.work.depth}"]
    flags += [f"--rounds={trial.rule.rounds}", f"--max-hours={trial.max_hours}"]
    flags += ["--adopt"] if contest.adopt else []
    return detach("run_ab", *flags, f"--runtime={trial.releases[trial.incumbent].runtime}", *as_flags(contest.waivers))


def _session_for(trial: ABTrial, yes: bool) -> BoxSession:
    return BoxSession(f"the A/B of {', '.join(trial.rule.arms)}", trial.releases[trial.incumbent].runtime, yes=yes)
