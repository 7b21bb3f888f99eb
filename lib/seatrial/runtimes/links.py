"""The link between a lane's boxes: which network they share, which is fastest, and whether it carries a connection."""

import ipaddress
import secrets
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from seatrial.base import paths
from seatrial.base.errors import CheckFailed
from seatrial.runtimes.node_calls import ask_workers
from seatrial.spec.workers import WorkerSpec

NET = Path("/sys/class/net")
FAST_MBPS = 25_000  # a Spark's own Ethernet has 10,000, and its ConnectX ports 200,000
CONNECT_TIMEOUT_S = 5


@dataclass(frozen=True)
class Interface:
    name: str
    address: str
    network: str
    speed_mbps: int | None = None
    rdma_device: str | None = None

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address).is_loopback


@dataclass(frozen=True)
class NodeLink:
    ends: list[Interface]  # by rank

    @property
    def speed_mbps(self) -> int:
        return min(end.speed_mbps or 0 for end in self.ends)

    @property
    def has_rdma(self) -> bool:
        return all(end.rdma_device for end in self.ends)

    @property
    def is_slow(self) -> bool:
        return not (self.ends[0].is_loopback or (self.has_rdma and self.speed_mbps >= FAST_MBPS))

    def __str__(self) -> str:
        speed = f"{self.speed_mbps / 1000:g} Gb/s" if self.speed_mbps else "of unknown speed"
        kind = (
            "all on one machine" if self.ends[0].is_loopback else f"{speed}, {'with' if self.has_rdma else 'no'} RDMA"
        )
        return f"{' to '.join(f'{end.name} ({end.address})' for end in self.ends)}, {kind}"


def describe_network() -> dict[str, Any]:
    """Describe this box for a head. `stack` is the same for two that share their loopback."""
    stack = f"{paths.BOOT_ID.read_text().strip()} {Path('/proc/self/ns/net').readlink()}"
    return {"stack": stack, "home": str(paths.home()), "interfaces": [asdict(found) for found in read_interfaces()]}


def read_interfaces() -> list[Interface]:
    states, found = psutil.net_if_stats(), []
    for name, addresses in psutil.net_if_addrs().items():
        speed = None
        with suppress(OSError, ValueError):
            speed = max(int((NET / name / "speed").read_text()), 0) or None
        rdma = min((device.name for device in (NET / name).glob("device/infiniband/*")), default=None)
        for own in addresses:
            if own.family == socket.AF_INET and own.netmask and name in states and states[name].isup:
                network = ipaddress.ip_interface(f"{own.address}/{own.netmask}").network
                found.append(Interface(name, own.address, str(network), speed, rdma))
    return found


def shared_links(boxes: Sequence[Sequence[Interface]], *, is_one_machine: bool) -> list[NodeLink]:
    """Return a link for each network that every box is on, the best first. The head is the first box."""
    links = []
    for head in boxes[0]:
        ends = [head]
        for box in boxes[1:]:
            ends += sorted((end for end in box if end.network == head.network), key=_rank, reverse=True)[:1]
        # Each box has a loopback and a Docker bridge of its own, at the same address.
        if len(ends) == len(boxes) and (is_one_machine or len({end.address for end in ends}) == len(ends)):
            links.append(NodeLink(ends))
    return sorted(links, key=lambda link: (link.ends[0].is_loopback, link.has_rdma, link.speed_mbps), reverse=True)


def choose_link(workers: Sequence[WorkerSpec], wanted: str | None) -> NodeLink:
    """Return the best link on which the head and each worker can connect to each other. Raise if there is none."""
    told = [describe_network(), *ask_workers(workers, "node_network")]
    if len({(box["stack"], box["home"]) for box in told}) < len(told):
        raise CheckFailed("Two of its nodes are the same box. List each other box once in `workers`.")
    boxes = [[Interface(**found) for found in box["interfaces"]] for box in told]
    links = shared_links(boxes, is_one_machine=len({box["stack"] for box in told}) == 1)
    problems = []
    for link in [link for link in links if wanted in (None, link.ends[0].name)]:
        if not (problem := _connection_problem(workers, link)):
            return link
        problems.append(f"On {link}: {problem}.")
    if problems:
        raise CheckFailed(f"Its boxes do not reach each other. {' '.join(problems)} Check the cable and each firewall.")
    seen = "; ".join(
        f"{name} has {', '.join(f'{end.name} on {end.network}' for end in box if not end.is_loopback) or 'none'}"
        for name, box in zip(("this box", *(worker.ssh for worker in workers)), boxes, strict=True)
    )
    raise CheckFailed(f"Its boxes share no IPv4 network{f' on {wanted}' if wanted else ''}: {seen}.")


def connect_to_head(own: str, head: str, port: int, word: str) -> dict[str, Any]:
    """A worker's side of the test: call the head, and wait for it to call back."""
    try:
        with (
            socket.create_server((own, 0)) as listener,
            socket.create_connection((head, port), CONNECT_TIMEOUT_S, (own, 0)) as out,
        ):
            out.sendall(f"{word} {listener.getsockname()[1]}\n".encode())
            listener.settimeout(CONNECT_TIMEOUT_S)
            with suppress(TimeoutError):
                listener.accept()[0].close()
                return {"problem": None}
            return {"problem": f"{head} cannot connect to {own}"}
    except OSError as error:
        return {"problem": f"{own} cannot connect to {head} ({error.strerror or 'timed out'})"}


def _rank(end: Interface) -> tuple[bool, int]:
    return bool(end.rdma_device), end.speed_mbps or 0


def _connection_problem(workers: Sequence[WorkerSpec], link: NodeLink) -> str | None:
    head, word = link.ends[0].address, secrets.token_hex(8)
    with socket.create_server((head, 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(0.05)
        call = {"head": head, "port": listener.getsockname()[1], "word": word}
        asked = pool.submit(ask_workers, workers, "node_connect", [call | {"own": e.address} for e in link.ends[1:]])
        while not asked.done():
            with suppress(OSError, ValueError):
                _call_back(listener, word)
    return next(filter(None, (answer["problem"] for answer in asked.result())), None)


def _call_back(listener: socket.socket, word: str) -> None:
    caller, (address, _) = listener.accept()
    with caller:
        caller.settimeout(CONNECT_TIMEOUT_S)
        said, port = caller.makefile().readline(100).split()
        if said == word:
            socket.create_connection((address, int(port)), CONNECT_TIMEOUT_S, (listener.getsockname()[0], 0)).close()
