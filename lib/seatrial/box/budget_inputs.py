"""The memory that lanes draw on, as it is measured now: the box's, or that of each discrete GPU."""

from contextlib import suppress
from pathlib import Path

import psutil

from seatrial.base import runner
from seatrial.base.files import GIB
from seatrial.box import page_cache
from seatrial.box.budget import MemoryPool
from seatrial.runtimes.observed import Observed
from seatrial.spec.board import Board, can_act_as, read_machine
from seatrial.spec.release import Release

MEMINFO = Path("/proc/meminfo")
IN_A_CLUSTER = "left to Kubernetes"
FROM_THE_BOARD = "the board's figures"


def read_pool(release: Release, observed: list[Observed]) -> MemoryPool:
    """Return the box's pool, or that of its first GPU. This and `memory_gib` are kept for released programs."""
    return read_pools(release, observed)[0]


def read_pools(release: Release, observed: list[Observed]) -> list[MemoryPool]:
    if release.cluster:
        return [MemoryPool(None, 0, IN_A_CLUSTER)]
    min_left_gib = 0 if release.board.has_discrete_gpus else (release.shape.limits.min_available_mib or 0) / 1024
    return board_pools(release.board, observed, min_left_gib)


def board_pools(board: Board, observed: list[Observed], min_left_gib: float = 0) -> list[MemoryPool]:
    """Measure the box, or each discrete GPU, without our services. On another board, use that board's figures."""
    is_here = board.gpu_access == "none" or can_act_as(read_machine(), board)
    is_clean = not (is_here and board.unified_memory) or page_cache.try_to_drop()
    if not (readings := memory_by_pool(board) if is_here else []):
        return [MemoryPool(board.memory_gib, board.host_used_gib, FROM_THE_BOARD, min_left_gib)]
    source, pools = "measured now" if is_clean else "measured now, but the caches could not be dropped", []
    for gpu, (total, used) in enumerate(readings):
        if board.gpu_access == "none":
            total = min(total, board.memory_gib or total)
        held = [_held_gib(seen, board, gpu, len(readings)) for seen in observed if seen.running]
        ours = sum(gib or 0 for gib in held)
        pools.append(MemoryPool(total, max(used - ours, 0), source, min_left_gib, is_clean and None not in held))
    return pools


def memory_by_pool(board: Board) -> list[tuple[float, float]]:
    """Return the total and the use, in GiB, of the box or of each discrete GPU. Return none if they are unknown."""
    if not board.has_discrete_gpus:
        return [parse_meminfo(MEMINFO.read_text())]
    report = runner.attempt(["nvidia-smi", "--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"])
    with suppress(ValueError):  # "[N/A]"
        rows = [line.split(",") for line in (report or "").splitlines() if line.strip()]
        return [(float(total) / 1024, float(used) / 1024) for total, used in rows]
    return []


def memory_gib(board: Board) -> tuple[float, float, int] | None:
    """Return the total and the use of the box or of its first GPU, and the number of discrete GPUs."""
    readings = memory_by_pool(board)
    return (*readings[0], len(readings) if board.has_discrete_gpus else 0) if readings else None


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


def rise_since(before: list[tuple[float, float]], board: Board) -> tuple[float | None, list[float]]:
    """Return by how many GiB the use has risen since `memory_by_pool`: at most, and on each of several GPUs."""
    rises = [round(max(now[1] - was[1], 0), 2) for was, now in zip(before, memory_by_pool(board), strict=False)]
    return max(rises, default=None), rises if len(rises) > 1 else []


def held_now_gib(seen: Observed, board: Board) -> float | None:
    """Return what an instance holds of its fullest pool, if that is known."""
    return resident_gib(seen.pid, with_files=True) if board.gpu_access == "none" else seen.held_gib


def _held_gib(seen: Observed, board: Board, gpu: int, gpus: int) -> float | None:
    """Return what a service holds of one pool, if that is known."""
    if board.gpu_access == "none":
        return resident_gib(seen.pid, with_files=False)
    # No process is charged for its GPU memory on a Jetson, so the rise during its boot stands for it.
    return seen.held_gib if gpus == 1 else seen.held_by_gpu[gpu] if len(seen.held_by_gpu) == gpus else None
