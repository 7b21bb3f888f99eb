"""What each lane asks of the memory, from its flags, its memory table and its models' files."""

from collections.abc import Sequence
from pathlib import Path

from seatrial.box.budget import Demand, MemoryPool
from seatrial.engines import ENGINES
from seatrial.engines.common import CacheSettings, count_of
from seatrial.models import hub
from seatrial.models.geometry import Geometry
from seatrial.models.summary import ModelSummary
from seatrial.spec.board import Board
from seatrial.spec.release import Release
from seatrial.spec.shape import LaneSpec, Memory

MAX_GPUS = 64
QUANTIZED_IN_LOADING = 0.25  # from 16 bits to 4


def read_demands(release: Release, pools: Sequence[MemoryPool] = ()) -> list[Demand]:
    """Return the lanes in boot order, each with what it takes on one of its GPUs. `pools` are the box's."""
    lanes = release.shape.lanes
    return [
        lane_demand(name, lanes[name], release.board, summarize_lane(release, name), pools) for name in release.lanes
    ]


def summarize_lane(release: Release, name: str) -> ModelSummary:
    lane = release.shape.lanes[name]
    return ENGINES[lane.engine].summarize_model(lane, release.models[name])


def model_on_box(lane: LaneSpec, model: str) -> Path | None:
    path = Path(model) if model.startswith("/") else hub.fetched_snapshot(model, lane.revision)
    return path if path and path.exists() else None


def chosen_gpus(lane: LaneSpec) -> list[int]:
    """Return the cards that a lane names, by `gpus` or by CUDA's own variable."""
    named = [number.strip() for number in lane.env.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    are_numbers = all(number.isdecimal() and count_of(number) < MAX_GPUS for number in named)
    return lane.gpus or ([*map(count_of, named)] if are_numbers else [])


def lacking_gpus(name: str, lane: LaneSpec, cache: CacheSettings, gpus: int | None) -> str | None:
    """Say so if the lane asks for cards that it cannot have. `gpus` is None if the box's were not counted."""
    chosen = chosen_gpus(lane)
    if gpus and (absent := [gpu for gpu in chosen if gpu >= gpus]):
        return f"{name} names GPU {absent[0]}, and the box has {gpus}, numbered from 0"
    if (at_hand := len(chosen) or gpus) and cache.gpu_count > at_hand:
        return f"{name}'s tensor, pipeline and data parallelism take {cache.gpu_count} GPUs, and it has {at_hand}"
    return None


def _is_placed(lane: LaneSpec, pools: Sequence[MemoryPool]) -> bool:
    """Tell whether the lane's cards are known. Unless it is told otherwise, CUDA numbers the fastest first."""
    if lane.gpus or len(pools) <= 1:
        return True
    if lane.env.get("NVIDIA_VISIBLE_DEVICES", "all") != "all" or (
        "CUDA_VISIBLE_DEVICES" in lane.env and not chosen_gpus(lane)
    ):
        return False
    return lane.env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({pool.total_gib for pool in pools}) == 1


def lane_demand(name: str, lane: LaneSpec, board: Board, model: ModelSummary, pools: Sequence[MemoryPool]) -> Demand:
    cache, facts = ENGINES[lane.engine].cache(lane, board.gpu_access != "none"), lane.memory
    cards, shares, geometry = [0], 1, model.geometry
    if board.has_discrete_gpus and cache.spreads_over_gpus:
        cards = chosen_gpus(lane) or list(range(len(pools) or 1))
    elif board.has_discrete_gpus:
        cards = (chosen_gpus(lane) or list(range(MAX_GPUS)))[: cache.gpu_count]
    if board.gpu_access != "none" and not cache.spreads_over_gpus:
        shares = cache.tensor_parallel * cache.pipeline_parallel
    if geometry and cache.tensor_parallel * cache.pipeline_parallel > 1:
        geometry = geometry.on_one_gpu(cache.tensor_parallel, cache.pipeline_parallel)
    token_bytes, state_bytes = (
        geometry.request_bytes(cache.value_bytes, lane.context, cache.batch_tokens) if geometry else (None, 0)
    )
    weights_gib = model.weights_gib and model.weights_gib / shares
    least_gib = (weights_gib or 0) * cache.least_weights / (2 if model.may_be_float32 else 1)
    least_gib *= QUANTIZED_IN_LOADING if cache.may_quantize and not model.is_quantized else 1
    is_table_stale = 0 < (facts.consumed_gib or facts.resident_gib or 0) < least_gib
    if is_table_stale:
        facts, lane = Memory(), lane.model_copy(update={"memory": Memory()})
    why_estimated = _why_estimated(lane, cache, geometry, model)
    return Demand(
        name=name,
        engine=lane.engine,
        context=lane.context,
        cache=cache,
        facts=facts,
        weights_gib=weights_gib,
        token_bytes=facts.kv_bytes_per_token or token_bytes,
        state_bytes=state_bytes if facts.state_bytes is None else facts.state_bytes,
        is_token_bytes_exact=not why_estimated,
        why_estimated=why_estimated,
        why_unknown=str(model.error or "").rstrip("."),
        least_weights_gib=least_gib / (len(cards) if cache.spreads_over_gpus else 1),
        is_table_stale=is_table_stale,
        is_placed=_is_placed(lane, pools),
        gpus=tuple(cards),
        is_cache_elsewhere=board.has_discrete_gpus and cache.is_in_host_memory,
    )


def _why_estimated(lane: LaneSpec, cache: CacheSettings, geometry: Geometry | None, model: ModelSummary) -> str:
    """Say why the cache's bytes for each token are not exact. Return nothing if they are."""
    facts = lane.memory
    if not facts.kv_bytes_per_token:
        if geometry is None:
            return "Seatrial cannot read this model's cache from its files"
        own_type = "its checkpoint may choose the cache's type" if model.is_quantized and not cache.is_type_set else ""
        return geometry.why_estimated or cache.why_estimated or own_type
    if facts.measured_at_context not in (None, lane.context):
        return f"its memory table is from a context of {facts.measured_at_context:,}"
    has_state = geometry and (geometry.state_bytes or geometry.sliding_values)
    if has_state and not (facts.state_bytes or facts.measured_at_context):
        return "its memory table gives no state_bytes, and this model has a fixed state"
    return ""
