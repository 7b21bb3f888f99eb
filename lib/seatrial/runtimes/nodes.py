"""Lanes over several boxes. Their nodes are started, observed and stopped as one instance, in any runtime of a box.

The head keeps a file for each such lane, written before any node starts. So whatever dies, `stop` finds the workers.
"""

import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from seatrial.base import paths
from seatrial.base.console import say
from seatrial.base.errors import CheckFailed, CouldNotRun
from seatrial.base.files import content_hash, write_whole
from seatrial.base.secrets import secret
from seatrial.engines import vllm_nodes
from seatrial.runtimes.links import NodeLink, choose_link
from seatrial.runtimes.node_calls import ask_worker, ask_workers, head_id, look_at_node, on_each
from seatrial.runtimes.node_identity import node_identity
from seatrial.runtimes.observed import Observed, ObservedNode, newest_of_each
from seatrial.runtimes.portable import pack_release
from seatrial.spec.board import RuntimeName
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY
from seatrial.spec.workers import WorkerSpec

Stored = TypeVar("Stored", bound=BaseModel)


class StartedNodes(BaseModel):
    version: int = 1
    lane: str
    boot: str  # names this start, so that a late start or a late stop cannot act on another
    runtime: RuntimeName
    workers: list[WorkerSpec]
    link: NodeLink
    processes: list[tuple[int | None, str | None]]  # of each worker: its pid and its mark, once it has started

    def look(self) -> list[ObservedNode]:
        def look_at(at: int) -> ObservedNode:
            end = self.link.ends[at + 1]
            return replace(look_at_node(self.workers[at], *self.processes[at]), link=f"{end.name} ({end.address})")

        return on_each(look_at, range(len(self.workers)))

    def save(self) -> None:
        write_whole(_file(self.lane), self.model_dump_json(indent=2))


class UnstoppedNode(BaseModel):
    """A node whose worker could not be reached when it had to stop."""

    lane: str
    boot: str
    worker: WorkerSpec

    @property
    def file(self) -> Path:
        return _folder() / "unstopped" / f"{content_hash(self.model_dump())}.json"

    def __str__(self) -> str:
        fix = f"`seatrial down`, here or there, stops it. If that box is gone for good, delete {self.file}"
        return f"a node of {self.lane} may still run on {self.worker.ssh}, which could not be reached. {fix}"

    def stop(self) -> None:
        try:
            ask_worker(self.worker, "node_stop", lane=self.lane, boot=self.boot)
        except CouldNotRun as error:
            say(f"Warning: {error} Its node of {self.lane} may still run.")
            with suppress(OSError):
                write_whole(self.file, self.model_dump_json(indent=2))
        else:
            self.file.unlink(missing_ok=True)


def started_nodes(lane: str | None = None) -> list[StartedNodes]:
    return _read_all(StartedNodes, [_file(lane)] if lane else _folder().glob("*.json"))


def unstopped_nodes() -> list[UnstoppedNode]:
    return _read_all(UnstoppedNode, _folder().glob("unstopped/*.json"))


def part_for_worker(release: Release, service: Service) -> dict[str, Any]:
    """Return what a worker needs to fetch, check or start the service: the lane alone, and its secrets."""
    own = [mount for mount in service.mounts if Path(mount.source) != paths.sockets_folder()]
    node = service.model_copy(update={"workers": [], "mounts": own, "health_url": "", "health_command": []})
    part = release.only([service.name])
    shape = part.shape.model_copy(update={"boot_order": None, "arms": {}, "tune": type(part.shape.tune)()})
    changes = {"shape": shape, "services": {service.name: node}, "file_fingerprints": {}, "gateway_files": {}}
    secrets = {name: value for name in (*service.secrets, "HF_TOKEN") if (value := secret(name))}
    return {"head": head_id(), "packed": pack_release(part.model_copy(update=changes)), "secrets": secrets}


def worker_logs(lane: str, lines: int) -> dict[int, str]:
    """Return the end of each worker's log, by rank."""

    def log_of(worker: WorkerSpec, runtime: RuntimeName) -> str:
        try:
            return str(ask_worker(worker, "node_logs", lane=lane, runtime=runtime, lines=lines)["log"])
        except CouldNotRun as error:
            return f"{error}\n"

    asked = [(worker, nodes.runtime) for nodes in started_nodes(lane) for worker in nodes.workers]
    return dict(enumerate(on_each(lambda pair: log_of(*pair), asked), 1))


class WithWorkers:
    """A runtime of the box, which also looks after the workers of the lanes that have any."""

    def __init__(self, name: RuntimeName, runtime: Any) -> None:
        self._name, self._runtime = name, runtime

    def __getattr__(self, member: str) -> Any:
        return getattr(self._runtime, member)

    def instances(self, name: str | None = None) -> list[Observed]:
        found: list[Observed] = self._runtime.instances(name)
        for nodes in self._nodes(name):
            gone = Observed(nodes.lane, self._name, "", running=False)  # its workers must still be stopped
            head = next((seen for seen in found if (seen.name, seen.slot) == (nodes.lane, 0)), gone)
            whole = replace(head, argv=vllm_nodes.without_master(head.argv), workers=nodes.look())
            found = [seen for seen in found if seen is not head]
            found.append(replace(whole, healthy=whole.healthy and not whole.dead_worker))
        return found

    def observe(self, name: str | None = None) -> dict[str, Observed]:
        return newest_of_each(self.instances(name))

    def start(self, release: Release, service: Service) -> None:
        if service.workers:
            try:
                service = self._start_workers(release, service)
            except CouldNotRun as error:
                raise CheckFailed(f"{service.name} did not start. {error}") from None
        self._runtime.start(release, service)

    def stop(self, name: str, slot: int | None = None) -> None:
        self._runtime.stop(name, slot)
        if not slot:
            self._kill_workers(name)

    def kill(self, name: str) -> None:
        self._runtime.kill(name)
        self._kill_workers(name)

    def _nodes(self, name: str | None) -> list[StartedNodes]:
        return [] if name == GATEWAY else [nodes for nodes in started_nodes(name) if nodes.runtime == self._name]

    def _start_workers(self, release: Release, service: Service) -> Service:
        """Return the head's service. The link is chosen for each boot, since addresses can change with a reboot."""
        workers = service.workers
        on_each(UnstoppedNode.stop, [left for left in unstopped_nodes() if left.worker in workers])
        link = choose_link(workers, service.link)
        with socket.create_server((link.ends[0].address, 0)) as free:
            master = free.getsockname()

        def node(rank: int) -> Service:
            end = link.ends[rank]
            env = vllm_nodes.link_environment(
                service.env, end.name, end.address, end.rdma_device if link.has_rdma else None
            )
            arguments = vllm_nodes.node_arguments(service.arguments, rank, *master)
            return service.model_copy(update={"arguments": arguments, "env": service.env | env})

        nodes = StartedNodes(
            lane=service.name,
            boot=token_hex(8),
            runtime=self._name,
            workers=workers,
            link=link,
            processes=[(None, None)] * len(workers),
        )
        nodes.save()
        identity = node_identity(self._runtime, release, service.name)
        start = {"boot": nodes.boot, "identity": identity}
        parts = [part_for_worker(release, node(rank)) | start for rank in range(1, len(workers) + 1)]
        nodes.processes = [(told["pid"], told["mark"]) for told in ask_workers(workers, "node_start", parts)]
        nodes.save()
        return node(0)

    def _kill_workers(self, name: str) -> None:
        """They get no SIGTERM, which a headless vLLM can outlive. One out of reach must not hold up a restore."""
        for nodes in self._nodes(name):
            on_each(UnstoppedNode.stop, [UnstoppedNode(lane=name, boot=nodes.boot, worker=w) for w in nodes.workers])
            _file(name).unlink()


def _read_all(kind: type[Stored], files: Iterable[Path]) -> list[Stored]:
    found = []
    for path in sorted(files):
        with suppress(FileNotFoundError, ValidationError):
            found.append(kind.model_validate_json(path.read_bytes()))
    return found


def _folder() -> Path:
    return paths.home() / "nodes"


def _file(lane: str) -> Path:
    return _folder() / f"{lane}.json"
