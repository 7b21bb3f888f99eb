"""Carrying a source's count of nodes over, as `workers` whose addresses the user must fill in."""

from seatrial.base.errors import BadInput
from seatrial.engines import ENGINES, vllm_nodes
from seatrial.engines.lane_draft import LaneDraft
from seatrial.init.sizing import Room, lane_spec
from seatrial.spec.flags import flag_name
from seatrial.spec.workers import MAX_WORKERS

PLACEHOLDER = "USER@box-{}.invalid"  # no resolver answers for this domain


def add_workers(lane: LaneDraft, least_nodes: int, room: Room) -> None:
    if (nodes := max(least_nodes, lane.nodes)) == 1:
        return
    spec = lane_spec(lane)
    engine = ENGINES[spec.engine]
    if (cache := engine.cache(spec, True)).spreads_over_gpus:
        lane.not_carried.append(f"its {nodes} nodes: this engine runs on one box")
        return
    ranks = cache.tensor_parallel * cache.pipeline_parallel
    if room.board.unified_memory and lane.nodes == 1:  # such a box has one GPU
        nodes = max(nodes, ranks)
    if nodes > MAX_WORKERS + 1:
        raise BadInput(f"it needs {nodes} nodes, and a lane's limit is {MAX_WORKERS + 1}.")
    if vllm_nodes.parallel_size(spec, "data") > 1 or (ranks > 1 and ranks % nodes):
        lane.not_carried.append(f"its {nodes} nodes: `workers` shares out only tensor and pipeline parallelism, evenly")
        return
    args, env = lane.keys.get("args", {}), lane.keys.get("env", {})
    for key in [key for key in args if flag_name(key) == "distributed-executor-backend"]:
        if args.pop(key) != "mp":
            lane.not_carried.append(f"--{flag_name(key)}: the lane uses vLLM's own multi-node mode")
    for name in [name for name in vllm_nodes.LINK_VARIABLES if name in env]:
        del env[name]
        lane.not_carried.append(f"{name}: Seatrial chooses the link, unless the lane's `link` names an interface")
    if ranks == 1:
        written = next(
            (key for key in args if flag_name(key) in ("tensor-parallel-size", "tp")), "tensor-parallel-size"
        )
        lane.set(f"args.{written}", nodes, "one rank on each node")
    lane.set("workers", [PLACEHOLDER.format(at) for at in range(2, nodes + 1)], f"it runs on {nodes} nodes")
    lane.to_supply.append("workers: the ssh address of each other box")
