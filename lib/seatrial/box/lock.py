"""The lock of the box. The kernel frees it when its holder dies, so it is never stale.

A command never waits for another command. It does wait for the watcher, which lets go as soon as its step has ended.
"""

import getpass
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from seatrial.base import paths
from seatrial.base.cluster import ClusterTarget, attached
from seatrial.base.console import say
from seatrial.base.errors import CouldNotRun
from seatrial.base.file_locks import is_locked, open_lock, try_lock
from seatrial.base.files import utc_now, write_even_if_full
from seatrial.base.lease import LEASE_S, LeaseTaken, lease_holder, leased

PATIENCE_S = 0.5  # long enough to outlast a `status`, which takes the lock to test it


class Holder(BaseModel):
    who: str
    when: str
    why: str
    pid: int
    is_watcher: bool = False

    def __str__(self) -> str:
        return f"{self.who} (pid {self.pid}) since {self.when}, for {self.why}"


def operator() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return f"uid {os.getuid()}"


@contextmanager
def locked(why: str) -> Iterator[None]:
    """Hold the box, or the cluster that this home is attached to, for a command."""
    cluster = attached()
    with _locked_cluster(cluster, why) if cluster else _locked_box(why):
        yield


@contextmanager
def _locked_cluster(cluster: ClusterTarget, why: str) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(leased(cluster, _this_holder(why).model_dump_json()))
        except LeaseTaken:
            holder, then = lock_holder() or "another run", f"If it has died, its lock ends within {LEASE_S} s"
            raise CouldNotRun(f"The cluster is locked by {holder}. Wait for it to end. {then}.") from None
        yield


@contextmanager
def _locked_box(why: str) -> Iterator[None]:
    with ExitStack() as held:
        lock, told = held.enter_context(open_lock(_lock_file())), None
        with suppress(OSError):  # a full disk must not prevent `down`
            try_lock(held.enter_context(open_lock(_wanted_file())), PATIENCE_S, shared=True)
        while not try_lock(lock, PATIENCE_S):
            if not ((holder := _holder()) and holder.is_watcher):
                raise CouldNotRun(f"The box is locked by {holder or 'another run'}. Wait for it to end.")
            if holder.why != told:
                told = holder.why
                say(
                    f"Waiting for the watcher, which is {told}. "
                    f"`kill {holder.pid}` ends the watcher, and `seatrial watch` or a rollout starts it again."
                )
        sign(why)
        yield


def lock_for_watcher() -> BinaryIO | None:
    """Return the lock, which closing frees, or None if a command has the box or waits for it."""
    lock = open_lock(_lock_file())
    if not is_wanted() and try_lock(lock):
        return lock
    lock.close()
    return None


def is_wanted() -> bool:
    """Tell whether a command holds the box, or waits for it."""
    return is_locked(_wanted_file(), even_shared=True)


def sign(why: str, *, is_watcher: bool = False) -> None:
    """Say who holds the box, and why."""
    holder = _this_holder(why, is_watcher=is_watcher)
    with suppress(OSError):
        write_even_if_full(paths.home() / "lock.json", holder.model_dump_json().encode())


@contextmanager
def exclusive(path: Path, other: str) -> Iterator[None]:
    """Lock a job that must not run twice at once, and does not hold the box."""
    with open_lock(path) as lock:
        if not try_lock(lock, PATIENCE_S):
            raise CouldNotRun(f"{other} is running. Wait for it to end.")
        yield


def is_held() -> bool:
    return is_locked(_lock_file())


def lock_holder() -> Holder | None:
    if cluster := attached():
        return Holder.model_validate_json(told) if (told := lease_holder(cluster)) else None
    return _holder() if is_held() else None


def _this_holder(why: str, *, is_watcher: bool = False) -> Holder:
    who = "the watcher" if is_watcher else f"{operator()}@{socket.gethostname()}"
    return Holder(who=who, when=utc_now(), why=why, pid=os.getpid(), is_watcher=is_watcher)


def _holder() -> Holder | None:
    with suppress(OSError, ValidationError):
        return Holder.model_validate_json((paths.home() / "lock.json").read_bytes())
    return None


def _lock_file() -> Path:
    return paths.home() / "lock"


def _wanted_file() -> Path:
    return paths.home() / "lock.wanted"
