"""A worker box's side of a lane over several boxes: the nodes that it runs for a head.

They live in a home of their own inside the box's, so that its own rollouts neither see nor stop them.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from seatrial.base import paths
from seatrial.base.errors import CouldNotRun, NeedsPerson
from seatrial.base.file_locks import open_lock, try_lock
from seatrial.base.files import write_even_if_full, write_whole
from seatrial.box.budget_inputs import read_pools
from seatrial.box.budget_plan import plan_budget
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.board import RuntimeName
from seatrial.spec.release import Release

TURN_TIMEOUT_S = 360
KEPT_BOOTS = 100


class HostedNode(BaseModel):
    head: str
    lane: str
    boot: str  # the head's name for this start
    runtime: RuntimeName
    holds_gib: float | None  # as predicted
    memory_before: list[tuple[float, float]]  # each pool's total and use, in GiB, as it started

    def __str__(self) -> str:
        return f"a node of {self.lane}, whose head is {self.head}"


HOSTED = TypeAdapter(list[HostedNode])


def hosted_nodes() -> list[HostedNode]:
    try:
        return HOSTED.validate_json(_file().read_bytes())
    except FileNotFoundError:
        return []
    except ValidationError:
        raise NeedsPerson(f"{_file()} is damaged, or from a newer Seatrial. Stop its lane on the head.") from None


def save_hosted_nodes(nodes: list[HostedNode]) -> None:
    write_even_if_full(_file(), HOSTED.dump_json(nodes))


@contextmanager
def nodes_home() -> Iterator[None]:
    before, home = os.environ.get("SEATRIAL_HOME", ""), _file().parent
    home.mkdir(parents=True, exist_ok=True)
    os.environ["SEATRIAL_HOME"] = str(home)
    try:
        yield
    finally:
        os.environ["SEATRIAL_HOME"] = before


@contextmanager
def changing_nodes() -> Iterator[None]:
    """Take turns, so that no stop comes in the middle of a start."""
    with open_lock(_file().with_name("nodes.lock")) as lock:
        if not try_lock(lock, TURN_TIMEOUT_S):
            raise CouldNotRun("Another node is starting or stopping on it.")
        yield


def cancel_boot(boot: str) -> None:
    """Keep a start that is still on its way from happening."""
    with suppress(OSError):
        write_whole(_file().with_name("cancelled"), "\n".join([*cancelled_boots()[-KEPT_BOOTS:], boot]))


def cancelled_boots() -> list[str]:
    return path.read_text().split() if (path := _file().with_name("cancelled")).exists() else []


def stop_hosted(node: HostedNode) -> None:
    with nodes_home():
        RUNTIMES[node.runtime].kill(node.lane)
    save_hosted_nodes(others := [other for other in hosted_nodes() if other.lane != node.lane])
    if not others:  # so that `prune` no longer spares their models
        shutil.rmtree(_file().with_name("releases"), ignore_errors=True)


def why_reserved(release: Release, observed: list[Observed]) -> str | None:
    """Say so unless the release is sure to fit beside the hosted nodes, which count whole even while they boot."""
    if release.cluster or not (nodes := hosted_nodes()):
        return None
    reserved = f"this box runs {' and '.join(map(str, nodes))}"
    if all(node.holds_gib is not None and node.memory_before for node in nodes):
        idle_gib = min(max(used for _, used in node.memory_before) for node in nodes)
        used_gib = idle_gib + sum(node.holds_gib or 0 for node in nodes)
        budget = plan_budget(release, observed, max(used_gib, read_pools(release, observed)[0].host_used_gib))
        if budget.is_sure_to_fit:
            return None
    return f"{reserved}, and this release may take that node's memory. Stop that lane on its head first"


def _file() -> Path:
    return paths.home() / "hosted" / "nodes.json"
