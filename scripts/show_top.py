"""A live view of each lane's traffic, and of the box's memory, temperature, power and events. Ctrl-C ends it.

    python scripts/show_top.py
    python scripts/show_top.py --once --json

It sends no request to a model, and wakes no lane. Without a terminal it prints one view.
"""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from seatrial.base.console import plain
from seatrial.base.errors import SeatrialError
from seatrial.base.signals import Signals
from seatrial.base.tables import shown, table
from seatrial.box.events import Event, recent_events
from seatrial.box.lock import lock_holder
from seatrial.box.watcher import WatcherStatus, watcher_status
from seatrial.cli import command
from seatrial.runtimes.observed import ObservedNode
from seatrial.watch.readings import BoxReading, LaneReader, LaneReading
from seatrial.watch.watched_box import WatchedBox

INTERVAL_S = 1
SHOWN_EVENTS = 5
HEADERS = ("lane", "state", "running", "waiting", "tokens/s", "first token, s", "cache")


@dataclass
class Top(command.Result):
    release: str
    shape: str
    url: str
    lanes: dict[str, LaneReading]
    box: BoxReading | None  # none in a cluster
    watcher: WatcherStatus
    locked_by: str | None
    problem: str | None  # why the lanes have no figures
    events: list[Event]

    def text(self) -> str:
        rows = [
            (name, lane.state, lane.running, lane.waiting, lane.tokens_per_s, lane.first_token_s, _cache(lane))
            for name, lane in self.lanes.items()
        ]
        lines = [f"{self.shape} ({self.release}) at {self.url}", *([_box_line(self.box)] if self.box else [])]
        lines += [_worker_line(name, node) for name, lane in self.lanes.items() for node in lane.workers]
        lines += [f"Watcher: {self.watcher}"] if self.box else []
        lines += filter(None, [self.locked_by and f"Locked by {self.locked_by}", self.problem])
        return "\n".join([*lines, "", table(HEADERS, rows), "", *map(str, self.events)]).rstrip()


def show_top(*, once: bool = False) -> Top:
    watched = WatchedBox()
    lanes = LaneReader(watched)
    view = _read(watched, lanes)
    can_redraw = sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    if once or not can_redraw or sys.stdout is sys.stderr:  # the last is so under --json
        time.sleep(INTERVAL_S if any(lane.state == "serving" for lane in view.lanes.values()) else 0)
        return _read(watched, lanes)
    from rich.live import Live
    from rich.text import Text

    with suppress(KeyboardInterrupt), Signals(), Live(screen=True, auto_refresh=False) as screen:
        text = view.text()
        while screen.console.file.isatty():  # it is not once the SSH connection has gone
            screen.update(Text(plain(text), no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(INTERVAL_S)
            try:
                text = (view := _read(watched, lanes)).text()
            except SeatrialError as error:
                text = str(error)
    return view


def _read(watched: WatchedBox, reader: LaneReader) -> Top:
    if watched.is_stale or watched.died:
        watched.look()
    live, lanes, holder = watched.live, reader.read(), lock_holder()
    watcher = watcher_status(holder)
    locked_by = str(holder) if holder and not holder.is_watcher else None
    box, events = None if live.cluster else BoxReading.of(live.board), recent_events(SHOWN_EVENTS)
    return Top(live.hash, live.name, live.url, lanes, box, watcher, locked_by, reader.problem, events)


def _cache(lane: LaneReading) -> str | None:
    if lane.cache_use is not None:
        return f"{lane.cache_use:.0%}"
    return None if lane.cache_peak is None else f"peak {lane.cache_peak:.0%}"


def _worker_line(lane: str, node: ObservedNode) -> str:
    memory = "" if node.available_mib is None else f", {node.available_mib / 1024:.1f} GiB available"
    return f"{lane}'s worker {node}{memory}"


def _box_line(box: BoxReading) -> str:
    parts = [f"{box.available_mib / 1024:.1f} of {box.total_mib / 1024:.1f} GiB available"]
    gpus = enumerate(zip(box.gpu_used_gib, box.gpu_total_gib, strict=True))
    parts += [f"GPU {number} uses {used:.1f} of {total:.1f} GiB" for number, (used, total) in gpus]
    parts += ["temperature unknown" if box.temp_c is None else f"{shown(box.temp_c)} C"]
    return ", ".join([*parts, "power unknown" if box.power_w is None else f"{shown(box.power_w)} W"])


def main(argv: list[str] | None = None) -> int:
    return command.run_with_flags(show_top, command.parser(__doc__, "once").parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
