"""The watcher's loop: stand aside for a command, else look, wait for the gateway, and take one step."""

import os
import time
import traceback
from contextlib import suppress

import psutil

from seatrial.base.console import say
from seatrial.base.errors import CouldNotRun, SeatrialError
from seatrial.box.lock import is_held, is_wanted
from seatrial.box.notify import Announcer
from seatrial.box.watcher import Successor, forget_watcher, is_watched
from seatrial.gateway.traffic import LaneTraffic
from seatrial.spec.shape import GATEWAY
from seatrial.watch.gateway_client import GatewayClient, NoTraffic
from seatrial.watch.hangs import lead_s
from seatrial.watch.healing import Healer
from seatrial.watch.on_demand import LanesOnDemand
from seatrial.watch.pressure import Pressure
from seatrial.watch.watched_box import MustStandAside, WatchedBox

TICK_S = 1.0
QUICK_TICK_S = 0.02  # while a lane is waited for. It grows with the wait
ASIDE_S = 0.1
AFTER_WAKE_S = 0.5
AFTER_ERROR_S = 2
# After a look that could not find a process. It may have ended just then, or be out of sight in another namespace.
LOOK_AGAIN_S = (1, 60)
REPEAT_PROBLEM_S = 3600


class Watcher:
    def __init__(self, successor: Successor) -> None:
        self._successor, self._announcer, self._watched = successor, Announcer(), WatchedBox()
        self._healer, self._pressure = Healer(self._watched, self._announcer), Pressure(self._announcer)
        self._lanes = LanesOnDemand(self._watched, self._healer, self._announcer)
        self._traffic: dict[str, LaneTraffic] = {}
        self._looked_at = self._heard_at = time.monotonic()
        self._is_fresh = True  # nothing has been done since the look
        self._blind_looks = 0  # in a row
        self._problem, self._problem_at = "", 0.0  # the last that was announced
        self._inherited = [child.pid for child in psutil.Process().children()]  # lanes that the last program started

    def run(self) -> str:
        """Watch until there is nothing to watch, and return why."""
        try:
            while not self._successor.is_dismissed:
                self._successor.take_over_if_sent()
                if why_ended := self._turn():
                    return why_ended
            return "Its files were deleted."
        finally:
            self._watched.release()

    def _turn(self) -> str | None:
        self._inherited = [pid for pid in self._inherited if not _has_ended(pid)]
        try:
            if is_wanted() or (not self._watched.has_lock and is_held()):
                raise MustStandAside
            if self._watched.is_stale and (why_ended := self._look()):
                return why_ended
            if self._step():
                self._watched.forget()
                self._lanes.held = []
            if not self._lanes.held:
                self._watched.release()
        except MustStandAside:
            self._stand_aside(ASIDE_S)
        except Exception as error:  # whatever it is, the box needs its watcher
            if not isinstance(error, SeatrialError | OSError):
                say(traceback.format_exc())
            self._report(f"The watcher cannot do its work, and keeps trying: {error or type(error).__name__}")
            self._stand_aside(AFTER_ERROR_S)
        return None

    def _stand_aside(self, pause_s: float) -> None:
        self._watched.release()
        self._watched.forget()
        self._healer.stand_aside()
        self._lanes.stand_aside()
        time.sleep(pause_s)
        self._heard_at = time.monotonic()

    def _look(self) -> str | None:
        watched = self._watched
        watched.look()
        if not is_watched(watched.box.live):
            watched.hold("ending")
            forget_watcher()
            return "The live release has no watcher." if watched.box.live else "No release is live."
        self._gateway = GatewayClient(watched.live.url, watched.api_key, watched.live)
        self._announcer.follow(watched.live)
        self._healer.follow(self._gateway)
        self._lanes.follow(self._gateway)
        self._looked_at = time.monotonic()
        self._is_fresh, self._blind_looks = True, 0 if watched.has_every_process else min(self._blind_looks + 1, 10)
        if (gateway := watched.box.instances.get(GATEWAY)) is None or gateway.healthy or not gateway.running:
            self._heard_at = self._looked_at
        return None

    def _step(self) -> bool:
        """Do the most urgent thing. Return whether the box must be looked at again."""
        healer, lanes, watched = self._healer, self._lanes, self._watched
        if healer.restore():
            time.sleep(ASIDE_S)
            return False
        was_fresh, is_heard = self._is_fresh, self._listen()
        watched.find_dead()
        if healer.end_hangs(time.monotonic() - self._heard_at) or healer.take_out_dead() or healer.has_lost_a_worker():
            return True
        if self._traffic and (healer.mark_given_up(self._traffic) or self._sleep_idle()):
            return True
        if healer.restart([GATEWAY, *watched.live.always_on]):
            return True
        if self._traffic and lanes.swap(self._traffic):
            self._let_first_tokens_out()
            return True
        if self._waited_s() is None and not was_fresh:
            lanes.prepare_one()
        is_failing = not is_heard or any(lane.is_lost for lane in self._traffic.values())
        pause_s = LOOK_AGAIN_S[0] if is_failing else min(LOOK_AGAIN_S[0] * 2**self._blind_looks / 2, LOOK_AGAIN_S[1])
        return bool(self._blind_looks) and time.monotonic() - self._looked_at > pause_s

    def _let_first_tokens_out(self) -> None:
        """Pause after a wake, since a look would take the CPU from them. A request for another lane ends the pause."""
        self._watched.release()
        if sum(lane.wanted_s is not None for lane in self._traffic.values()) == 1:
            with suppress(CouldNotRun):
                self._gateway.wait_for_traffic(AFTER_WAKE_S, TICK_S)

    def _sleep_idle(self) -> bool:
        return self._lanes.sleep_idle(self._traffic, self._pressure.check(self._watched.live))

    def _listen(self) -> bool:
        """Wait a tick for the gateway's traffic, and return whether the gateway answered."""
        hung_after_s, waited_s = self._watched.live.shape.watch.hung_after_s, self._waited_s()
        tick_s = min(TICK_S, lead_s(hung_after_s) / 2)
        wait_s = 0 if self._is_fresh else tick_s if waited_s is None else min(max(waited_s / 50, QUICK_TICK_S), tick_s)
        self._is_fresh, self._traffic = False, {}
        began = time.monotonic()
        try:
            self._traffic = self._gateway.wait_for_traffic(wait_s, min(hung_after_s / 10, 5))
        except NoTraffic as error:
            self._report(f"{error} Until then, the watcher only restarts what dies.")
            time.sleep(tick_s)
        except CouldNotRun:
            time.sleep(max(ASIDE_S - (time.monotonic() - began), 0))
            return False
        self._heard_at = time.monotonic()
        return True

    def _waited_s(self) -> float | None:
        """Return for how long the lane that was asked for last has been waited for."""
        waited = [lane.wanted_s for lane in self._traffic.values() if lane.wanted_s is not None]
        return min(waited, default=None)

    def _report(self, problem: str) -> None:
        if problem != self._problem or time.monotonic() - self._problem_at > REPEAT_PROBLEM_S:
            self._problem, self._problem_at = problem, time.monotonic()
            self._announcer.warn("error", None, problem)


def _has_ended(child: int) -> bool:
    with suppress(ChildProcessError):
        return bool(os.waitpid(child, os.WNOHANG)[0])
    return True
