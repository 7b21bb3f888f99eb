"""Which requests go to their lane now, and which wait: in order of arrival, for a boot or for room under max_active."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from .balancer import Balancer
from .errors import RETRY_AFTER_S, HttpError, lane_is_down, try_again
from .exchange import Exchange
from .routes import LaneRoute
from .settings import GatewaySettings

# For each lane, so that one which boots does not fill another's queue.
MAX_WAITING = 1024
MAX_WAITING_BYTES = 256 * 2**20
WAITING_IN_MEMORY_BYTES = 4096  # of one body. A larger one waits on disk
POLL_S = 0.02
HEALTH_POLL_S = 0.25
WANTED_S = 3 * RETRY_AFTER_S  # a lane stays wanted after its last request has left, since that client will retry
PAUSE_S = 5  # a driver asks again and again, so the pause ends soon after the driver does
RESTART_RETRY_S = 3
BEST_FIRST = ("serving", "draining", "booting", "asleep", "down")  # a lane is in the best state of its replicas


class LaneRemoved(HttpError):
    """The lane that a request waited for is gone. Another may have its alias now."""


@dataclass
class Waiter:
    turn: asyncio.Future[LaneRoute | HttpError]
    since: float


class Admission:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self.active: defaultdict[str, dict[Exchange, float]] = defaultdict(dict)  # by instance's URL: when each began
        self.waiting: defaultdict[str, dict[Exchange, Waiter]] = defaultdict(dict)  # by lane, oldest first
        self.admitted = Counter[str]()  # by lane
        self.last_ended: dict[str, float] = {}  # by lane
        self.lost: dict[str, asyncio.Task[None]] = {}  # by instance's URL: the task that waits for it to be back
        self.alarms, self._alarm = 0, asyncio.Event()  # one for each time that the watcher is needed
        self._wanted: dict[str, tuple[float, float]] = {}  # by lane: the first and the last time that it was missed
        self._balancer, self._probing = Balancer(), dict[Exchange, str]()  # the second has each probe's URL
        self._paused_until = 0.0
        self._poll: asyncio.TimerHandle | None = None

    async def enter(self, exchange: Exchange, lane: LaneRoute) -> LaneRoute:
        """Wait for the request's turn, and return the route that it takes. Call `leave` however this ends."""
        queue, replicas = self.waiting[lane.lane], self._replicas_for(exchange)
        if not queue and (route := self._choose(exchange, replicas)):
            self._begin(exchange, route)
            return route
        if (state := self._best_state(replicas)) == "down":
            raise lane_is_down(lane.lane)
        if len(queue) >= MAX_WAITING or sum(other.body.size for other in (*queue, exchange)) > MAX_WAITING_BYTES:
            raise try_again("queue_full", f"Too many requests are waiting for lane {lane.lane!r}.")
        if exchange.body.size > WAITING_IN_MEMORY_BYTES:
            exchange.body.move_to_disk()
        began = time.monotonic()
        waiter = queue[exchange] = Waiter(asyncio.get_running_loop().create_future(), began)
        self._note_demand(lane.lane, state)
        self._poll_soon()
        try:
            outcome = await waiter.turn
        finally:
            exchange.waited_s += time.monotonic() - began
        if isinstance(outcome, HttpError):
            raise outcome
        return outcome

    def route_probe(self, exchange: Exchange, replicas: Sequence[LaneRoute]) -> LaneRoute:
        """Choose among candidates as for a user. A probe never waits."""
        up = [replica for replica in replicas if replica.url] or replicas
        route = self._balancer.choose(up, exchange.conversation, self._load) if len(up) > 1 else up[0]
        self._probing[exchange] = route.url
        return route

    def has_other_replica(self, route: LaneRoute, exchange: Exchange) -> bool:
        others = [other for other in self._replicas_for(exchange) if other.name != route.name]
        return any(self.state_of(other) == "serving" for other in others)

    def leave(self, exchange: Exchange) -> None:
        self._probing.pop(exchange, None)
        self.waiting[exchange.lane].pop(exchange, None)
        for requests in self.active.values():
            if requests.pop(exchange, None):
                self.last_ended[exchange.lane] = time.monotonic()
        if self.waiting[exchange.lane]:
            self._settings.refresh()
            self._advance(exchange.lane)

    def hold_until_back(self, lane: LaneRoute, is_healthy: Callable[[], Awaitable[bool]]) -> None:
        """Hold the requests for an instance that has failed one, until it answers again or its route is changed."""

        def is_waited_for() -> bool:
            replicas = self._settings.routes.users.replicas.get(lane.lane, [])
            return any(route.url == lane.url for route in replicas) and bool(self.waiting[lane.lane] or replicas[1:])

        async def wait() -> None:
            try:
                while is_waited_for() and not await is_healthy():
                    await asyncio.sleep(HEALTH_POLL_S)
            finally:
                del self.lost[lane.url]

        if lane.url not in self.lost:
            self.lost[lane.url] = asyncio.ensure_future(wait())
            self._raise_alarm()

    def wanted_s(self, lane: LaneRoute) -> float | None:
        """Return for how long users have wanted a lane that does not serve."""
        if self.state_of(lane) == "serving":
            self._wanted.pop(lane.name, None)
        now, wanted = time.monotonic(), self._wanted.get(lane.name)
        return now - wanted[0] if wanted and now - wanted[1] < WANTED_S else None

    async def wait_for_alarm(self, seen: int, timeout_s: float) -> None:
        if seen == self.alarms:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._alarm.wait(), timeout_s)

    def pause(self) -> None:
        """Hold new requests for every lane, so that the gateway itself can drain."""
        self._paused_until = time.monotonic() + PAUSE_S

    def stop(self) -> None:
        self.pause()
        self._raise_alarm()
        for name in self.waiting:
            self._refuse_all(name, try_again("gateway_stopping", "The gateway is stopping.", RESTART_RETRY_S))

    def state_of(self, lane: LaneRoute) -> str:
        state = "draining" if time.monotonic() < self._paused_until else self._settings.state_of(lane)
        return "booting" if state == "serving" and lane.url in self.lost else state

    def _note_demand(self, name: str, state: str) -> None:
        if state != "serving":
            now, wanted = time.monotonic(), self._wanted.get(name)
            is_new = wanted is None or now - wanted[1] >= WANTED_S
            self._wanted[name] = (wanted[0] if wanted and not is_new else now, now)
            if is_new:
                self._raise_alarm()

    def _raise_alarm(self) -> None:
        self._alarm.set()
        self.alarms, self._alarm = self.alarms + 1, asyncio.Event()

    def _best_state(self, replicas: Sequence[LaneRoute]) -> str:
        return min(map(self.state_of, replicas), key=BEST_FIRST.index, default="down")

    def _replicas_for(self, exchange: Exchange) -> list[LaneRoute]:
        replicas = self._settings.routes.users.replicas.get(exchange.lane, [])
        return [route for route in replicas if route.is_replica(exchange.only_replica)]

    def _choose(self, exchange: Exchange, replicas: Sequence[LaneRoute]) -> LaneRoute | None:
        """Return the replica that takes the request now, if any can."""
        free = [route for route in replicas if self.state_of(route) == "serving" and self._has_room(route)]
        if free and len(replicas) > 1:
            return self._balancer.choose(free, exchange.conversation, self._load)
        return free[0] if free else None

    def _load(self, route: LaneRoute) -> int:
        return len(self.active[route.url]) + sum(url == route.url for url in self._probing.values())

    def _has_room(self, lane: LaneRoute) -> bool:
        return lane.max_active is None or len(self.active[lane.url]) < lane.max_active

    def _begin(self, exchange: Exchange, lane: LaneRoute) -> None:
        self.active[lane.url][exchange], exchange.instance = time.monotonic(), lane.instance
        exchange.route = lane.name
        self.admitted[lane.lane] += 1
        self._wanted.pop(lane.lane, None)

    def _poll_soon(self) -> None:
        if self._poll is None and any(self.waiting.values()):
            self._poll = asyncio.get_running_loop().call_later(POLL_S, self._advance_all)

    def _advance_all(self) -> None:
        self._poll = None
        self._settings.refresh()
        for name in [name for name, queue in self.waiting.items() if queue]:
            self._advance(name)
        self._poll_soon()

    def _advance(self, name: str) -> None:
        """Let in the requests whose turn has come, and refuse those that have waited too long."""
        table, queue, now = self._settings.routes.users, self.waiting[name], time.monotonic()
        if (replicas := table.replicas.get(name)) is None:
            self._refuse_all(name, LaneRemoved(404, "model_not_found", f"Lane {name!r} is no longer served."))
        elif (state := self._best_state(replicas)) == "down":
            self._refuse_all(name, lane_is_down(name))
        elif state == "draining" and table.hold_s:  # hold_s is for the boot, which has not begun
            for waiter in queue.values():
                waiter.since = now
        else:
            self._note_demand(name, state)
            for exchange, waiter in list(queue.items()):
                if route := self._choose(exchange, own := self._replicas_for(exchange)):
                    self._settle(exchange, route)
                elif now - waiter.since >= table.hold_s:
                    self._settle(exchange, _waited_too_long(replicas[0], self._best_state(own), table.hold_s))
                elif not exchange.only_replica:  # else those behind it can still go to another
                    break

    def _refuse_all(self, name: str, error: HttpError) -> None:
        for exchange in list(self.waiting[name]):
            self._settle(exchange, error)

    def _settle(self, exchange: Exchange, outcome: LaneRoute | HttpError) -> None:
        turn = self.waiting[exchange.lane].pop(exchange).turn
        if not turn.cancelled():
            if isinstance(outcome, LaneRoute):
                self._begin(exchange, outcome)
            turn.set_result(outcome)


def _waited_too_long(lane: LaneRoute, state: str, hold_s: float) -> HttpError:
    waited = f"The request waited for hold_s ({hold_s:g} s)."
    if state == "serving":
        return try_again("lane_busy", f"Lane {lane.lane!r} is at its max_active of {lane.max_active}. {waited}")
    if state == "asleep" and lane.has_failed:
        return lane_is_down(lane.lane)
    if state == "asleep":
        return try_again("lane_asleep", f"Lane {lane.lane!r} is asleep, and has not been woken yet. {waited}")
    return try_again("lane_booting", f"Lane {lane.lane!r} is booting, or is being checked. {waited}")
