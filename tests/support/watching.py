"""For tests of the watcher: its events, and a box with room for only so many lanes."""

import os
import signal
import threading
import time
from contextlib import AbstractContextManager, suppress

import psutil
import requests

from seatrial.box.budget_inputs import MEMINFO, parse_meminfo
from seatrial.box.events import read_events
from seatrial.box.watcher import watcher_status
from seatrial.runtimes import RUNTIMES
from tests.support.servers import wait_until


def happened(kind, lane=None):
    return [event for event in read_events(10_000) if event.kind == kind and lane in (None, event.lane)]


def states(box):
    return {model["id"]: model["state"] for model in requests.get(f"{box.url}/v1/models").json()["data"]}


def is_served(box):
    with suppress(requests.RequestException):
        return "Paris" in box.ask()


def room_for(lanes):
    """The keys of a lane on demand, of which the free memory holds just so many. Other tests may use some of it."""
    total, used = parse_meminfo(MEMINFO.read_text())
    return {"on_demand": True, "memory": {"resident_gib": round((total - used) / (lanes + 0.5), 2)}}


def kill_watcher():
    os.kill(watcher_status().pid, signal.SIGKILL)
    wait_until(lambda: watcher_status().state == "gone")


class MostAwake(AbstractContextManager):
    """Counts the engines of this home that run at once, from the box's own processes."""

    def __init__(self, box):
        self.count, self._box, self._has_ended = 0, box, False
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._has_ended = True
        self._thread.join()

    def _watch(self):
        while not self._has_ended:
            lanes = [seen for seen in RUNTIMES[self._box.runtime].instances() if seen.name != "gateway"]
            self.count = max(self.count, sum(bool(seen.pid and psutil.pid_exists(seen.pid)) for seen in lanes))
            time.sleep(0.1)
