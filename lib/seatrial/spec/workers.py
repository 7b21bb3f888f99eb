"""The other boxes of a lane that runs over several."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from seatrial.base.errors import BadKey
from seatrial.base.ssh import SshBox
from seatrial.base.tomlfile import Table
from seatrial.spec.key_types import Setting, Text, Variable, Word

if TYPE_CHECKING:
    from seatrial.spec.shape import LaneSpec

MAX_WORKERS = 15
SSH_TIMEOUT_S = 10
NOT_WITH_WORKERS = {
    "on_demand": "a lane over several boxes is always on",
    "adapter": "an adapter is not served over several boxes",
    "kv_scales": "calibrated scales are not served over several boxes",
    "kv_cache": "the 6-bit cache is not served over several boxes",
}


class WorkerSpec(Table):
    """These keys are those of a fleet's host."""

    ssh: Word
    ssh_args: list[str] = Field(default_factory=list)
    env: dict[Variable, Setting] = Field(default_factory=dict)  # for Seatrial there, such as SEATRIAL_HOME
    python: Text = "python3"

    @property
    def box(self) -> SshBox:
        return SshBox(self.ssh, self.ssh_args, self.env, self.python, SSH_TIMEOUT_S)


def _as_table(value: Any) -> Any:
    return {"ssh": value} if isinstance(value, str) else value


WorkerEntry = Annotated[WorkerSpec, BeforeValidator(_as_table, Word | WorkerSpec)]


def node_name(lane: str, rank: int) -> str:
    """Name a lane's node. The head, of rank 0, has the lane's own name."""
    return f"{lane}.N{rank}" if rank else lane


def split_node_name(name: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.+)\.N(\d\d?)", name)
    return (found[1], int(found[2])) if found else (name, 0)


def worker_mistakes(lane: LaneSpec) -> Iterator[BadKey]:
    if not lane.workers:
        if lane.link:
            yield BadKey("link", "it is the link to `workers`. List them, or remove this key.")
        return
    for key, why in NOT_WITH_WORKERS.items():
        if getattr(lane, key):
            yield BadKey(key, f"{why}. Remove this key, or `workers`.")
    if lane.replicas > 1:
        yield BadKey("replicas", "each replica would need boxes of its own. Remove this key, or `workers`.")
    for at, worker in enumerate(lane.workers):
        if worker in lane.workers[:at]:
            yield BadKey("workers", f"{worker.ssh} is listed twice. Keep one.")
