"""Where the gateway sends users and this run's probes. Every write of the routes file is here.

One rule keeps users from a candidate: their routes name an instance only from when it has passed its checks until just
before it stops. So whatever starts at that address later is not reached.
"""

import json
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from seatrial.base import paths
from seatrial.base.cluster import attached
from seatrial.base.errors import CouldNotRun
from seatrial.base.files import locked_folder, write_even_if_full
from seatrial.box.cluster_routes import publish_routes, telling_gateway, wait_for_addresses
from seatrial.box.live import has_own_routes
from seatrial.box.state import State
from seatrial.client.access import key_for, probing, read_routes
from seatrial.client.local import ask
from seatrial.gateway.endpoints import ACTIVITY
from seatrial.gateway.keys import TOKEN_PREFIX, key_hash
from seatrial.gateway.routes import LaneRoute, Routes, RouteState, RouteTable
from seatrial.render.store import load_release
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.common import route_table
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release

ACTIVITY_TIMEOUT_S = 30
WITHDRAWN: dict[str, Any] = {"state": "booting", "url": "", "instance": "", "provisional": False}


@dataclass(frozen=True)
class ActiveRequest:
    lane: str
    instance: str
    age_s: float


@dataclass(frozen=True)
class Activity:
    """What users are doing, as the gateway counts it."""

    started: float  # the gateway's start, from which the counts run
    active: list[ActiveRequest]
    admitted: dict[str, int]  # by lane
    answered: dict[str, int]
    probed: dict[str, int]  # requests that carried a token, and so were not users'


class Router:
    """Until it is opened, and for a release whose gateway has no routes file, each method does nothing."""

    def __init__(self) -> None:
        self.routes: Routes | None = None
        self.candidates: dict[str, Observed] = {}  # by lane: the instances that probes reach
        self.drain_s = 0.0
        self._published: Routes | None = None
        self._token, self._held = TOKEN_PREFIX + secrets.token_urlsafe(32), ExitStack()

    @property
    def held_lanes(self) -> list[str]:
        """The lanes whose users wait."""
        return (
            [name for name, lane in self.routes.users.lanes.items() if lane.state != "serving"] if self.routes else []
        )

    def open(self, release: Release, state: State, observed: list[Observed]) -> None:
        """Take charge of the routes, and give the gateway this run's token."""
        self.drain_s = release.shape.rollout.drain_s
        if not release.has_routes_file:
            self.close()
        elif self.routes is None:
            live = load_release(state.live) if state.live else None
            found = None if any(map(has_own_routes, observed)) else read_routes()
            paths.routing_folder().mkdir(parents=True, exist_ok=True)
            users = _resumed(found.users) if found and found.users.release == state.live else None
            users = users or _accepted_routes(live, observed) or replace(route_table(release, {}), release="")
            committed_by, url = (found.committed_by, found.url) if found else ("", (live or release).url)
            self._write(Routes(users, RouteTable(), key_hash(self._token), committed_by, url))
            # While this lock is held, the gateway believes a route that is provisional, or says a lane is booting.
            self._held.enter_context(locked_folder(paths.routing_folder(), shared=True))
            self._held.enter_context(probing(url, self._token))
            if release.cluster:
                self._held.enter_context(telling_gateway(lambda: (self.routes or Routes()).url, self._token))
        if self.routes and (hold_s := release.shape.gateway.hold_s) > self.routes.users.hold_s:  # raised for this boot
            self._write(replace(self.routes, users=replace(self.routes.users, hold_s=hold_s)))

    def close(self) -> None:
        """Take the token back, unless a run that continues this one has put its own in the file."""
        with suppress(OSError, CouldNotRun):
            if self.routes and (found := read_routes()) and found.token_hash == self.routes.token_hash:
                self._write(replace(self.routes, candidates=RouteTable(), token_hash=""))
        self.routes = self._published = None
        self._held.close()

    def move_to(self, url: str) -> None:
        """Record where the next gateway listens."""
        if self.routes:
            self._write(replace(self.routes, url=url))
            self._held.enter_context(probing(url, self._token))

    def show(self, release: Release, instances: Mapping[str, Observed]) -> None:
        """Route this run's probes to these instances, and make sure that the gateway does."""
        self.candidates = {name: seen for name, seen in instances.items() if name in release.lanes}
        if self.routes:
            self._write(replace(self.routes, candidates=_routes_to(release, self.candidates)))
            if self.routes.url != release.url:
                raise CouldNotRun(f"The gateway is at {self.routes.url}, and {release.title} expects {release.url}.")
            self.activity()  # a gateway that ignored the token would have the live lanes answer the checks
            if release.cluster:
                wait_for_addresses(self.routes, self._token)

    def admit(self, release: Release, lanes: Collection[str], *, provisional: bool = False) -> None:
        """Route users to these lanes' candidates before the switch. A provisional route ends if this driver dies."""
        if self.routes:
            passed = _routes_to(release, self.candidates).lanes
            self._write_users(
                {name: replace(passed[name], provisional=provisional) for name in lanes if name in passed}
            )

    def switch(self, release: Release, committed_by: str | None = None) -> None:
        """Route users to the candidates, as the whole release."""
        if self.routes:
            users = _routes_to(release, self.candidates)
            self._write(replace(self.routes, users=users, committed_by=committed_by or self.routes.committed_by))
        elif committed_by:
            raise CouldNotRun(f"{release.title} has no routes to switch to. Boot it first.")

    def lanes_on(self, instances: Iterable[Observed]) -> list[str]:
        """Return the lanes whose users are routed to any of these."""
        names, lanes = {seen.instance for seen in instances}, self.routes.users.lanes if self.routes else {}
        return [name for name, lane in lanes.items() if lane.instance in names]

    def hold(self, lanes: Collection[str], **how: Any) -> None:
        """Make these lanes' users wait. `how` is laid over their routes."""
        if self.routes and lanes:
            self._write_users({name: replace(self.routes.users.lanes[name], **how) for name in lanes})

    def withdraw(self, lanes: Collection[str]) -> None:
        self.hold(lanes, **WITHDRAWN)

    def put_to_sleep(self, lanes: Collection[str]) -> None:
        self.hold(lanes, **WITHDRAWN | {"state": "asleep"})

    def give_up(self, lanes: Collection[str]) -> None:
        """Refuse these lanes' users at once, since nothing will boot them."""
        self.hold(lanes, **WITHDRAWN | {"state": "down"})

    def end_holds(self) -> None:
        """Let users back to each lane that is held and still has its instance."""
        lanes = self.routes.users.lanes if self.routes else {}
        self.hold([name for name in self.held_lanes if lanes[name].url], state="serving")

    def hold_all_but(self, staying: Iterable[Observed]) -> None:
        """Withdraw each route to an instance that is gone, before another can start at its address."""
        lanes = self.routes.users.lanes if self.routes else {}
        self.withdraw({name for name, lane in lanes.items() if lane.url} - set(self.lanes_on(staying)))

    def vacate(self, instance: str, url: str) -> None:
        """Withdraw any route to the place where a candidate is about to start. What was there has died meanwhile."""
        lanes = self.routes.users.lanes if self.routes else {}
        self.withdraw([name for name, lane in lanes.items() if lane.instance == instance or lane.url == url])

    def instance_of(self, lane: str) -> str:
        """Return the instance that the lane's users are routed to, if any."""
        route = self.routes.users.lanes.get(lane) if self.routes else None
        return route.instance if route else ""

    def activity(self, *, pause: bool = False) -> Activity:
        """Ask the gateway. With `pause`, it holds every new request for a few seconds."""
        if self.routes is None:
            raise CouldNotRun("The gateway does not report its requests.")
        url = self.routes.url + ACTIVITY
        status, body = ask(url, ACTIVITY_TIMEOUT_S, key_for(url), "POST" if pause else "GET")
        if status != 200:
            raise CouldNotRun(f"{url} answered {status}: {body.decode(errors='replace'):.300}")
        told = json.loads(body)
        active = [ActiveRequest(request["lane"], request["instance"], request["age_s"]) for request in told["active"]]
        return Activity(told["started"], active, told["admitted"], told["answered"], told["probed"])

    @contextmanager
    def must_reach_candidate(self, lane: str, program: str) -> Iterator[None]:
        """Guard another program's requests. Without the token, the live lane would answer in the candidate's place."""
        before = self.activity().probed.get(lane)
        yield
        if self.activity().probed.get(lane) == before:
            raise CouldNotRun(
                f"No request of {program} reached the {lane} under test. It must send the key it is given."
            )

    def _write_users(self, lanes: Mapping[str, Any]) -> None:
        if self.routes:
            users = replace(self.routes.users, lanes={**self.routes.users.lanes, **lanes})
            self._write(replace(self.routes, users=users))

    def _write(self, routes: Routes) -> None:
        if (cluster := attached()) is None:
            write_even_if_full(paths.routes_file(), routes.encode())
        elif routes != self._published:  # a write takes a second there
            self._published = None  # one that fails may still have arrived
            publish_routes(cluster, routes, self._token)
            self._published = routes
        self.routes = routes


def _routes_to(release: Release, instances: Mapping[str, Observed]) -> RouteTable:
    runtime = RUNTIMES[release.runtime]
    services = [runtime.in_slot(release.services[name], seen.slot) for name, seen in instances.items()]
    return route_table(release, {service.name: (service.instance, runtime.lane_url(service)) for service in services})


def _accepted_routes(live: Release | None, observed: list[Observed]) -> RouteTable | None:
    """Rebuild users' routes from what runs, for a box whose routes file is missing or is not in use."""
    if live is None:
        return None
    accepted = [seen for seen in observed if seen.name in live.lanes and seen.hash == live.services[seen.name].hash]
    accepted.sort(key=lambda seen: seen.started_at or "", reverse=True)  # of two, the newer is a candidate
    return _routes_to(live, {seen.name: seen for seen in accepted if seen.running})


def _resumed(users: RouteTable) -> RouteTable:
    """End the holds of a driver that died, where it had not yet stopped the instance, and its provisional routes."""
    return replace(users, lanes={name: _resumed_lane(lane) for name, lane in users.lanes.items()})


def _resumed_lane(lane: LaneRoute) -> LaneRoute:
    if lane.url and not lane.provisional:
        return replace(lane, state="serving")
    state: RouteState = "down" if lane.state == "down" else "asleep" if lane.on_demand else "booting"
    return replace(replace(lane, **WITHDRAWN), state=state)
