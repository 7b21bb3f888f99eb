"""The watcher's process: starting it, ending it, and whether it lives.

It holds a lock for life, which the gateway and `status` test. A rollout does not replace a watcher that runs. It sends
it a command line and an environment to become. So the watcher gets the rollout's Seatrial, PATH and secrets, and
keeps the pid that systemd follows.
"""

import json
import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import psutil

from seatrial.base import paths, runner
from seatrial.base.console import say
from seatrial.base.errors import CouldNotRun
from seatrial.base.file_locks import is_locked, open_lock, try_lock
from seatrial.base.secrets import secret, secrets_file
from seatrial.box.lock import Holder
from seatrial.gateway.routes import WATCHER_FILE
from seatrial.spec.release import Release

LOCK_FLAG = "--lock-on-stdin"
STOP_PATIENCE_S = 3
# Without these, glibc keeps what each of its threads has freed, and the watcher grows by a few MiB.
SMALL_HEAP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}


@dataclass(frozen=True)
class WatcherStatus:
    state: Literal["running", "frozen", "gone", "off"] = "off"
    pid: int | None = None
    doing: str | None = None

    def __str__(self) -> str:
        if self.state == "running":
            return f"running, pid {self.pid}" + (f", {self.doing}" if self.doing else "")
        return "off" if self.state == "off" else self.state.upper()


def watcher_status(holder: Holder | None = None) -> WatcherStatus:
    """A watcher that was ended on purpose leaves no file, so one that has left its file is gone.

    `holder` is that of the box, which says what the watcher is doing.
    """
    try:
        written = _lock_file().read_text().strip()
    except FileNotFoundError:
        return WatcherStatus()
    pid = int(written) if written.isdecimal() else None
    if not is_locked(_lock_file()):
        return WatcherStatus("gone", pid)
    with suppress(psutil.Error):
        if pid and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            return WatcherStatus("frozen", pid)
    return WatcherStatus("running", pid, holder.why if holder and holder.is_watcher else None)


def watchers_secrets(release: Release) -> dict[str, str]:
    """Return the release's secrets that the watcher was given. No other process has those of a sleeping lane."""
    names = {name for lane in release.lanes for name in release.services[lane].secrets}
    if names and (found := watcher_status()).state in ("running", "frozen") and found.pid:
        with suppress(psutil.Error):
            return {
                name: value for name, value in psutil.Process(found.pid).environ().items() if name in names and value
            }
    return {}


def is_watched(release: Release | None) -> bool:
    return release is not None and release.has_routes_file and release.shape.watch.enabled and not release.cluster


def start_watcher(release: Release) -> None:
    """Start the watcher as this command would run it, or have the one that runs become that."""
    argv = runner.module_argv("seatrial.scripts.watch_box", LOCK_FLAG)
    folders = {"SEATRIAL_HOME": paths.home(), "SEATRIAL_CACHE": paths.cache(), "SEATRIAL_EVIDENCE": paths.evidence()}
    env = {**os.environ, **SMALL_HEAP, **{name: str(folder) for name, folder in folders.items()}}
    env |= {name: secret(name) for service in release.services.values() for name in service.secrets}
    if missing := sorted({name for lane in release.lanes for name in release.services[lane].secrets if not env[name]}):
        say(f"Warning: the watcher cannot boot a lane that needs {', '.join(missing)}. Put that in {secrets_file()}.")
    if search_path := env.get("PYTHONPATH"):  # the watcher runs in another folder
        env["PYTHONPATH"] = os.pathsep.join(str(Path(part).absolute()) for part in search_path.split(os.pathsep))
    if watcher_status().state != "running" or not _send(json.dumps({"argv": argv, "env": env}).encode() + b"\n"):
        with take_watchers_place() as lock:
            write_pid(lock, runner.spawn(argv, env, paths.watcher_log(), paths.home(), lock).pid)


def stop_watcher() -> bool:
    """End the watcher on purpose. Return whether one was running."""
    state = watcher_status().state
    if state != "off":
        with take_watchers_place():
            forget_watcher()
    return state == "running"


def forget_watcher() -> None:
    _lock_file().unlink(missing_ok=True)
    _pipe().unlink(missing_ok=True)


def take_watchers_place() -> BinaryIO:
    """End any watcher that runs, and return its lock."""
    lock = open_lock(_lock_file())
    for ending, patience_s in ((None, 0.1), (signal.SIGTERM, STOP_PATIENCE_S), (signal.SIGKILL, STOP_PATIENCE_S)):
        if ending and (found := watcher_status()).state != "gone" and found.pid:
            with suppress(ProcessLookupError):
                os.kill(found.pid, ending)
        if try_lock(lock, patience_s):
            return lock
    lock.close()
    raise CouldNotRun(f"The watcher (pid {watcher_status().pid}) does not end.")


def write_pid(lock: BinaryIO, pid: int) -> None:
    with suppress(OSError):
        lock.truncate(0)
        lock.write(f"{pid}\n".encode())


class Successor:
    """The watcher's end of the pipe on which a rollout tells it what to become."""

    def __init__(self, lock: BinaryIO) -> None:
        with suppress(FileExistsError):
            os.mkfifo(_pipe(), 0o600)
        self._lock, self._order = lock, bytearray()
        self._pipe = os.fdopen(os.open(_pipe(), os.O_RDWR), "rb")
        threading.Thread(target=lambda: self._order.extend(self._pipe.readline()), daemon=True).start()

    @property
    def is_dismissed(self) -> bool:
        """Whether the lock's file has been deleted, as it is with a whole home."""
        return not os.fstat(self._lock.fileno()).st_nlink

    def take_over_if_sent(self) -> None:
        if self._order:
            order = json.loads(self._order)
            os.dup2(self._lock.fileno(), 0)
            os.execve(order["argv"][0], order["argv"], order["env"])


def _send(order: bytes) -> bool:
    """Write to the watcher's pipe. Return False if no watcher reads it."""
    with suppress(OSError), os.fdopen(os.open(_pipe(), os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
        return pipe.write(order) == len(order)
    return False


def _lock_file() -> Path:
    return paths.routing_folder() / WATCHER_FILE


def _pipe() -> Path:
    return paths.home() / "watcher.pipe"
