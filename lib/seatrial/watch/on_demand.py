"""Waking lanes on demand as they are asked for, and putting them to sleep."""

import time
from collections.abc import Mapping
from contextlib import suppress

from seatrial.base.errors import CouldNotRun, SeatrialError
from seatrial.base.tables import clock
from seatrial.box.budget import Demand
from seatrial.box.budget_demands import read_demands
from seatrial.box.budget_inputs import read_pools
from seatrial.box.notify import Announcer
from seatrial.box.page_cache import drop_caches
from seatrial.box.preflight import require_secrets
from seatrial.box.sharing import Sharing
from seatrial.box.waking import has_changed, put_to_sleep, sharing_now, wake
from seatrial.gateway.traffic import LaneTraffic
from seatrial.runtimes import RUNTIMES
from seatrial.spec.release import split_instance_name
from seatrial.spec.shape import GATEWAY
from seatrial.watch.gateway_client import GatewayClient
from seatrial.watch.healing import Healer
from seatrial.watch.swapping import LaneUse, next_swap
from seatrial.watch.watched_box import WatchedBox

NO_ROOM_RETRY_S = 5
FRESH_S = 10  # a wake goes by memory figures no older than this
IDLE_UNDER_PRESSURE_S = 2
GATEWAY_TIMEOUT_S = 5


class GatewayLost(CouldNotRun):
    pass


class LanesOnDemand:
    """Each step returns whether it did something, after which the box must be looked at again."""

    def __init__(self, watched: WatchedBox, healer: Healer, announcer: Announcer) -> None:
        self.held: list[str] = []  # the lanes whose new requests wait, so that they can sleep
        self._watched, self._healer, self._announcer = watched, healer, announcer
        self._woke_at: dict[str, float] = {}
        self._used_at: dict[str, float] = {}
        self._without_room: set[str] = set()  # as announced
        self._demands: list[Demand] = []
        self._sharing: tuple[Sharing, float] | None = None  # with when it was measured
        self._prepared: set[str] | None = None

    def follow(self, gateway: GatewayClient) -> None:
        """After a look, start the clock of each lane that is newly awake."""
        live, now = self._watched.live, time.monotonic()
        self._gateway, self._sharing = gateway, None
        self._woke_at = {name: self._woke_at.get(name, now) for name in self._watched.awake}
        if live.on_demand and not self._demands:
            self._demands = read_demands(live, read_pools(live, self._watched.box.observed))

    def stand_aside(self) -> None:
        self.held, self._demands, self._prepared = [], [], None

    def swap(self, traffic: Mapping[str, LaneTraffic]) -> bool:
        now, hold_s = time.monotonic(), self._watched.live.shape.gateway.hold_s
        lanes = [lane for lane in self._uses(traffic) if self._may_run(lane, now)]
        if not any(lane.awake_s is None and lane.traffic.wanted_s is not None for lane in lanes):
            self._sharing = None
            self._hold_only([])
            return False
        sharing, measured_at = self._sharing = self._sharing or self._measure()
        swap = next_swap(lanes, sharing, hold_s)
        if swap.wake and not self.held and now - measured_at > FRESH_S:
            self._sharing = self._measure()
            swap = next_swap(lanes, self._sharing[0], hold_s)
        if name := swap.no_room_for:
            self._note_no_room(name, "; ".join(sharing.budget([name]).refusals))
        if not swap.wake:
            self._hold_only([])
            return False
        if not self._sleep(swap.sleep, f"{swap.wake} needs its memory", f"making room for {swap.wake}"):
            return False
        self._wake(swap.wake)
        return True

    def sleep_idle(self, traffic: Mapping[str, LaneTraffic], pressure: str | None) -> bool:
        """Put one lane to sleep that has been idle for long enough, the least recently used first."""
        awake = [lane for lane in self._uses(traffic) if lane.awake_s is not None and not lane.is_busy]
        for lane in [] if self.held else sorted(awake, key=lambda lane: -lane.idle_s):
            idle_s = self._watched.live.shape.lanes[lane.name].idle_s
            reasons = {
                "its boot was not recorded": not self._watched.box.instances[lane.name].is_as_booted,
                f"it has been idle for {clock(idle_s)}": lane.idle_s >= idle_s,
                pressure: lane.idle_s >= IDLE_UNDER_PRESSURE_S,
            }
            if why := next((why for why, applies in reasons.items() if why and applies), None):
                if not self._sleep([lane.name], why, f"putting {lane.name} to sleep"):
                    self._hold_only([])
                    return False
                if self._watched.live.board.unified_memory:  # such a board keeps a stopped engine's memory until then
                    drop_caches()
                return True
        return False

    def prepare_one(self) -> None:
        """Get one sleeping lane ready for a quick start."""
        live = self._watched.live
        runtime, asleep = RUNTIMES[live.runtime], set(live.on_demand) - set(self._watched.awake)
        if self._prepared is None:
            self._watched.hold("preparing the lanes on demand")
            self._prepared = set()
            runtime.undo_prepared()
        elif name := min(asleep - self._prepared, default=None):
            self._watched.hold(f"preparing {name}")
            self._prepared.add(name)
            with suppress(SeatrialError):  # its wake would fail too, and say why
                runtime.prepare_start(live, live.services[name])

    def _note_no_room(self, name: str, why: str) -> None:
        """This is no failed try: another program has the memory, and may give it back."""
        self._healer.back_offs[name].retry_at, self._sharing = time.monotonic() + NO_ROOM_RETRY_S, None
        if name not in self._without_room:
            self._watched.hold(f"marking {name}")
            self._healer.mark_failed(name)
            self._without_room.add(name)
            self._announcer.warn("no_room", name, f"{name} cannot wake until memory is freed: {why}.")

    def _may_run(self, lane: LaneUse, now: float) -> bool:
        return lane.awake_s is not None or self._healer.back_offs[lane.name].is_due(now)

    def _uses(self, traffic: Mapping[str, LaneTraffic]) -> list[LaneUse]:
        now, uses = time.monotonic(), []
        for name in self._watched.live.on_demand:
            lane, woke_at = traffic.get(name, LaneTraffic()), self._woke_at.get(name)
            ended_at = now if lane.active else 0 if lane.idle_s is None else now - lane.idle_s
            used_at = self._used_at[name] = max(self._used_at.get(name, 0), ended_at, woke_at or 0)
            booted = self._watched.box.state.booted
            boots = (boot.boot_s for instance, boot in booted.items() if split_instance_name(instance)[0] == name)
            boot_s = next(filter(None, boots), 0)
            awake_s = None if woke_at is None else now - woke_at
            uses.append(LaneUse(name, lane, boot_s, awake_s, now - used_at, name in self.held))
        return uses

    def _measure(self) -> tuple[Sharing, float]:
        return sharing_now(self._watched.live, self._watched.box.observed, self._demands), time.monotonic()

    def _hold_only(self, names: list[str], doing: str = "") -> None:
        if names != self.held:
            router = self._watched.routes(doing or "letting users back in")
            router.hold([name for name in self.held if name not in names], state="serving")
            router.hold([name for name in names if name not in self.held], state="booting")
            self.held = names

    def _sleep(self, names: list[str], why: str, doing: str) -> bool:
        """Hold these lanes' new requests. Then stop the lanes if none has a request in flight, and say if it did."""
        self._hold_only(names, doing)
        traffic = self._gateway.traffic(GATEWAY_TIMEOUT_S) if names else {}
        if any(traffic[name].active for name in names):
            return False
        self.held = []
        for name in names:
            put_to_sleep(self._watched.live, name, self._watched.routes(doing))
            self._woke_at.pop(name)
            self._announcer.info("slept", name, f"{name} sleeps, since {why}.")
        return True

    def _wake(self, name: str) -> None:
        watched, live = self._watched, self._watched.live
        router = watched.routes(f"waking {name}")
        self._without_room.discard(name)
        if self._prepared:
            self._prepared.discard(name)
        if has_changed(live, name, watched.box.state):
            self._announcer.warn("changed", name, f"{name}'s program or files have changed, so it is checked again.")
            self._healer.boot_and_check(name, "woke")
            return
        try:
            require_secrets(live.only([name]), watched.box.observed)
            began = self._heard_at = time.monotonic()
            boot_s = wake(live, name, watched.box.state, router, self._require_gateway)
            self._woke_at[name] = began + boot_s
            self._announcer.info("woke", name, f"{name} is awake, after {boot_s:.1f} s.")
        except GatewayLost:
            pass
        except SeatrialError as error:
            self._healer.note_failure(name, str(error))

    def _require_gateway(self) -> None:
        """Its requests are gone, and every other lane is out of reach for as long as this boot goes on."""
        self._watched.find_dead()
        with suppress(CouldNotRun):
            self._gateway.traffic(1)
            self._heard_at = time.monotonic()
        is_hung = time.monotonic() - self._heard_at > self._watched.live.shape.watch.hung_after_s / 2
        if is_hung or GATEWAY in self._watched.died:
            raise GatewayLost
