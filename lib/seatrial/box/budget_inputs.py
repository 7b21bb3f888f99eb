"""What the budget needs to know, read from the models' files and from the box."""

from contextlib import suppress
from pathlib import Path

import psutil

from seatrial.base import runner
from seatrial.base.files import GIB
from seatrial.box.budget import Demand, MemoryPool
from seatrial.engines import ENGINES
from seatrial.models import hub
from seatrial.models.geometry import read_geometry
from seatrial.runtimes.observed import Observed
from seatrial.spec.board import Board, can_act_as, read_machine
from seatrial.spec.release import Release
from seatrial.spec.shape import LaneSpec

MEMINFO = Path("/proc/meminfo")


def read_demands(release: Release) -> list[Demand]:
    return [_demand(release, name) for name in release.lanes]


def read_pool(release: Release, observed: list[Observed]) -> MemoryPool:
    """Measure the host's memory without our services, or on another board use that board's figures."""
    board = release.board
    is_discrete = board.gpu_access != "none" and not board.unified_memory
    min_left_gib = 0 if is_discrete else (release.shape.limits.min_available_mib or 0) / 1024
    memory = memory_gib(board) if board.gpu_access == "none" or can_act_as(read_machine(), board) else None
    if memory is None:
        return MemoryPool(board.memory_gib, board.host_used_gib, "the board's figures", min_left_gib)
    total, used, gpus = memory
    if board.gpu_access == "none":
        total = min(total, board.memory_gib or total)
    held = [_held_gib(seen, board) for seen in observed if seen.running]
    ours = sum(gib or 0 for gib in held)
    return MemoryPool(total, max(used - ours, 0), "measured now", min_left_gib, is_exact=gpus <= 1 and None not in held)


def memory_gib(board: Board) -> tuple[float, float, int] | None:
    """Return the total and the use of the memory that lanes draw on, and the number of discrete GPUs."""
    if board.gpu_access == "none" or board.unified_memory:
        return (*parse_meminfo(MEMINFO.read_text()), 0)
    report = runner.attempt(["nvidia-smi", "--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"])
    with suppress(ValueError, IndexError):  # "[N/A]", or no answer
        gpus = (report or "").splitlines()
        total_mib, used_mib = map(float, gpus[0].split(","))
        return total_mib / 1024, used_mib / 1024, len(gpus)
    return None


def parse_meminfo(text: str) -> tuple[float, float]:
    """Return total and used GiB, counting all cache as free. On Jetsons, MemAvailable has been off by tens of GiB."""
    kib = {name: int(rest.split()[0]) for name, _, rest in (line.partition(":") for line in text.splitlines())}
    reclaimable = kib["Buffers"] + kib["Cached"] + kib["SReclaimable"] - kib["Shmem"]
    return kib["MemTotal"] / 2**20, (kib["MemTotal"] - kib["MemFree"] - reclaimable) / 2**20


def resident_gib(pid: int | None, *, with_files: bool) -> float | None:
    """Measure a process and its children. Mapped files, such as a GGUF, count as cache but the lane needs them."""
    with suppress(psutil.Error):
        leader = psutil.Process(pid or 0)
        usages = [process.memory_info() for process in (leader, *leader.children(recursive=True))]
        return round(float(sum(usage.rss - (0 if with_files else usage.shared) for usage in usages)) / GIB, 2)
    return None


def _held_gib(seen: Observed, board: Board) -> float | None:
    # No process is charged for its GPU memory on a Jetson, so there the rise during its boot stands for it.
    return resident_gib(seen.pid, with_files=False) if board.gpu_access == "none" else seen.held_gib


def _demand(release: Release, name: str) -> Demand:
    lane = release.shape.lanes[name]
    cache, facts = ENGINES[lane.engine].cache(lane, release.board.gpu_access != "none"), lane.memory
    model = model_on_box(lane, release.models[name])
    geometry = read_geometry(model) if model else None
    token_bytes, state_bytes = (
        geometry.request_bytes(cache.value_bytes, lane.context, cache.batch_tokens) if geometry else (None, 0)
    )
    return Demand(
        name=name,
        engine=lane.engine,
        context=lane.context,
        cache=cache,
        facts=facts,
        weights_gib=_weights_gib(model) if model else None,
        token_bytes=facts.kv_bytes_per_token or token_bytes,
        state_bytes=state_bytes if facts.state_bytes is None else facts.state_bytes,
        is_token_bytes_exact=bool(facts.kv_bytes_per_token or (geometry and geometry.is_plain and cache.is_type_set)),
    )


def model_on_box(lane: LaneSpec, model: str) -> Path | None:
    path = Path(model) if model.startswith("/") else hub.fetched_snapshot(model, lane.revision)
    return path if path and path.exists() else None


def _weights_gib(model: Path) -> float | None:
    if model.is_dir():
        files = list(model.glob("*.safetensors")) or list(model.glob("*.bin"))
    else:
        stem = hub.SPLIT_PART.sub("", model.name)
        files = [file for file in model.parent.glob("*.gguf") if hub.SPLIT_PART.sub("", file.name) == stem]
    return sum(file.stat().st_size for file in files) / GIB or None
