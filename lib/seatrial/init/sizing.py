"""Choosing a lane's context and its share of the board, by the memory budget."""

import math
from dataclasses import dataclass, replace
from typing import Any

from seatrial.box.budget import ESTIMATED_GRAPHS_GIB, Demand, LaneBudget, MemoryPool, predict
from seatrial.box.budget_demands import lane_demand
from seatrial.box.budget_inputs import board_pools
from seatrial.box.live import read_box
from seatrial.engines.for_init import ARGV_READERS
from seatrial.engines.lane_draft import LaneDraft
from seatrial.models.summary import ModelSummary
from seatrial.spec.board import Board
from seatrial.spec.shape import Accept, LaneSpec

SPARE_SHARE = 0.05  # of the memory, for the host and for what the budget only estimates
LEAST_SPARE_GIB = 0.5
WEIGHTS_MARGIN = 1.05  # engines pad and repack them
SHARE_MARGIN_GIB = 1  # a lane's activations come out of its share, and have been seen at 1 to 3 GiB
LEAST_CONTEXT = 2048
WHOLE_CONTEXTS = 4  # that a lane's share should hold, where there is room
MOST_FRACTION = 0.9


def lane_spec(lane: LaneDraft, **changes: Any) -> LaneSpec:
    """Return the draft as the engines and the budget read it. It may still lack its context."""
    keys: dict[str, Any] = {"context": LEAST_CONTEXT, **lane.keys, "mounts": [], "accept": Accept(), **changes}
    return LaneSpec.model_construct(**keys)


@dataclass(frozen=True)
class Room:
    """A board's memory, without the lanes that are live on it."""

    board: Board
    pools: list[MemoryPool]

    @classmethod
    def of(cls, board: Board) -> "Room":
        pools = board_pools(board, read_box().observed)
        spare = [max((pool.total_gib or 0) * SPARE_SHARE, LEAST_SPARE_GIB) for pool in pools]
        return cls(board, [replace(pool, min_left_gib=gib) for pool, gib in zip(pools, spare, strict=True)])

    @property
    def is_known(self) -> bool:
        return self.pools[0].total_gib is not None

    @property
    def usable_gib(self) -> float:
        """What lanes may take of the box, or of its first GPU."""
        pool = self.pools[0]
        return max((pool.total_gib or 0) - pool.host_used_gib - pool.min_left_gib, 0)

    @property
    def largest_fraction(self) -> float:
        share = (self.usable_gib - ESTIMATED_GRAPHS_GIB) / (self.pools[0].total_gib or 1)
        return max(math.floor(share * 100) / 100, 0.01) if self.is_known else 1

    @property
    def safe_fraction(self) -> float:
        """The largest `memory_fraction` that init chooses by itself."""
        return min(self.largest_fraction, MOST_FRACTION)

    def most_share(self, engine: str) -> dict[str, float]:
        """Return the largest safe `memory_fraction` as a lane's keys. There are none if the engine takes no share."""
        takes_share = ARGV_READERS[engine].DEFAULT_MEMORY_FRACTION
        return {"memory_fraction": self.safe_fraction} if takes_share else {}

    def demand(self, lane: LaneSpec, model: ModelSummary) -> Demand:
        margin_gib = SHARE_MARGIN_GIB if lane.memory_fraction else 0
        padded = replace(model, weights_gib=model.weights_gib and model.weights_gib * WEIGHTS_MARGIN + margin_gib)
        return lane_demand("lane", lane, self.board, padded, self.pools)

    def budget(self, lane: LaneSpec, model: ModelSummary) -> LaneBudget | None:
        """Return what the lane would hold, or None if it would not fit."""
        budget = predict([self.demand(lane, model)], *self.pools)
        found = budget.lanes.get("lane")
        return found if found and budget.has_room and (found.kv_gib or 0) >= 0 else None

    def longest_context(
        self, lane: LaneDraft, model: ModelSummary, most: int, least: int, **changes: Any
    ) -> int | None:
        """Return `most` if the lane fits with it, or else the largest power of two down to `least` that does."""
        shorter = [2**power for power in range(most.bit_length() - 1, 0, -1) if 2**power >= least]
        return next((n for n in (most, *shorter) if self.budget(lane_spec(lane, context=n, **changes), model)), None)

    def smallest_fraction(self, lane: LaneDraft, model: ModelSummary) -> float:
        """Return the least share whose cache holds several contexts, or else the most that there is room for."""
        most = self.safe_fraction
        token_bytes = self.demand(lane_spec(lane), model).token_bytes
        for step in range(1, round(most * 100)) if token_bytes is not None else ():
            budget = self.budget(lane_spec(lane, memory_fraction=step / 100), model)
            if budget and (not token_bytes or (budget.kv_tokens or 0) >= WHOLE_CONTEXTS * lane.keys["context"]):
                return step / 100
        return most
