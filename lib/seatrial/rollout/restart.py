"""Restarting one service of the live release: beside its instance where there is room, and else in its place.

It boots and is checked as in a rollout, and no other lane is sent a request.
"""

from seatrial.base.errors import BadInput, CheckFailed, NeedsPerson, suggest
from seatrial.base.secrets import pinned
from seatrial.base.verdict import Check
from seatrial.box.boot import again_if_gateway_dies, boot_lane, healthy_gateway, restart_gateway, stop
from seatrial.box.boot_failures import NoPlace
from seatrial.box.budget import evictions
from seatrial.box.budget_demands import read_demands
from seatrial.box.budget_inputs import read_pools
from seatrial.box.changes import Change, changed_files
from seatrial.box.handover import plan_handover
from seatrial.box.live import observe
from seatrial.box.preflight import require_secrets
from seatrial.box.waking import last_check, sharing_now
from seatrial.checks.acceptance import first_checks, run_checks
from seatrial.evidence.writer import Recorded
from seatrial.rollout.session import BoxSession
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.replicas import lane_name
from seatrial.spec.shape import GATEWAY


class Restart:
    def __init__(self, session: BoxSession, name: str) -> None:
        self.session, self.name, self.box = session, name, session.box
        self.live = live = self.box.require_live()
        if name not in live.services:
            problem = f"{name!r} is not live" if name else "name what to restart"
            raise BadInput(f"--lane: {problem}. {suggest(name, live.services)}")
        if (run := self.box.state.run) and run.touched and not run.gave_up:
            raise BadInput(f"The box must be recovered first, since {run}. Run `seatrial rollback`.")
        if not live.has_routes_file:
            raise BadInput("An earlier Seatrial rolled this release out. Run `seatrial rollout` once first.")
        self._running = {lane: seen for lane, seen in self.box.instances.items() if seen.running and seen.is_routed}
        self._why_replaced = self._why_not_beside()
        self._in_the_way = self._lanes_in_the_way() if self._why_replaced and name != GATEWAY else []

    def summary(self) -> str:
        if not self._why_replaced:
            return f"{self.name} restarts beside its live instance, which serves until the new one has passed."
        others = f" {', '.join(self._in_the_way)} must stop too, to make room." if self._in_the_way else ""
        return f"{self.name} stops and boots again, since {self._why_replaced}.{others}"

    @property
    def interrupts_users(self) -> bool:
        stopping = {self.name, *self._in_the_way} & set(self._running) if self._why_replaced else set()
        return bool(set(map(lane_name, stopping)) - set(map(lane_name, self._running.keys() - stopping)))

    def run(self) -> Recorded:
        """An error other than a failed boot or check is raised, and the session then restores the box."""
        session, live = self.session, self.live
        with pinned(self.box.secrets_in_use()):
            require_secrets(live.only([self.name, *self._in_the_way]), self.box.observed)
            session.begin("restart", live, must_write=False)
            session.evidence.describe(self.summary())
            session.journal.touch(live)
            session.journal.router.open(live, session.journal.state, self.box.observed)
            failed = self._restart_all()
        down = [name for name in failed if self._why_replaced]
        if not failed:
            outcome = " ".join(
                [f"{self.name} has restarted, and answers.", *(f"But {c}." for c in changed_files(live))]
            )
        elif down:
            outcome = f"{', '.join(down)} did not come back. Fix the cause, then run `seatrial restart` again."
        else:
            outcome = f"The new instance of {self.name} was rejected, and the old one goes on serving."
        return session.end(outcome, NeedsPerson.exit_code if down else None)

    def _restart_all(self) -> list[str]:
        """Return the services that did not pass."""
        journal, live = self.session.journal, self.live
        if self.name == GATEWAY:
            return [] if self._boot_and_check(GATEWAY) else [GATEWAY]
        stopping = [seen for seen in self.box.observed if seen.name in (self.name, *self._in_the_way)]
        old = [] if self._why_replaced else [self._running[self.name]]
        if not any(seen.healthy or seen.is_routed for seen in stopping if seen.name == self.name):
            RUNTIMES[live.runtime].kill(self.name)  # Docker may be restarting it, and it has no user to wait for
        stop([seen for seen in stopping if seen not in old], journal)
        journal.router.put_to_sleep([name for name in self._in_the_way if name in live.on_demand])
        booting = [name for name in live.lanes if name == self.name or name in {*self._in_the_way} - {*live.on_demand}]
        journal.router.withdraw([] if old else booting)
        failed = [name for name in booting if not self._boot_and_check(name)]
        stop([] if failed or self._why_replaced else old, journal)
        return failed

    def _boot_and_check(self, name: str) -> bool:
        """Boot the service, and let users in if it passes its quick checks. One that does not is stopped."""
        journal, evidence = self.session.journal, self.session.evidence
        try:
            seen = restart_gateway(self.live, journal) if name == GATEWAY else self._boot(name)
            evidence.add_facts(name, program=seen.program_for_evidence)
            has_passed = self._passes(seen)
        except CheckFailed as error:
            has_passed = False
            evidence.add_check(Check(evidence.current_step, "fail", str(error)))
        if not has_passed:  # or Docker would restart it for ever
            ours = [seen for seen in observe(journal.state) if seen.name == name]
            stop([seen for seen in ours if self._why_replaced or not seen.is_routed], journal)
            if self._why_replaced and name in self.live.on_demand:
                journal.router.hold([name], state="asleep", has_failed=True)
        elif name != GATEWAY:
            journal.state.checked |= {name: last_check(self.live, seen)} if name in self.live.on_demand else {}
            journal.router.admit(self.live, [name])
        return has_passed

    def _boot(self, name: str) -> Observed:
        journal = self.session.journal
        try:
            return boot_lane(self.live, name, journal)
        except NoPlace as no_place:
            if self._why_replaced or self.live.shape.rollout.strategy == "beside":
                raise
            self._why_replaced = f"Kubernetes has no room for a second instance ({no_place.why})"
        journal.evidence.note(self.summary())
        stop([self._running[name]], journal)
        return boot_lane(self.live, name, journal)

    def _passes(self, seen: Observed) -> bool:
        journal = self.session.journal

        def all_pass(checks: list[Check]) -> bool:
            return all(check.verdict == "pass" for check in checks)

        def check_lane() -> list[Check]:
            if not healthy_gateway(journal):
                restart_gateway(self.live, journal)
            return self._verify(seen)

        checks = self._verify(seen) if seen.name == GATEWAY else again_if_gateway_dies(check_lane, all_pass, journal)
        return all_pass([journal.evidence.add_check(check) for check in checks])

    def _verify(self, seen: Observed) -> list[Check]:
        """Run the service's quick checks, up to the first that does not pass."""
        journal, part = self.session.journal, self.live.only([seen.name] if seen.name != GATEWAY else [])
        journal.router.show(part, {seen.name: seen})
        own = {
            name: check
            for name, check in first_checks(part, {seen.name: seen}).items()
            if part.lane_of(name) == seen.name and name not in journal.state.waived
        }
        checks = []
        with journal.evidence.step("verify", seen.name):
            for check in run_checks(own):
                checks.append(check)
                if check.verdict != "pass":
                    break
        return checks

    def _why_not_beside(self) -> str:
        """Say why the live instance must stop first. Return nothing if it need not."""
        if self.name not in self._running:
            return "it is not running"
        if self.name == GATEWAY:
            return "it has a fixed port"
        part = self.live.only(self._running)
        changes = [Change(name, "restart" if name == self.name else "keep") for name in self._running]
        return plan_handover(part, self.box, changes).replaced.get(self.name, "")

    def _lanes_in_the_way(self) -> list[str]:
        live, name = self.live, self.name
        others = [lane for lane in live.lanes if lane in self._running and lane != name]
        if name not in live.on_demand:
            pools = read_pools(live, self.box.observed)
            return evictions(read_demands(live.only([name, *others]), pools), set(others), *pools)
        awake = [lane for lane in others if lane in live.on_demand]
        sleeping = sharing_now(live, self.box.observed).must_sleep(name, awake, awake)
        if sleeping is None:
            raise CheckFailed(f"{name} does not fit in the memory that is free now, even with the other lanes asleep.")
        return sleeping
