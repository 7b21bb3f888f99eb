"""Replicas. In a release each is a lane of its own, so it is planned, booted, checked and healed as any lane is.

The first has the lane's name, so that adding replicas does not restart it. The others are `chat.R2` and so on: no
lane's own name has a capital. Only the gateway puts them together again.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from seatrial.base.errors import BadKey

if TYPE_CHECKING:
    from seatrial.spec.shape import LaneSpec

MAX_REPLICAS = 32
NOT_WITH_REPLICAS = {
    "port": "each replica needs a port of its own",
    "on_demand": "a lane with replicas is always on",
}


def replica_name(lane: str, number: int) -> str:
    return lane if number == 1 else f"{lane}.R{number}"


def split_replica_name(name: str) -> tuple[str, int]:
    """Return the lane as the shape names it, and the replica's number."""
    found = re.fullmatch(r"(.+)\.R([1-9]\d?)", name)
    return (found[1], int(found[2])) if found else (name, 1)


def lane_name(replica: str) -> str:
    return split_replica_name(replica)[0]


def replica_mistakes(lane: LaneSpec) -> Iterator[BadKey]:
    if lane.replicas == 1:
        return
    for key, why in NOT_WITH_REPLICAS.items():
        if getattr(lane, key):
            yield BadKey(key, f"{why}. Remove this key, or `replicas`.")
    if len(lane.gpus) % lane.replicas:
        problem = f"{lane.replicas} replicas cannot share out {len(lane.gpus)}, and each takes cards of its own"
        yield BadKey("gpus", f"{problem}. List {lane.replicas} or a multiple of it, or remove this key.")


def split_lanes(lanes: Mapping[str, LaneSpec]) -> dict[str, LaneSpec]:
    """Return a lane for each replica, with its share of the cards."""
    split = {}
    for name, lane in join_lanes(lanes).items():
        share = len(lane.gpus) // lane.replicas
        for at in range(lane.replicas):
            split[replica_name(name, at + 1)] = lane.model_copy(update={"gpus": lane.gpus[at * share :][:share]})
    return split


def join_lanes(lanes: Mapping[str, LaneSpec]) -> dict[str, LaneSpec]:
    """Return the lanes as the shape has them."""
    joined: dict[str, LaneSpec] = {}
    for name, lane in lanes.items():
        first = joined.get(lane_name(name))
        joined[lane_name(name)] = first.model_copy(update={"gpus": first.gpus + lane.gpus}) if first else lane
    return joined
