"""Each replica's traffic, as the watcher and `top` read it. The gateway only tells: the watcher acts."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .endpoints import WITHOUT_THE_MODEL

if TYPE_CHECKING:  # the watcher imports this module, and needs no server
    from .admission import Admission
    from .monitor import Monitor
    from .routes import LaneRoute


@dataclass(frozen=True)
class LaneTraffic:
    state: str = "down"
    active: int = 0
    waiting: int = 0
    answered: int = 0  # requests that the model has worked on and finished, since the gateway started
    is_lost: bool = False  # its route says that it serves, and a request found that it does not
    has_failed: bool = False
    oldest_s: float = 0  # the age of the oldest request in the lane
    working_s: float = 0  # the same, among those that wait for the model and not for their own client
    idle_s: float | None = None  # since a request last ended
    wanted_s: float | None = None  # since a request found that the lane does not serve
    first_token_s: float | None = None  # the median of its last streams

    @property
    def is_busy(self) -> bool:
        return bool(self.active or self.waiting)


def lane_traffic(lane: LaneRoute, admission: Admission, monitor: Monitor) -> LaneTraffic:
    now, ended = time.monotonic(), admission.last_ended.get(lane.name)
    ages = {
        exchange: now - began
        for requests in admission.active.values()
        for exchange, began in requests.items()
        if exchange.route == lane.name
    }
    working = [
        age
        for exchange, age in ages.items()
        if exchange.path not in WITHOUT_THE_MODEL and (exchange.source is None or exchange.source.is_reading())
    ]
    first_tokens = monitor.first_tokens[lane.name]
    return LaneTraffic(
        state=admission.state_of(lane),
        active=len(ages),
        waiting=len(admission.waiting[lane.name]),
        answered=monitor.inferred[lane.name],
        is_lost=lane.url in admission.lost,
        has_failed=lane.has_failed,
        oldest_s=max(ages.values(), default=0),
        working_s=max(working, default=0),
        idle_s=None if ended is None else now - ended,
        wanted_s=admission.wanted_s(lane),
        first_token_s=statistics.median(first_tokens) if first_tokens else None,
    )
