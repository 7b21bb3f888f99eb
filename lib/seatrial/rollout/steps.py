"""The steps of a rollout, which tasks.py chains: plan, fetch, budget, boot, accept and commit."""

from seatrial.base.console import say
from seatrial.base.errors import Rejected
from seatrial.base.waivers import as_flags
from seatrial.box import preflight
from seatrial.box.boot import bring_up, make_room
from seatrial.box.budget_plan import plan_budget
from seatrial.box.measured import record_memory
from seatrial.box.sampler import Sampler
from seatrial.checks import adapter_checks
from seatrial.checks.acceptance import record_box, release_checks, run_checks
from seatrial.render.store import store_release
from seatrial.rollout.detach import Detached, detach
from seatrial.rollout.fetch import preflight_and_fetch
from seatrial.rollout.plan import Plan, plan_release
from seatrial.rollout.request import Rollout, RolloutRequest, example_curl
from seatrial.rollout.session import BoxSession
from seatrial.runtimes.observed import Observed


class RolloutSteps:
    """Call the steps in order, inside `with steps.session`. A step that fails raises, and the session restores."""

    def __init__(self, request: RolloutRequest, *, yes: bool = False, session: BoxSession | None = None) -> None:
        self.request, self.release = request, request.release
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
            session.evidence.require(plan.budget.finding().named("budget"))

    def fetch(self) -> None:
        """Download, convert and build everything while the live release still serves."""
        session, evidence = self.session, self.session.evidence
        preflight_and_fetch(self.release, self.request.copied_files, session.box, self._plan, session.journal)
        refusals = map(evidence.with_waivers, adapter_checks.refusals(self.release))
        if refused := [check for check in refusals if not check.waived]:
            raise Rejected(", ".join(evidence.add_check(check).name for check in refused))

    def budget(self) -> None:
        """Check the memory budget again, now that the models' own files can be read."""
        evidence = self.session.evidence
        with evidence.step("budget"):
            self._budget = budget = plan_budget(self.release, self.session.box.observed)
            evidence.attach(budget, "budget")
            if budget.text() != self._plan.budget.text():
                evidence.note(budget.text(), quiet=not budget.warnings)
            if self._plan.starts_a_lane:
                evidence.require(budget.finding().named("budget"))

    def boot(self) -> None:
        """Stop what differs, and boot the release one service at a time. Downtime starts here."""
        session = self.session
        make_room(self.release, session.journal)  # first, so that the old release's memory is not sampled
        self._sampler = session.resources.enter_context(Sampler(self.release.board))
        session.resources.callback(lambda: record_box(session.evidence, self._healthy, self._sampler))
        self._healthy = bring_up(self.release, session.journal)

    def accept(self) -> None:
        """Run the release's checks, and stop at the first that does not pass."""
        evidence = self.session.evidence
        with self.session.resources, evidence.step("accept"):
            record_memory(self.release, self._budget.lanes, self.session.journal)
            for check in run_checks(release_checks(self.release, self._healthy, self._sampler)):
                evidence.require(check)

    def commit(self) -> None:
        """Make the release the live one."""
        self.session.commit(self.release, self.request.waivers)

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
        session.confirm("This stops live services. Continue?")
    return plan


def detach_rollout(request: RolloutRequest, *, yes: bool = False) -> Detached:
    """Start the rollout in the background. Its release is stored first, so a later edit of the shape has no effect."""
    with _session_for(request, yes) as session:
        plan_and_confirm(request, session)
        store_release(request.release, request.copied_files)
    flag = "--release" if request.kind == "rollback" else "--stored"
    new = [waiver for waiver in request.waivers if waiver not in request.kept_waivers]
    return detach("run_rollout", f"{flag}={request.release.hash}", *as_flags(new))


def _session_for(request: RolloutRequest, yes: bool) -> BoxSession:
    preflight.require_board(request.release)  # before the lock, which would create a home on the wrong machine
    return BoxSession(f"the {request.kind} of {request.release.title}", request.release.runtime, yes=yes)
