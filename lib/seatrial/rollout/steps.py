"""The steps of a rollout, which tasks.py chains: plan, fetch, budget, boot, accept, commit and retire."""

from dataclasses import replace

from seatrial.base.cluster import attached
from seatrial.base.console import say
from seatrial.base.errors import Rejected
from seatrial.base.waivers import as_flags
from seatrial.box import preflight
from seatrial.box.attachment import attach_for
from seatrial.box.boot import restart_gateway, stop
from seatrial.box.boot_failures import NoPlace
from seatrial.box.live import observe
from seatrial.box.measured import record_memory
from seatrial.box.rolling import turns_of
from seatrial.box.sampler import Sampler
from seatrial.box.waking import last_check
from seatrial.checks import adapter_checks
from seatrial.checks.acceptance import (
    CheckList,
    first_checks,
    record_box,
    run_checks,
    serving_checks,
    stability_checks,
)
from seatrial.checks.turns import ChecksInTurns
from seatrial.render.renderer import with_routes_file
from seatrial.render.store import store_release
from seatrial.rollout.detach import Detached, detach
from seatrial.rollout.fetch import preflight_and_fetch
from seatrial.rollout.plan import Plan, plan_release
from seatrial.rollout.request import Rollout, RolloutRequest, example_curl
from seatrial.rollout.session import BoxSession
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release
from seatrial.spec.replicas import lane_name
from seatrial.spec.shape import GATEWAY


class RolloutSteps:
    """Call the steps in order, inside `with steps.session`. A step that fails raises, and the session restores."""

    def __init__(self, request: RolloutRequest, *, yes: bool = False, session: BoxSession | None = None) -> None:
        self.request, self.release = request, with_routes_file(request.release)
        self.session = session or _session_for(request, yes)
        self.session.note_after_restore = "Rolled back."
        self._healthy: dict[str, Observed] = {}

    def plan(self) -> None:
        """Show what will change and ask for confirmation. A shape that cannot fit is rejected before any download."""
        request, session = self.request, self.session
        self._plan = plan = plan_and_confirm(request, session)
        session.begin(request.kind, self.release, request.waivers)
        session.evidence.describe(plan.summary())
        session.evidence.attach(plan.budget, "budget")
        if plan.verdict == "fail" and not any(waiver.covers("budget") for waiver in request.waivers):
            session.evidence.require(plan.finding().named("budget"))

    def fetch(self) -> None:
        """Download, convert and build everything while the live release still serves."""
        session, evidence = self.session, self.session.evidence
        preflight_and_fetch(self.release, self.request.copied_files, session.box, self._plan, session.journal)
        refusals = map(evidence.with_waivers, adapter_checks.refusals(self.release))
        if refused := [check for check in refusals if not check.waived]:
            raise Rejected(", ".join(evidence.add_check(check).name for check in refused))

    def budget(self) -> None:
        """Check the memory budget again, and which lanes fit beside the live ones, now that the models can be read."""
        evidence, before = self.session.evidence, self._plan
        with evidence.step("budget"):
            self._plan = plan = plan_release(self.release, self.session.box)
            evidence.attach(plan.budget, "budget")
            if plan.budget.text() != before.budget.text():
                evidence.note(plan.budget.text(), quiet=not plan.budget.warnings)
            if [change.strategy for change in plan.changes] != [change.strategy for change in before.changes]:
                evidence.note("\n".join([*plan.steps(), plan.downtime.text]))
            if plan.starts_a_lane and not self.release.cluster:
                evidence.require(plan.finding().named("budget"))

    def boot(self) -> None:
        """Stop the lanes that are replaced, and boot the candidates one at a time. No user reaches them."""
        session = self.session
        self._stage = session.stage(self._turns()[0], [*self._plan.beside, *self._plan.later])
        self._stage.make_room(session.journal)  # first, so that the replaced lanes' memory is not sampled
        self._sampler = session.resources.enter_context(Sampler(self.release.board))
        self._checks = ChecksInTurns(self._sampler)
        session.resources.callback(lambda: record_box(session.evidence, self._booted, self._sampler))
        while not self._healthy:
            try:
                self._healthy = self._stage.bring_up(session.journal)
            except NoPlace as no_place:
                self._replace_instead(no_place)

    def accept(self) -> None:
        """Run the release's checks, and stop at the first that does not pass. A gateway that changed restarts last."""
        session, turns = self.session, self._turns()
        with session.resources:
            for part in turns:
                new = [] if part is turns[0] else [name for name in part.lanes if name not in self._checks.first_seen]
                if new:
                    self._admit_replicas(new)
                    self._stage = self._stage.for_lanes_of(part, replacing=set(new) & set(self._plan.later))
                    self._healthy = self._stage.bring_up(session.journal)
                with session.evidence.step("accept", ", ".join(new)):
                    self._accept_turn(is_last=part is turns[-1])
            if self._stage.borrows_gateway:
                self._restart_gateway()

    def commit(self) -> None:
        """Switch users to the release, and make it the live one."""
        session, checked = self.session, self._booted
        if self.release.on_demand:  # one that an earlier turn checked may still serve
            running = {(seen.name, seen.pid) for seen in observe(session.journal.state) if seen.running}
            self._healthy |= {name: seen for name, seen in checked.items() if (name, seen.pid) in running}
            session.journal.router.show(self.release, self._healthy)
            session.journal.state.checked |= {n: last_check(self.release, checked[n]) for n in self.release.on_demand}
        session.commit(self.release, self.request.waivers)

    def retire(self) -> None:
        """Drain and stop the old instances that served until the commit."""
        journal, live = self.session.journal, {seen.instance for seen in self._healthy.values()}
        stop(
            [seen for seen in observe(journal.state) if seen.instance not in live] if self._plan.beside else [], journal
        )

    @property
    def _booted(self) -> dict[str, Observed]:
        return self._checks.first_seen | self._healthy

    def _replace_instead(self, no_place: NoPlace) -> None:
        """Plan again, with more live instances stopping first. Its own lane's come first, and other lanes' last."""
        session, beside, booted = self.session, self._plan.beside, observe(self.session.journal.state)
        replicas = self.release.replicas_of(no_place.lane)
        has_candidate = {seen.name for seen in booted if not seen.is_routed}
        own = [name for name in beside if name in replicas and name not in has_candidate]
        removed = [name for name in beside if name not in self.release.lanes]
        stopping = own or removed or [name for name in beside if name in replicas] or beside[-1:]
        if not stopping or self.release.shape.rollout.strategy == "beside":
            raise no_place
        why = f"Kubernetes has no room for a candidate beside it ({no_place.why})"
        session.box = replace(session.box, no_place=session.box.no_place | dict.fromkeys(stopping, why))
        self._plan = plan = plan_release(self.release, session.box)
        session.evidence.note("\n".join([*plan.steps(), plan.downtime.text]))
        self._stage = session.stage(self._turns()[0], [*plan.beside, *plan.later])

    def _turns(self) -> list[Release]:
        """Return the part of the release that is up in each turn: replicas come one by one, then lanes on demand."""
        first, *others = map(self.release.with_awake, self._plan.turns)
        return [*(part for part, _ in turns_of(first, self._plan.later)), *others]

    def _admit_replicas(self, next_to_stop: list[str]) -> None:
        """Before a replica stops, let users in to those of its lane that have passed all of their checks."""
        router, lanes = self.session.journal.router, set(map(lane_name, next_to_stop))
        passed = [seen for seen in router.candidates.values() if lane_name(seen.name) in lanes]
        # One that has died under users' requests since must not cost the next replica its place.
        own = {f"{seen.name}.stayed_up" for seen in passed}
        checks = stability_checks(self.release, self._checks.first_seen, self._sampler)
        for check in run_checks({name: check for name, check in checks.items() if name in own}):
            if check.verdict != "pass":
                self.session.evidence.require(check)
        router.admit(self.release, [s.name for s in passed if router.instance_of(s.name) in ("", s.instance)])

    def _accept_turn(self, *, is_last: bool) -> None:
        stage = self._stage
        new_lanes = stage.release.only(set(stage.release.lanes) - set(self._checks.first_seen))
        record_memory(new_lanes, self._plan.budget.lanes, self.session.journal)
        checks = stage.own(self._checks.of_turn(stage.release, self._healthy, is_last=is_last))
        quick = first_checks(stage.release, self._healthy)
        self._require({name: check for name, check in checks.items() if name in quick})
        if self.release.shape.rollout.serve_after == "quick":
            self._serve_early()
        self._require({name: check for name, check in checks.items() if name not in quick})

    def _require(self, checks: CheckList) -> None:
        for check in run_checks(checks):
            self.session.evidence.require(check)

    def _serve_early(self) -> None:
        router = self.session.journal.router
        if lanes := [name for name in router.held_lanes if name in self._stage.release.lanes]:
            router.admit(self.release, lanes, provisional=True)
            self.session.evidence.note(f'users reach {", ".join(lanes)} from now on, since serve_after is "quick"')

    def _restart_gateway(self) -> None:
        """Restart the gateway, and verify that every lane still runs and answers through the new one."""
        journal, awake = self.session.journal, self.release.with_awake(self._plan.turns[-1])
        self._healthy[GATEWAY] = restart_gateway(self.release, journal)
        journal.router.show(awake, self._healthy)
        with journal.evidence.step("verify", GATEWAY):
            self._require(serving_checks(awake, self._healthy))
            self._require(stability_checks(awake, self._healthy, self._sampler))

    def result(self) -> Rollout:
        session, tried = self.session, self.release
        live = tried if session.is_committed else None if session.journal.run.gave_up else session.box.live
        return Rollout(
            **vars(session.recorded),
            release=tried.hash,
            live=live.hash if live else None,
            url=live.url if live else None,
            curl=example_curl(tried) if session.recorded.verdict == "pass" else None,
            restore_checks=session.evidence.restore_checks,
        )


def show_plan(request: RolloutRequest, session: BoxSession) -> Plan:
    if request.kind == "rollback" and request.release.hash == session.box.state.live:
        session.undo_added_secrets()
    preflight.require_all(request.release, request.copied_files, session.box)
    plan = plan_release(request.release, session.box, is_driver=session.takes_over is None)
    say(plan.summary())
    return plan


def plan_and_confirm(request: RolloutRequest, session: BoxSession) -> Plan:
    plan = show_plan(request, session)
    if plan.stops_something and (plan.verdict == "pass" or request.waivers):
        session.confirm(f"This {'stops' if plan.interrupts_users else 'changes'} live services. Continue?")
    return plan


def detach_rollout(request: RolloutRequest, *, yes: bool = False) -> Detached:
    """Start the rollout in the background. Its release is stored first, so a later edit of the shape has no effect."""
    with _session_for(request, yes) as session:
        plan_and_confirm(request, session)
        if request.kind != "rollback":
            store_release(request.release, request.copied_files)
    flag = "--release" if request.kind == "rollback" else "--stored"
    new = [waiver for waiver in request.waivers if waiver not in request.kept_waivers]
    return detach("run_rollout", f"{flag}={request.release.hash}", *as_flags(new))


def _session_for(request: RolloutRequest, yes: bool) -> BoxSession:
    preflight.require_board(request.release)  # before the lock, which would create a home on the wrong machine
    if not (request.kind == "rollback" and attached()):  # another operator may have named its context otherwise
        attach_for(request.release)
    return BoxSession(f"the {request.kind} of {request.release.title}", request.release.runtime, yes=yes)
