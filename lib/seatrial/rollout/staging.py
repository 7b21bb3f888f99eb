"""Booting a release next to what serves: behind the gateway that runs, and beside the live lanes that may stay."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from seatrial.base.errors import SeatrialError
from seatrial.base.secrets import pinned
from seatrial.box import boot
from seatrial.box.changes import drift
from seatrial.box.journal import Journal
from seatrial.box.live import Box, has_own_routes, observe
from seatrial.checks.acceptance import CheckList, run_checks, serving_checks
from seatrial.render.renderer import with_routes_file
from seatrial.render.store import store_release
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release
from seatrial.spec.shape import GATEWAY


@dataclass(frozen=True)
class Stage:
    release: Release  # as this run's probes reach it
    leave: Collection[str] = ()  # the services whose live instance goes on serving
    borrows_gateway: bool = False  # the gateway that runs is not the one that the release asks for

    @classmethod
    def of(cls, release: Release, box: Box, beside: Collection[str], *, restarts_gateway: bool) -> "Stage":
        """Stage the release. A live gateway that must restart is left running, if the checks can go through it."""
        live, gateway = box.live, box.instances.get(GATEWAY)
        if not (restarts_gateway and live and gateway and gateway.healthy and live.runtime == release.runtime):
            return cls(release, beside)
        if gateway.hash != live.services[GATEWAY].hash or not _can_route_for(live, release):
            return cls(release, beside)
        return cls(release.behind_gateway_of(live), [*beside, GATEWAY], borrows_gateway=True)

    def for_lanes_of(self, release: Release, replacing: Collection[str] = ()) -> "Stage":
        """Return the stage of another turn, behind the same gateway. The live instances of `replacing` now stop."""
        leave = [name for name in self.leave if name not in replacing]
        return replace(self, release=release.behind_gateway_of(self.release), leave=leave)

    def make_room(self, journal: Journal) -> dict[str, Observed]:
        return boot.make_room(self.release, journal, leave=self.leave)

    def bring_up(self, journal: Journal) -> dict[str, Observed]:
        return boot.bring_up(self.release, journal, leave=self.leave)

    def own(self, checks: CheckList) -> CheckList:
        """Leave out the checks of a gateway that is not the release's."""
        borrowed = GATEWAY if self.borrows_gateway else ""
        return {name: check for name, check in checks.items() if self.release.lane_of(name) != borrowed}


def _can_route_for(live: Release, release: Release) -> bool:
    """An earlier Seatrial's gateway knows neither replicas nor the socket of a lane over several boxes."""
    is_needed = any(lane.replicas > 1 or lane.workers for lane in release.shape.lanes.values())
    return not is_needed or "seatrial_gateway/balancer.py" in live.gateway_files


def take_over_gateway(box: Box, release: Release, journal: Journal) -> Box:
    """Replace a gateway that has its routes in its argv, and return the box as it is then. No lane restarts.

    This comes before any lane changes, since such a gateway can neither hold a request nor keep users from a candidate.
    """
    live, gateway = box.live, box.instances.get(GATEWAY)
    if live is None or live.runtime != release.runtime:
        return box
    if live.has_routes_file and not (gateway and has_own_routes(gateway)):
        return box
    live = with_routes_file(live)
    with pinned(box.secrets_in_use()):  # a new key comes with the new release
        RUNTIMES[live.runtime].prepare(live)
        journal.touch(live)
        journal.router.open(live, journal.state, observe(journal.state))
        journal.router.drain_s = release.shape.rollout.drain_s
        if gateway and gateway.running and drift(live.services[GATEWAY], gateway):
            boot.restart_gateway(live, journal)
    store_release(live, {})
    return Box(box.state, live, observe(journal.state))


def readmit(live: Release, probed: Release, lanes: Collection[str], journal: Journal) -> None:
    """Let users back to each of these lanes that is up again as the live release has it, and passes its quick checks.

    `probed` is the release that the probes are routed to.
    """
    router = journal.router
    for name, seen in router.candidates.items():
        if name in lanes and name in router.held_lanes and name in live.lanes and seen.hash == live.services[name].hash:
            checks = serving_checks(probed, {name: seen})
            own = {
                key: checks[key] for key in checks if probed.lane_of(key) == name and key not in journal.state.waived
            }
            with suppress(SeatrialError):
                if all(check.verdict == "pass" for check in run_checks(own)):
                    router.admit(live, [name])
                    journal.evidence.note(f"{name} serves again")
