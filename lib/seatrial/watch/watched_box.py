"""The box as the watcher last saw it, and the watcher's hold on it.

A full look asks Docker, or reads every process. So it is taken only after something has changed, and in between the
watcher only checks that the same processes live.
"""

import json
import os
from contextlib import suppress
from subprocess import DEVNULL
from typing import BinaryIO

import psutil

from seatrial.base import paths, runner
from seatrial.base.cluster import attached
from seatrial.base.errors import NeedsPerson
from seatrial.base.secrets import API_KEY, secret
from seatrial.box.live import Box, read_box
from seatrial.box.lock import lock_for_watcher, sign
from seatrial.box.router import Router
from seatrial.box.watcher import LOCK_FLAG
from seatrial.client.access import read_routes
from seatrial.runtimes.process_table import is_alive
from seatrial.spec.release import Release


class MustStandAside(Exception):
    """A command has the box, or has changed it since the watcher looked."""


class WatchedBox:
    box: Box

    def __init__(self) -> None:
        self.died: set[str] = set()  # the services whose process has ended since the look
        self.routed: set[str] = set()  # the lanes whose route named an instance
        self._processes: dict[str, psutil.Process] = {}
        self._version: object = None  # of the state file at the look. None asks for another
        self._lock: BinaryIO | None = None
        self._router = Router()
        self._doing = ""

    @property
    def live(self) -> Release:
        return self.box.require_live()

    @property
    def api_key(self) -> str:
        return self.box.secrets_in_use().get(API_KEY, secret(API_KEY)).strip()

    @property
    def awake(self) -> list[str]:
        """The lanes on demand that users reach, and whose process lives."""
        instances, live = self.box.instances, self.live
        serving = [seen for seen in instances.values() if seen.running and seen.is_routed and not seen.restarts]
        sound = {seen.name for seen in serving if seen.hash == live.services[seen.name].hash} - self.died
        return [name for name in live.on_demand if name in sound]

    @property
    def has_every_process(self) -> bool:
        """False if the runtime's processes cannot be seen from here, so that only a look shows a death."""
        return all(name in self._processes for name, seen in self.box.instances.items() if seen.running)

    @property
    def has_lock(self) -> bool:
        return self._lock is not None

    @property
    def is_stale(self) -> bool:
        return self._version != _state_version() or bool(attached())

    def look(self) -> None:
        version = _state_version()
        self.box, self._version, self._processes, self.died = read_box(), version, {}, set()
        routes = read_routes()
        self.routed = {name for name, lane in routes.users.lanes.items() if lane.url} if routes else set()
        for name, seen in self.box.instances.items():
            with suppress(psutil.Error):
                self._processes |= {name: psutil.Process(seen.pid)} if seen.running and seen.pid else {}
        if not self.box.state.run:  # a process that dies takes its secrets with it, so they are kept for its restart
            os.environ.update(self.box.secrets_in_use())

    def forget(self) -> None:
        self._version = None

    def find_dead(self) -> None:
        self.died |= {name for name, process in self._processes.items() if not is_alive(process)}

    def hold(self, doing: str) -> None:
        """Take the box if it is as it was seen, and say what for."""
        if self._lock is None:
            self._lock = lock_for_watcher()
            if self._lock is None or self.is_stale:
                self.release()
                raise MustStandAside
        if doing != self._doing:
            self._doing = doing
            sign(doing, is_watcher=True)

    def routes(self, doing: str) -> Router:
        self.hold(doing)
        self._router.open(self.live, self.box.state, self.box.observed)
        return self._router

    def release(self) -> None:
        """Let go of the box, and of any hold on a lane that still runs."""
        if self._router.routes:
            with suppress(OSError):
                self._router.end_holds()
        self._router.close()
        if self._lock:
            self._lock.close()
        self._lock, self._doing = None, ""

    def repair(self, doing: str, script: str, *flags: str) -> tuple[bool, str]:
        """Run a script with the box's lock, and return whether it passed and what it said.

        It is a process of its own, so its memory is freed, and it goes on if the watcher is killed.
        """
        self.hold(doing)
        self._router.end_holds()
        self._router.close()
        try:
            argv = runner.module_argv(f"seatrial.scripts.{script}", *flags, LOCK_FLAG, "--json")
            done = runner.outcome(argv, timeout_s=None, stdin=self._lock, stderr=DEVNULL)
        finally:
            self.forget()
            self.release()
        with suppress(ValueError, LookupError):
            result = json.loads(done.stdout)
            if "error" in result:
                return False, result["error"]
            problems = [f"{c['name']}: {c['detail']}" for c in result["checks"] if c["verdict"] != "pass"]
            has_passed = result["exit_code"] != NeedsPerson.exit_code and result["verdict"] != "fail"
            said = [result["outcome"]] if has_passed else problems
            return has_passed, " ".join([*said, f"Transcript: {result['transcript']}"])
        return False, f"{script} ended with code {done.returncode}, and no result."


def _state_version() -> object:
    with suppress(FileNotFoundError):
        status = paths.state_file().stat()
        return status.st_ino, status.st_mtime_ns
    return ()
