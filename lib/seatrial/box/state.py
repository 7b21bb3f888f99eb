"""The box's state: which release is live, and what a driver is doing to it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from seatrial.base import paths
from seatrial.base.errors import NeedsPerson
from seatrial.base.files import write_even_if_full, write_whole
from seatrial.base.shared_files import read_shared, where_shared, write_shared
from seatrial.base.waivers import Waiver
from seatrial.client.access import read_routes
from seatrial.runtimes.observed import Observed
from seatrial.spec.board import RuntimeName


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
        kind = {"ab": "A/B", "accuracy": "accuracy run", "tune": "tuning run"}.get(self.kind, self.kind)
        what = f"the {kind} of {self.release} that {self.who} began at {self.started[:19]}Z"
        return f"{what} {'could not restore the box' if self.gave_up else 'died'} at the step `{self.step}`"


class Booted(BaseModel):
    """An instance as a driver last saw it become healthy."""

    pid: int | None
    boot_id: str  # pids start again after a reboot
    held_gib: float | None  # by how much the memory in use rose
    held_by_gpu: list[float] = Field(default_factory=list)  # the same for each, where there are several
    boot_s: float | None = None


class LastCheck(BaseModel):
    """What a lane on demand last passed its checks on."""

    hash: str
    program: str | None
    program_files: str
    files: str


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
    checked: dict[str, LastCheck] = Field(default_factory=dict)  # by lane
    rollback_to: str | None = None  # after the watcher has ended a run that died: the release that was live before it

    def note_boot(
        self, seen: Observed, held_gib: float | None, held_by_gpu: Sequence[float] = (), boot_s: float | None = None
    ) -> None:
        self.booted[seen.instance] = Booted(
            pid=seen.pid, boot_id=boot_id(), held_gib=held_gib, held_by_gpu=[*held_by_gpu], boot_s=boot_s
        )

    def apply_commit(self) -> None:
        if self.run and self.run.commit:
            for name, value in self.run.commit:
                setattr(self, name, value)
            self.run.commit, self.run.touched, self.rollback_to = None, False, None

    def save(self) -> None:
        write_shared(paths.state_file(), self.model_dump_json(indent=2).encode(), write_whole)

    def save_even_if_full(self) -> None:
        write_shared(paths.state_file(), self.model_dump_json(indent=2).encode(), write_even_if_full)


class DamagedState(NeedsPerson):
    pass


class NewerState(NeedsPerson):
    pass


class _Versioned(BaseModel):
    version: int = Field(strict=True)


def load_state() -> State:
    path = where_shared(paths.state_file())
    try:
        stored = read_shared(paths.state_file())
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
    return paths.BOOT_ID.read_text().strip()
