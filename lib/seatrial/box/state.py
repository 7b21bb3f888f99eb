"""The box's state: which release is live, what a driver is doing to it, and the lock that guards both."""

import getpass
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from seatrial.base import paths
from seatrial.base.errors import CouldNotRun, NeedsPerson
from seatrial.base.files import utc_now, write_whole
from seatrial.base.waivers import Waiver
from seatrial.client.access import read_routes
from seatrial.spec.board import RuntimeName


class Holder(BaseModel):
    who: str
    when: str
    why: str
    pid: int

    def __str__(self) -> str:
        return f"{self.who} (pid {self.pid}) since {self.when}, for {self.why}"


class Commit(BaseModel):
    """What the state becomes when a run's release goes live."""

    live: str
    accepted: list[str]
    runtimes: list[RuntimeName]
    waived: list[str]
    waivers: dict[str, list[Waiver]]
    unset_secrets: list[str]


class JournalEntry(BaseModel):
    kind: str
    release: str
    previous: str | None  # the release that was live when it began
    who: str
    started: str
    record: str
    step: str = "start"  # written before the step is taken
    touched: bool = False  # the box may differ from the live release
    gave_up: bool = False  # it ended, but could not restore the box
    commit: Commit | None = None  # written just before the routes are switched, and true once they are

    @property
    def id(self) -> str:
        return f"{self.release} {self.started}"

    def __str__(self) -> str:
        kind = {"ab": "A/B", "accuracy": "accuracy run"}.get(self.kind, self.kind)
        what = f"the {kind} of {self.release} that {self.who} began at {self.started[:19]}Z"
        return f"{what} {'could not restore the box' if self.gave_up else 'died'} at the step `{self.step}`"


class Booted(BaseModel):
    """An instance as a driver last saw it become healthy."""

    pid: int | None
    boot_id: str  # pids start again after a reboot
    held_gib: float | None  # by how much the memory in use rose
    held_by_gpu: list[float] = Field(default_factory=list)  # the same for each, where there are several


class State(BaseModel):
    version: Literal[1] = 1
    live: str | None = None  # the release that should serve: set only once it has passed acceptance
    accepted: list[str] = Field(default_factory=list)  # oldest first
    runtimes: list[RuntimeName] = Field(default_factory=list)  # those that may hold services of ours
    waived: list[str] = Field(default_factory=list)  # the live release's checks that a restore cannot expect to pass
    waivers: dict[str, list[Waiver]] = Field(default_factory=dict)  # by release: those that it was accepted with
    booted: dict[str, Booted] = Field(default_factory=dict)  # by instance
    run: JournalEntry | None = None  # if no one holds the lock, its driver died
    last_record: str | None = None
    unset_secrets: list[str] = Field(default_factory=list)  # optional ones that the live release runs without
    maybe_accepted: list[str] = Field(default_factory=list)  # those on disk when a damaged state had no backup

    def apply_commit(self) -> None:
        if self.run and self.run.commit:
            for name, value in self.run.commit:
                setattr(self, name, value)
            self.run.commit, self.run.touched = None, False

    def save(self) -> None:
        write_whole(paths.state_file(), self.model_dump_json(indent=2))


class DamagedState(NeedsPerson):
    pass


class NewerState(NeedsPerson):
    pass


class _Versioned(BaseModel):
    version: int = Field(strict=True)


def load_state() -> State:
    path = paths.state_file()
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        return State()
    with suppress(ValidationError):
        return _as_committed(State.model_validate_json(stored))
    with suppress(ValidationError):
        if _Versioned.model_validate_json(stored).version > State().version:
            raise NewerState(f"{path} is from a newer Seatrial. Upgrade. This one can only run `seatrial down`.")
    raise DamagedState(
        f"{path} is damaged. `seatrial down` keeps a copy and rebuilds it. Then run `seatrial rollback`."
    )


def _as_committed(state: State) -> State:
    """The switch of routes is the commit, so it counts even if its driver died before it saved the state."""
    if state.run and state.run.commit and (routes := read_routes()) and routes.committed_by == state.run.id:
        state.apply_commit()
    return state


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def operator() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return f"uid {os.getuid()}"


@contextmanager
def locked(why: str) -> Iterator[None]:
    """Hold the box. The kernel frees the lock when its holder dies, so it is never stale."""
    paths.home().mkdir(parents=True, exist_ok=True)
    lock = _lock()
    try:
        lock.acquire(timeout=0.5)  # long enough to outlast a `status`, which takes the lock to test it
    except Timeout:
        raise CouldNotRun(f"The box is locked by {_holder() or 'another run'}. Wait for it to end.") from None
    try:
        holder = Holder(who=f"{operator()}@{socket.gethostname()}", when=utc_now(), why=why, pid=os.getpid())
        with suppress(OSError):  # a full disk must not prevent `down`
            write_whole(paths.home() / "lock.json", holder.model_dump_json())
        yield
    finally:
        lock.release()


@contextmanager
def exclusive(path: Path, other: str) -> Iterator[None]:
    """Lock a job that must not run twice at once, and does not hold the box."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path).acquire(timeout=0.5)
    except Timeout:
        raise CouldNotRun(f"{other} is running. Wait for it to end.") from None
    with held:
        yield


def lock_holder() -> Holder | None:
    if not paths.home().exists():
        return None
    try:
        with _lock().acquire(timeout=0.1):
            return None
    except Timeout:
        return _holder()


def _holder() -> Holder | None:
    with suppress(OSError, ValidationError):
        return Holder.model_validate_json((paths.home() / "lock.json").read_bytes())
    return None


def _lock() -> FileLock:
    return FileLock(paths.home() / "lock")
