"""The figures of the live view: each lane's, from the gateway and from its engine, and the box's."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

import psutil

from seatrial.base.errors import CouldNotRun
from seatrial.base.files import MIB
from seatrial.box import sensors
from seatrial.box.budget_inputs import memory_by_pool
from seatrial.gateway.traffic import LaneTraffic
from seatrial.runtimes.nodes import started_nodes
from seatrial.runtimes.observed import ObservedNode
from seatrial.spec.board import Board
from seatrial.spec.shape import LaneSpec
from seatrial.watch.gateway_client import GatewayClient, NoTraffic, Progress
from seatrial.watch.watched_box import WatchedBox

TIMEOUT_S = 1


@dataclass(frozen=True)
class LaneReading:
    state: str
    running: int | None = None
    waiting: int | None = None  # in the gateway and in the engine
    tokens_per_s: float | None = None
    first_token_s: float | None = None
    cache_use: float | None = None  # from 0 to 1
    cache_peak: float | None = None  # of an engine that reports only its longest request: that, over the context
    workers: list[ObservedNode] = field(default_factory=list)


@dataclass(frozen=True)
class BoxReading:
    available_mib: int
    total_mib: int
    gpu_used_gib: list[float]  # of each discrete GPU
    gpu_total_gib: list[float]
    temp_c: float | None
    power_w: float | None

    @classmethod
    def of(cls, board: Board) -> "BoxReading":
        memory, now = psutil.virtual_memory(), sensors.read_once(board)
        gpus = memory_by_pool(board) if board.has_discrete_gpus else []
        totals, used = [round(total, 2) for total, _ in gpus], [round(gib, 2) for _, gib in gpus]
        return cls(memory.available // MIB, memory.total // MIB, used, totals, now.temp_c, now.power_w)


class LaneReader:
    """A rate is from one reading to the next, so the first has none."""

    def __init__(self, watched: WatchedBox) -> None:
        self.problem: str | None = None  # why there are no figures
        self._watched = watched
        self._last: dict[str, tuple[float, Progress]] = {}

    def read(self) -> dict[str, LaneReading]:
        """Return a reading for each lane, and for each further replica."""
        lanes = self._read_lanes()
        for nodes in [nodes for nodes in started_nodes() if nodes.lane in lanes]:
            lane = replace(lanes[nodes.lane], workers=nodes.look())
            is_dead = lane.state == "serving" and any(node.state == "dead" for node in lane.workers)
            lanes[nodes.lane] = replace(lane, state="down") if is_dead else lane
        return lanes

    def _read_lanes(self) -> dict[str, LaneReading]:
        watched, live = self._watched, self._watched.live
        gateway, lanes = GatewayClient(live.url, watched.api_key, live), live.shape.lanes
        watched.find_dead()
        alive = {name for name, seen in watched.box.instances.items() if seen.running} - watched.died
        try:
            traffic, self.problem = gateway.traffic(TIMEOUT_S), None
        except CouldNotRun as error:
            self.problem, is_up = str(error), isinstance(error, NoTraffic)
            return {name: LaneReading("serving" if is_up and name in alive else "down") for name in lanes}

        def read_lane(name: str) -> LaneReading:
            lane = traffic.get(name, LaneTraffic())
            state = {"draining": "booting", "serving": "serving" if name in alive else "down"}.get(
                lane.state, lane.state
            )
            if name not in alive:
                self._last.pop(name, None)
                state = "down" if state == "asleep" and lane.has_failed else state
                return LaneReading(state, lane.active, lane.waiting)
            progress = gateway.progress(name, lanes[name].engine, TIMEOUT_S) or {}
            queued = min(round(progress.get("waiting", 0)), lane.active)
            peak = min(progress["longest_tokens"] / lanes[name].context, 1) if "longest_tokens" in progress else None
            rate = self._rate(name, lanes[name], progress)
            use = progress.get("cache_use")
            return LaneReading(state, lane.active - queued, lane.waiting + queued, rate, lane.first_token_s, use, peak)

        with ThreadPoolExecutor(len(lanes)) as pool:
            return dict(zip(lanes, pool.map(read_lane, lanes), strict=True))

    def _rate(self, name: str, lane: LaneSpec, progress: Progress) -> float | None:
        if not progress:
            return None
        now, last = time.monotonic(), self._last.get(name)
        self._last[name] = now, progress
        with suppress(KeyError):
            if last:
                return max(tokens_between(last[1], progress, is_chat=lane.kind.is_chat), 0) / (now - last[0])
        return None


def tokens_between(before: Progress, after: Progress, *, is_chat: bool) -> float:
    """Return the tokens that a chat lane has written, or that any other has read.

    An engine that counts steps counts a reply's tokens only at its end. Each step writes one for each running request.
    """
    if not is_chat:
        return after["prompt_tokens"] - before["prompt_tokens"]
    running = max(before.get("running", 0), after.get("running", 0))
    if "steps" in after and running:
        return (after["steps"] - before["steps"]) * running
    return after["generation_tokens"] - before["generation_tokens"]
