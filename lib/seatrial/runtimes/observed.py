"""An instance of a service, as its runtime really finds it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from seatrial.spec.board import RuntimeName
from seatrial.spec.release import instance_name


@dataclass(frozen=True)
class ObservedNode:
    """A worker's node of a lane over several boxes."""

    box: str  # as ssh names it
    state: Literal["running", "dead", "unreachable"]
    pid: int | None
    available_mib: int | None = None
    why_unreachable: str | None = None
    link: str = ""  # its end

    def __str__(self) -> str:
        state = {"running": f"running, pid {self.pid}", "dead": "NOT running"}.get(self.state)
        return f"{self.box}: {state or f'unknown. {self.why_unreachable}'}" + (
            f", on {self.link}" if self.link and state else ""
        )


@dataclass(frozen=True)
class Observed:
    name: str
    runtime: RuntimeName
    hash: str
    running: bool
    healthy: bool = False
    started_at: str | None = None  # UTC; a new value means a restart
    restarts: int = 0
    exit_code: int | None = None
    pid: int | None = None
    image: str | None = None
    argv: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)  # those that it holds on the box
    env: dict[str, str] = field(default_factory=dict, repr=False)  # holds secrets: compare it, never show it
    # From the box's state:
    is_as_booted: bool = True  # it is the very process that a driver saw become healthy
    held_gib: float | None = None
    # As it was when the service started. An earlier Seatrial did not record a process's program.
    program: str | None = None
    program_files: str = ""  # their fingerprint
    held_by_gpu: list[float] = field(default_factory=list)  # from the box's state, as held_gib is
    slot: int = 0
    is_routed: bool = True  # from the routes file: the gateway sends users to it
    workers: list[ObservedNode] = field(default_factory=list)
    pod: str | None = None  # in a cluster, where it has no pid. A new value means a restart
    why_waiting: str | None = None  # what keeps its pod from starting, if it will not pass by itself
    has_no_place: bool = False  # that is a lack of room

    @property
    def dead_worker(self) -> str | None:
        return next((node.box for node in self.workers if node.state == "dead"), None)

    @property
    def instance(self) -> str:
        return instance_name(self.name, self.slot)

    @property
    def program_for_evidence(self) -> str:
        return self.program or "not recorded, since an earlier Seatrial started it"


def newest_of_each(instances: Iterable[Observed]) -> dict[str, Observed]:
    """Return each service's newest instance. One that has exited may not say when it started, and counts as that."""
    return {seen.name: seen for seen in sorted(instances, key=lambda seen: (not seen.started_at, seen.started_at))}
