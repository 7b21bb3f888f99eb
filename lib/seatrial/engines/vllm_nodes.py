"""vLLM's multi-node mode: the flags and variables of each node of a lane that runs over several boxes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from seatrial.base.errors import BadKey
from seatrial.engines.common import count_of, managed_flag_mistakes

if TYPE_CHECKING:
    from seatrial.spec.shape import LaneSpec

NODE_FLAGS = dict.fromkeys(
    ["nnodes", "n", "node-rank", "r", "master-addr", "master-port", "headless", "uds"], "`workers`"
)
LINK_VARIABLES = ("VLLM_HOST_IP", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
MASTER_FLAG = "--master-addr"


def parallel_size(lane: LaneSpec, kind: str) -> int:
    return count_of(lane.arg(f"{kind}-parallel-size", f"{kind[0]}p")) or 1


def mistakes(lane: LaneSpec) -> Iterator[BadKey]:
    if not lane.workers:
        return
    yield from managed_flag_mistakes(lane.args, NODE_FLAGS)
    for variable in [variable for variable in LINK_VARIABLES if variable in lane.env]:
        yield BadKey(f"env.{variable}", "Seatrial sets it on each node. Remove it, and name the interface in `link`.")
    if lane.arg("distributed-executor-backend") not in (None, "mp"):
        yield BadKey(
            "args.distributed-executor-backend", "`workers` uses vLLM's own multi-node mode. Remove this flag."
        )
    if parallel_size(lane, "data") > 1:
        yield BadKey("workers", "data parallelism over several boxes is not supported. Remove data-parallel-size.")
    nodes, ranks = len(lane.workers) + 1, parallel_size(lane, "tensor") * parallel_size(lane, "pipeline")
    if ranks % nodes:
        problem = f"tensor times pipeline parallelism is {ranks}, which {nodes} boxes cannot share out"
        yield BadKey("workers", f"{problem}. Set args.tensor-parallel-size = {nodes}, or a multiple of it.")


def managed_flags(lane: LaneSpec) -> dict[str, Any]:
    return {"nnodes": len(lane.workers) + 1, "node-rank": 0} if lane.workers else {}


def socket_arguments(path: str) -> list[str]:
    """Return the flags with which the head serves its API on a Unix socket, and on no port."""
    return ["--uds", path]


def node_arguments(heads: list[str], rank: int, master: str, master_port: int) -> list[str]:
    """Return a node's arguments. The master's address comes last, since it is chosen anew for each boot."""
    arguments = list(heads)
    arguments[arguments.index("--node-rank") + 1] = str(rank)
    return [*arguments, *(["--headless"] if rank else []), MASTER_FLAG, master, "--master-port", str(master_port)]


def without_master(argv: list[str]) -> list[str]:
    return argv[:-4] if argv[-4:-3] == [MASTER_FLAG] else argv


def link_environment(own: Mapping[str, str], interface: str, address: str, rdma_device: str | None) -> dict[str, str]:
    """Keep a node's traffic on the link. NCCL would else choose an RDMA device by itself, and `=` is an exact name."""
    env = dict(zip(LINK_VARIABLES, (address, f"={interface}", interface), strict=True))
    if {"NCCL_IB_HCA", "NCCL_IB_DISABLE"} & set(own):
        return env
    return env | ({"NCCL_IB_HCA": f"={rdma_device}"} if rdma_device else {"NCCL_IB_DISABLE": "1"})


def version_command(command: list[str]) -> list[str]:
    return [*(command[:-1] if command[-1] == "serve" else command), "--version"]
