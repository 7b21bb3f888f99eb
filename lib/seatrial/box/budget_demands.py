"""What each lane asks of the memory, from its flags, its memory table and its models' files."""

from pathlib import Path

from seatrial.box.budget import Demand
from seatrial.engines import ENGINES
from seatrial.engines.common import CacheSettings, count_of
from seatrial.models import hub
from seatrial.models.geometry import Geometry
from seatrial.models.summary import ModelSummary
from seatrial.spec.release import Release
from seatrial.spec.shape import LaneSpec


def read_demands(release: Release, gpus: int = 1) -> list[Demand]:
    """Return the lanes in boot order, each with what it takes on one of its GPUs. `gpus` is how many the box has."""
    return [_demand(release, name, gpus) for name in release.lanes]


def summarize_lane(release: Release, name: str) -> ModelSummary:
    lane = release.shape.lanes[name]
    return ENGINES[lane.engine].summarize_model(lane, release.models[name])


def model_on_box(lane: LaneSpec, model: str) -> Path | None:
    path = Path(model) if model.startswith("/") else hub.fetched_snapshot(model, lane.revision)
    return path if path and path.exists() else None


def chosen_gpus(lane: LaneSpec) -> list[int]:
    """Return the cards that a lane names, by `gpus` or by CUDA's own variable."""
    named = [number.strip() for number in lane.env.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    return lane.gpus or ([*map(count_of, named)] if all(map(str.isdecimal, named)) else [])


def _demand(release: Release, name: str, gpus: int) -> Demand:
    lane, board, model = release.shape.lanes[name], release.board, summarize_lane(release, name)
    cache, facts = ENGINES[lane.engine].cache(lane, board.gpu_access != "none"), lane.memory
    cards, shares, geometry = [0], 1, model.geometry
    if board.has_discrete_gpus and cache.spreads_over_gpus:
        cards = chosen_gpus(lane) or list(range(gpus))
    elif board.has_discrete_gpus:
        cards = (chosen_gpus(lane) or list(range(min(cache.gpu_count, 64))))[: cache.gpu_count]
    if board.gpu_access != "none" and not cache.spreads_over_gpus:
        shares = cache.tensor_parallel * cache.pipeline_parallel
    if geometry and cache.tensor_parallel * cache.pipeline_parallel > 1:
        geometry = geometry.on_one_gpu(cache.tensor_parallel, cache.pipeline_parallel)
    token_bytes, state_bytes = (
        geometry.request_bytes(cache.value_bytes, lane.context, cache.batch_tokens) if geometry else (None, 0)
    )
    weights_gib = model.weights_gib and model.weights_gib / shares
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
        least_weights_gib=(weights_gib or 0) * cache.least_weights / (2 if model.may_be_float32 else 1),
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
