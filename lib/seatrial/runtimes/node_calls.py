"""What a head asks of its workers over ssh. `fleet/worker_box.py` answers."""

import re
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from seatrial.base import paths
from seatrial.base.errors import CouldNotRun, SeatrialError
from seatrial.runtimes.observed import ObservedNode
from seatrial.spec.workers import SSH_TIMEOUT_S, WorkerSpec

CALL_TIMEOUT_S = 400  # of one that fetches nothing
Item = TypeVar("Item")
Answer = TypeVar("Answer")


def head_id() -> str:
    return f"{socket.gethostname()} ({paths.project()})"


def on_each(job: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """Run the job on all at once. An interrupt does not wait for them."""
    pool = ThreadPoolExecutor(len(items) or 1)
    try:
        return list(pool.map(job, items))
    finally:
        pool.shutdown(wait=False)


def ask_worker(worker: WorkerSpec, job: str, timeout_s: float | None = CALL_TIMEOUT_S, **given: Any) -> dict[str, Any]:
    try:
        return worker.box.ask({"do": job, **given}, timeout_s)
    except SeatrialError as error:
        raise CouldNotRun(f"{worker.ssh}: {error}") from None


def ask_workers(workers: Sequence[WorkerSpec], job: str, each: Sequence[dict[str, Any]] = ()) -> list[dict[str, Any]]:
    """Ask them all at once. `each` has the arguments for each worker."""
    return on_each(lambda at: ask_worker(workers[at], job, **each[at] if each else {}), range(len(workers)))


def process_mark(stat: str, boot_id: str) -> str | None:
    """Identify a process by its line in /proc, through a reused pid and a reboot. Return None if it has ended."""
    fields = stat.rpartition(") ")[2].split()
    return f"{boot_id} {fields[19]}" if len(fields) > 19 and fields[0] not in "ZX" else None


def look_at_node(worker: WorkerSpec, pid: int | None, mark: str | None) -> ObservedNode:
    """Look with the shell alone, since the watcher does this every few seconds."""
    files = {"boot": str(paths.BOOT_ID), "stat": f"/proc/{pid or 0}/stat", "memory": "/proc/meminfo"}
    script = "; ".join(
        f'echo "seatrial-{name} $(head -n 3 {path} 2>/dev/null | tr "\\n" " ")"' for name, path in files.items()
    )
    try:
        _, lines = worker.box.shell(f"echo; {script}", b"", 2 * SSH_TIMEOUT_S)
    except SeatrialError as error:
        return ObservedNode(worker.ssh, "unreachable", pid, why_unreachable=str(error))
    told = dict(line.removeprefix("seatrial-").split(" ", 1) for line in lines if re.match(r"seatrial-\w+ ", line))
    if not told.get("boot", "").strip():
        return ObservedNode(worker.ssh, "unreachable", pid, why_unreachable="Its shell gave no answer.")
    is_running = mark is not None and process_mark(told.get("stat", ""), told["boot"].strip()) == mark
    available = re.search(r"MemAvailable: +(\d+)", told.get("memory", ""))
    return ObservedNode(worker.ssh, "running" if is_running else "dead", pid, available and int(available[1]) // 1024)
