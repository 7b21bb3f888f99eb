"""Finding what has died or hung, and bringing it back."""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from seatrial.base import paths
from seatrial.base.errors import SeatrialError
from seatrial.base.files import open_private
from seatrial.box.changes import drift
from seatrial.box.notify import Announcer
from seatrial.gateway.traffic import LaneTraffic
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import ObservedNode
from seatrial.spec.shape import GATEWAY
from seatrial.watch.back_off import BackOff
from seatrial.watch.gateway_client import GatewayClient
from seatrial.watch.hangs import HangMonitor, lead_s
from seatrial.watch.watched_box import WatchedBox
from seatrial.watch.workers import MAX_POLL_S, WorkerMonitor, unreachable_worker

KEPT_LINES = 2000
THE_BOX = ""  # in place of a service's name


class Healer:
    """Each step returns whether it did something, after which the box must be looked at again."""

    def __init__(self, watched: WatchedBox, announcer: Announcer) -> None:
        self.back_offs = defaultdict[str, BackOff](BackOff)
        self._watched, self._announcer = watched, announcer
        self._monitors: dict[tuple[str, int | None], HangMonitor] = {}
        self._workers: dict[tuple[str, int | None], WorkerMonitor] = {}
        self._out_of_reach: set[str] = set()  # the workers that this has been announced of
        self._down: set[str] = set()  # the services whose fault has been announced
        self._gateway_pid: int | None = None

    def follow(self, gateway: GatewayClient) -> None:
        """After a look, watch each lane that serves for a hang. One that was watched before keeps its clock."""
        live = self._watched.live
        sound = {name: seen for name, seen in self._watched.box.instances.items() if not self._fault(name)}
        watched = {(name, seen.pid): seen for name, seen in sound.items() if name != GATEWAY}
        for key in self._monitors.keys() - watched.keys():
            self._monitors.pop(key).end()
        for key in watched.keys() - self._monitors.keys():
            self._monitors[key] = HangMonitor(live, watched[key], gateway)
        for key in self._workers.keys() - watched.keys():
            self._workers.pop(key).end()
        for key in [key for key, seen in watched.items() if seen.workers and key not in self._workers]:
            self._workers[key] = WorkerMonitor(key[0], live.shape.watch.hung_after_s)
        if (seen := sound.get(GATEWAY)) and seen.restarts and self._gateway_pid not in (None, seen.pid):
            self._announcer.warn("died", GATEWAY, "The gateway died, and its runtime has restarted it.")
        self._gateway_pid = seen.pid if seen else None
        for name in {*sound, *self._watched.routed} & {*self._down, *filter(self._is_given_up, live.services)}:
            self._down.discard(name)  # a command has brought it back, though it may have died again
            self.back_offs[name].is_back()
        for name in sound:
            self.back_offs[name].is_back()

    def stand_aside(self) -> None:
        while self._monitors:
            self._monitors.popitem()[1].end()
        while self._workers:
            self._workers.popitem()[1].end()

    def has_lost_a_worker(self) -> bool:
        """One out of reach is only announced, since ssh can fail while the lane serves. Without it the lane hangs."""
        nodes = [(name, node) for (name, _), monitor in self._workers.items() for node in monitor.nodes]
        for name, node in nodes:
            self._note_reach(name, node, "The lane is left running, unless it hangs.")
        if has_lost := any(node.state == "dead" for _, node in nodes):
            self.stand_aside()
        return has_lost

    def restore(self) -> bool:
        """End the run of a driver that died. Nothing else is done before that, even if it fails."""
        run = self._watched.box.state.run
        if run is None or run.gave_up:
            self.back_offs[THE_BOX].is_back()
            return False
        if self.back_offs[THE_BOX].is_due(time.monotonic()):
            self._watched.hold("restoring the box")
            if not self.back_offs[THE_BOX].failures:
                self._announcer.warn("interrupted", None, f"The box is being restored, since {run}.")
            has_passed, said = self._watched.repair("restoring the box", "boot_release")
            self._note_outcome(THE_BOX, has_passed, "restored", said)
        return True

    def end_hangs(self, gateway_silent_s: float) -> bool:
        """Kill what hangs. The requests that have had no reply from a lane then wait for its next instance."""
        hung = {name: monitor.why_hung for (name, _), monitor in self._monitors.items() if monitor.why_hung}
        hung_after_s = self._watched.live.shape.watch.hung_after_s
        if gateway_silent_s >= hung_after_s - lead_s(hung_after_s) and not self._fault(GATEWAY):
            hung = {GATEWAY: f"it has not answered for {gateway_silent_s:.0f} s"}
        for name, why in hung.items():
            self._take_out(name, "hung", f"{name} is hung: {why}.")
            RUNTIMES[self._watched.live.runtime].kill(name)
        return bool(hung)

    def take_out_dead(self) -> bool:
        """Hold the users of each service that has died, and stop what is left of a lane on demand."""
        live, instances = self._watched.live, self._watched.box.instances
        runtime, faults = RUNTIMES[live.runtime], {name: self._fault(name) for name in live.services}
        dead = [name for name in (GATEWAY, *live.always_on) if faults[name] and name not in self._down]
        for name in dead:
            self._take_out(name, "died", f"{name} is down: {faults[name]}.")
        if len(set(dead) - {GATEWAY}) > 1:  # as after a reboot, when Docker starts them all at once
            for name in set(dead) - {GATEWAY}:
                runtime.kill(name)
        stray = [name for name in live.on_demand if self._is_stray(name)]
        for name in stray:
            if name in self._watched.routed:
                self._take_out(name, "died", f"{name} is down: {faults[name]}. Its next request wakes it.")
            self._watched.hold(f"stopping what is left of {name}")
            if name in instances:
                runtime.kill(name)
        return bool(dead or stray)

    def restart(self, names: list[str]) -> bool:
        """Restart the first of these that is down and due."""
        due = (name for name in names if name in self._down and self.back_offs[name].is_due(time.monotonic()))
        if (name := next(due, None)) is None:
            return False
        if node := unreachable_worker(self._watched.live.services[name]):  # as while it reboots. That is no failed try
            self._note_reach(name, node, "The lane is restarted once it can.")
            self.back_offs[name].retry_at = time.monotonic() + MAX_POLL_S
            return False
        self.boot_and_check(name, "restarted")
        return True

    def boot_and_check(self, name: str, kind: str) -> None:
        has_passed, said = self._watched.repair(f"restarting {name}", "restart_lane", f"--lane={name}", "--yes")
        self._note_outcome(name, has_passed, kind, said)

    def note_failure(self, name: str, why: str) -> None:
        back_off, now = self.back_offs[name], time.monotonic()
        back_off.failed(now)
        then = "" if self._is_given_up(name) else f" The next try is in {back_off.retry_at - now:.0f} s."
        if name in self._watched.live.on_demand:
            self.mark_failed(name)
        self._announcer.warn("failed", name or None, f"{name or 'The box'} did not come up: {why.rstrip('.')}.{then}")
        self._say_if_given_up(name)

    def mark_failed(self, name: str) -> None:
        """Show a sleeping lane as down. Its requests still wait, and make the watcher try again."""
        if self._watched.has_lock:  # else the repair that failed has done it
            self._watched.routes(f"marking {name}").hold([name], has_failed=True)

    def mark_given_up(self, traffic: Mapping[str, LaneTraffic]) -> bool:
        """Have the gateway refuse the users of each lane that is given up on, and of no other."""
        wrong = [name for name, lane in traffic.items() if (lane.state == "down") != self._is_given_up(name)]
        for name in wrong:
            router = self._watched.routes(f"marking {name}")
            if self._is_given_up(name):
                router.give_up([name])
            else:
                (router.put_to_sleep if name in self._watched.live.on_demand else router.withdraw)([name])
        return bool(wrong)

    def _note_reach(self, name: str, node: ObservedNode, then: str) -> None:
        if not node.why_unreachable:
            self._out_of_reach.discard(node.box)
        elif node.box not in self._out_of_reach:
            self._out_of_reach.add(node.box)
            message = f"{name}'s worker {node.box} cannot be reached: {node.why_unreachable} {then}"
            self._announcer.warn("unreachable", name, message)

    def _is_given_up(self, name: str) -> bool:
        return self.back_offs[name].is_given_up(time.monotonic())

    def _fault(self, name: str) -> str | None:
        seen = self._watched.box.instances.get(name)
        if name in self._watched.died:
            return "its process has ended"
        faults = drift(self._watched.live.services[name], seen)
        return faults[0] if faults else None if seen and seen.is_routed else "the gateway does not send users to it"

    def _is_stray(self, name: str) -> bool:
        """Tell whether a lane on demand is neither awake nor asleep."""
        is_there = name in self._watched.box.instances or name in self._watched.routed
        return is_there and name not in self._watched.awake

    def _take_out(self, name: str, kind: str, message: str) -> None:
        router, live = self._watched.routes(f"restarting {name}"), self._watched.live
        if name != GATEWAY:
            (router.put_to_sleep if name in live.on_demand else router.withdraw)([name])
        self._announcer.warn(kind, name, message + self._keep_log(name))
        self._down |= set() if name in live.on_demand else {name}
        self.back_offs[name].crashed(time.monotonic())
        self._say_if_given_up(name)

    def _keep_log(self, name: str) -> str:
        """Save the end of the instance's log, which goes with its container, and say where it is."""
        seen, path = self._watched.box.instances.get(name), paths.home() / "logs" / f"{name}.fault.log"
        with suppress(SeatrialError, OSError):
            if log := RUNTIMES[self._watched.live.runtime].logs(name, KEPT_LINES, seen.slot if seen else None):
                path.parent.mkdir(exist_ok=True)
                with open_private(path, truncate=True) as file:
                    file.write(log.encode(errors="replace"))
                return f" The end of its log is in {path}"
        return ""

    def _note_outcome(self, name: str, has_passed: bool, kind: str, said: str) -> None:
        if has_passed:
            self._down.discard(name)
            self.back_offs[name].is_back()
            self._announcer.info(kind, name or None, said)
        else:
            self.note_failure(name, said)

    def _say_if_given_up(self, name: str) -> None:
        if self._is_given_up(name):
            why = self.back_offs[name].why_given_up
            again = f"seatrial restart --lane {name}" if name else "seatrial rollback"
            message = f"The watcher has stopped trying {name or 'to restore the box'}: {why}."
            self._announcer.warn("gave_up", name or None, f"{message} Fix the cause, then run `{again}`.")
