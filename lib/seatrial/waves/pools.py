"""Where trials run: in processes here, or on a Ray cluster."""

import itertools
import os
import socket
import threading
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any, Protocol
from urllib.parse import urlsplit

from seatrial.base import extras, masking, runner
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.fleet.targetfile import Queue
from seatrial.waves import attempt as attempt_module
from seatrial.waves.attempt import attempt
from seatrial.waves.trials import Trial

Ended = tuple[Trial, dict[str, Any]]  # with what `attempt` returned, and its `worker`
LOST_RETRIES = 3  # by Ray, when a node or a worker dies. They are not the trial's fault, so they cost it no attempt


class WorkerPool(Protocol):
    running: dict[Any, Trial]

    def lacks(self, spec: Queue) -> str | None:
        """Name the resource that no worker has enough of, if there is one."""

    def has_room(self, spec: Queue) -> bool: ...

    def start(self, trial: Trial, env: dict[str, str], cwd: str) -> None: ...

    def wait(self, timeout_s: float) -> list[Ended]: ...

    def workers(self) -> set[str]:
        """Return the workers from which a result is due."""


@contextmanager
def opened(address: str, max_pending: int) -> Iterator[WorkerPool]:
    pool = Cluster(address) if address else Local(max_pending)
    try:
        yield pool
    finally:
        pool.close()


class Local:
    def __init__(self, max_pending: int) -> None:
        self.running: dict[Any, Trial] = {}
        self._held: dict[Any, tuple[str, list[str]]] = {}  # each one's slot and GPUs
        self._threads, self._closing = futures.ThreadPoolExecutor(max_pending), threading.Event()
        self._cpus, self._gpus = len(os.sched_getaffinity(0)), _gpus()

    def lacks(self, spec: Queue) -> str | None:
        return "cpus" if spec.cpus > self._cpus else "gpus" if spec.gpus > len(self._gpus) else None

    def has_room(self, spec: Queue) -> bool:
        used = sum(trial.spec.cpus for trial in self.running.values())
        return used + spec.cpus <= self._cpus + 1e-9 and spec.gpus <= len(self._free_gpus())

    def start(self, trial: Trial, env: dict[str, str], cwd: str) -> None:
        taken, gpus = self.workers(), self._free_gpus()[: trial.spec.gpus]
        slot = next(name for number in itertools.count(1) if (name := f"local-{number}") not in taken)
        own = {"OMP_NUM_THREADS": str(max(int(trial.spec.cpus), 1))}  # as Ray sets them
        own |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        future = self._threads.submit(
            attempt, trial.argv, own | env, cwd, trial.purge.max_runtime, self._closing.is_set, trial.spec.secrets
        )
        self.running[future], self._held[future] = trial, (slot, gpus)

    def wait(self, timeout_s: float) -> list[Ended]:
        done = futures.wait(self.running, timeout_s, futures.FIRST_COMPLETED).done
        return [(self.running.pop(future), future.result() | {"worker": self._held.pop(future)[0]}) for future in done]

    def workers(self) -> set[str]:
        return {slot for slot, _ in self._held.values()}

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown()

    def _free_gpus(self) -> list[str]:
        return [gpu for gpu in self._gpus if not any(gpu in held for _, held in self._held.values())]


@contextmanager
def _explaining_ray_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a lost connection comes as Ray's error, gRPC's, Python's, or a bare one
        raise CouldNotRun(f"Ray has failed ({type(error).__name__}). The same command resumes the wave.") from None


class Cluster:
    def __init__(self, address: str) -> None:
        extras.require("fleet", "ray")
        _require_listening(address)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        def on_worker(*given: Any) -> dict[str, Any]:
            return attempt(*given) | {"node": ray.get_runtime_context().get_node_id()}

        for module in (attempt_module, masking):
            ray.cloudpickle.register_pickle_by_value(module)
        _join(ray, address)
        self.running: dict[Any, Trial] = {}
        self._ray, self._task, self._names = ray, ray.remote(on_worker), dict[str, str]()

    @_explaining_ray_errors()
    def lacks(self, spec: Queue) -> str | None:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        fits = any(spec.cpus <= node.get("CPU", 0) and spec.gpus <= node.get("GPU", 0) for node in nodes)
        return None if fits else "gpus" if spec.gpus else "cpus"

    def has_room(self, spec: Queue) -> bool:
        return True  # Ray decides

    @_explaining_ray_errors()
    def start(self, trial: Trial, env: dict[str, str], cwd: str) -> None:
        task = self._task.options(num_cpus=trial.spec.cpus, num_gpus=trial.spec.gpus, max_retries=LOST_RETRIES)
        self.running[task.remote(trial.argv, env, cwd, trial.purge.max_runtime, bool, trial.spec.secrets)] = trial

    @_explaining_ray_errors()
    def wait(self, timeout_s: float) -> list[Ended]:
        ended, faults = [], self._ray.exceptions
        for reference in self._ray.wait(list(self.running), timeout=timeout_s)[0]:
            try:
                outcome = self._ray.get(reference)
                if outcome["node"] not in self._names:
                    self.workers()
                outcome["worker"] = self._names.get(outcome["node"], outcome["node"][:8])
            except (faults.OutOfMemoryError, faults.WorkerCrashedError) as error:  # each time, so it may be the trial
                outcome = {"error": f"Ray lost it: {type(error).__name__}", "last_line": "", "seconds": 0, "worker": ""}
            ended.append((self.running.pop(reference), outcome))
        return ended

    @_explaining_ray_errors()
    def workers(self) -> set[str]:
        """Return the nodes that died in this wave, and the others unless there are too few trials to keep them busy."""
        alive = set()
        for node in self._ray.nodes():
            if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}:
                alive.add(self._names.setdefault(node["NodeID"], f"{node['NodeManagerAddress']}-{node['NodeID'][:8]}"))
        return set(self._names.values()) - (alive if len(self.running) < len(alive) else set())

    def close(self) -> None:
        self._ray.shutdown()


def _join(ray: Any, address: str) -> None:
    """Connect. For ray://, the head starts a server for each client, which now and then fails to come up."""
    for tries_left in (2, 1, 0):
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
            return
        except (ConnectionError, RuntimeError, ValueError) as error:
            if not (tries_left and "Initialization failure from server" in str(error)):
                raise CouldNotRun(f"Cannot join Ray at {address}: {' '.join(str(error).split()):.300}") from None
            ray.shutdown()


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]
    return (runner.attempt(["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]) or "").split()


def _require_listening(address: str) -> None:
    """Fail quickly if nothing listens there. Ray itself would try for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), 10).close()
    except ValueError:
        raise BadInput("--address: write HOST:6379, ray://HOST:10001, or auto.") from None
    except OSError as error:
        raise CouldNotRun(f"No Ray answers at {address}: {error.strerror or error}.") from None
