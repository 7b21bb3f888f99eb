"""Which requests go to their lane now, and which wait: in order of arrival, for a boot or for room under max_active."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from .errors import HttpError, lane_is_down, try_again
from .exchange import Exchange
from .routes import LaneRoute
from .settings import GatewaySettings

# For each lane, so that one which boots does not fill another's queue.
MAX_WAITING = 1024
MAX_WAITING_BYTES = 256 * 2**20
WAITING_IN_MEMORY_BYTES = 4096  # of one body. A larger one waits on disk
POLL_S = 0.05
PAUSE_S = 5  # a driver asks again and again, so the pause ends soon after the driver does
RESTART_RETRY_S = 3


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
        self._paused_until = 0.0
        self._poll: asyncio.TimerHandle | None = None

    async def enter(self, exchange: Exchange, lane: LaneRoute) -> LaneRoute:
        """Wait for the request's turn, and return its lane as it is then. Call `leave` however this ends."""
        queue, state = self.waiting[lane.name], self._state(lane)
        if state == "down":
            raise lane_is_down(lane.name)
        if state == "serving" and not queue and self._has_room(lane):
            self._begin(exchange, lane)
            return lane
        if len(queue) >= MAX_WAITING or sum(other.body.size for other in (*queue, exchange)) > MAX_WAITING_BYTES:
            raise try_again("queue_full", f"Too many requests are waiting for lane {lane.name!r}.")
        if exchange.body.size > WAITING_IN_MEMORY_BYTES:
            exchange.body.move_to_disk()
        began = time.monotonic()
        waiter = queue[exchange] = Waiter(asyncio.get_running_loop().create_future(), began)
        self._poll_soon()
        try:
            outcome = await waiter.turn
        finally:
            exchange.waited_s += time.monotonic() - began
        if isinstance(outcome, HttpError):
            raise outcome
        return outcome

    def leave(self, exchange: Exchange) -> None:
        self.waiting[exchange.lane].pop(exchange, None)
        for requests in self.active.values():
            requests.pop(exchange, None)
        if self.waiting[exchange.lane]:
            self._settings.refresh()
            self._advance(exchange.lane)

    def pause(self) -> None:
        """Hold new requests for every lane, so that the gateway itself can drain."""
        self._paused_until = time.monotonic() + PAUSE_S

    def stop(self) -> None:
        self.pause()
        for name in self.waiting:
            self._refuse_all(name, try_again("gateway_stopping", "The gateway is stopping.", RESTART_RETRY_S))

    def _state(self, lane: LaneRoute) -> str:
        return "draining" if time.monotonic() < self._paused_until else self._settings.state_of(lane)

    def _has_room(self, lane: LaneRoute) -> bool:
        return lane.max_active is None or len(self.active[lane.url]) < lane.max_active

    def _begin(self, exchange: Exchange, lane: LaneRoute) -> None:
        self.active[lane.url][exchange], exchange.instance = time.monotonic(), lane.instance
        self.admitted[lane.name] += 1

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
        if (lane := table.lanes.get(name)) is None:
            self._refuse_all(name, LaneRemoved(404, "model_not_found", f"Lane {name!r} is no longer served."))
        elif (state := self._state(lane)) == "down":
            self._refuse_all(name, lane_is_down(name))
        elif state == "draining" and table.hold_s:  # hold_s is for the boot, which has not begun
            for waiter in queue.values():
                waiter.since = now
        else:
            for exchange, waiter in list(queue.items()):
                if state == "serving" and self._has_room(lane):
                    self._settle(exchange, lane)
                elif now - waiter.since >= table.hold_s:
                    self._settle(exchange, _waited_too_long(lane, state, table.hold_s))
                else:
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
        return try_again("lane_busy", f"Lane {lane.name!r} is at its max_active of {lane.max_active}. {waited}")
    return try_again("lane_booting", f"Lane {lane.name!r} is booting, or is being checked. {waited}")
