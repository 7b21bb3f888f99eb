"""The checks of a lane with the 6-bit cache: before anything stops, and on the engine's own pool once it runs."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.base.files import GIB
from seatrial.base.verdict import Finding
from seatrial.box.budget_demands import model_on_box, summarize_lane
from seatrial.checks.scales_checks import LOG_LINES, calibration_finding
from seatrial.engines import ENGINES, vllm_six_bit
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.overlay import require_match
from seatrial.models.scales import read_scales
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release

MOST_ENGINE_BITS = 7  # between this cache and the next larger one. The engine rounds its figures
LOGGED_GIB_ERROR = 0.005


def _scales_file(release: Release, name: str) -> Path:
    """Return the box's copy of the lane's scales, or before there is one, the lane's own file."""
    copy = Path(release.plugins[name].scales)
    return copy if copy.exists() else Path(release.shape.lanes[name].kv_scales)


def six_bit_warnings(release: Release) -> Iterator[str]:
    for name in release.plugins:
        if (image := release.services[name].image) and vllm_six_bit.IMAGE_WITHOUT_THE_HOOK.match(image):
            yield f"{image} is too old for {name}'s 6-bit cache. Set lanes.{name}.image to vLLM 0.29 or newer."
        with suppress(BadInput):
            if not read_scales(_scales_file(release, name)).is_rotated:
                yield f"{name}'s scales have no rotation, so its 6-bit cache may be worse than fp8. Calibrate again."


def model_mistake(release: Release, name: str) -> str | None:
    """Say why the cache cannot serve the lane's model on its scales. That shows only once the model is on the box."""
    lane = release.shape.lanes[name]
    folder = model_on_box(lane, release.models[name]) if name in release.plugins else None
    if folder is None or not _scales_file(release, name).exists():
        return None
    try:
        checkpoint, scales = Checkpoint(lane.model_id, folder), read_scales(_scales_file(release, name))
        require_match(checkpoint, scales)
    except BadInput as error:
        return f"lanes.{name}.kv_scales: {error}"
    if feature := vllm_six_bit.unsupported_model(checkpoint, scales):
        return f"lanes.{name}.kv_cache: {lane.model_id} has {feature}, which the 6-bit cache cannot serve."
    return None


def calibration(release: Release, name: str) -> Finding:
    try:
        return calibration_finding(read_scales(_scales_file(release, name)), "e2m3", "calibrated for")
    except BadInput as error:
        return Finding("fail", str(error))


def cache_in_use(release: Release, name: str, seen: Observed | None) -> Finding:
    """Judge the tensors that the engine gave the plug-in, and then the engine's own count of its pool."""
    log = RUNTIMES[release.runtime].logs(name, LOG_LINES, seen.slot) if seen else ""
    if (pool := vllm_six_bit.read_pool_report(log)) is None:
        return Finding("fail", "the engine's log does not say that each of its layers uses the 6-bit cache")
    if (bits := 8 * pool.size_bytes / pool.values) != 8 * vllm_six_bit.VALUE_BYTES:
        return Finding("fail", f"the engine's pool takes {bits:.2f} bits a value")
    detail = f"a token takes {pool.size_bytes:,} bytes of the engine's pool, which is 6 bits a value, on {pool.path}"
    figures: dict[str, float] = {"bytes_per_token": pool.size_bytes}
    if counted := _engines_count(release, name, log):
        gib, tokens = counted
        counted_as = f"vLLM counts {tokens:,} tokens in {gib:g} GiB"
        if 8 * (gib - LOGGED_GIB_ERROR) * GIB / (tokens * pool.values) > MOST_ENGINE_BITS:
            return Finding("fail", f"{counted_as}, and 6 bits would hold {int(gib * GIB / pool.size_bytes):,}")
        detail, figures = f"{detail}. {counted_as}", figures | {"kv_gib": gib, "kv_tokens": tokens}
    return Finding("pass", detail, figures)


def _engines_count(release: Release, name: str, log: str) -> tuple[float, int] | None:
    """Return the pool's GiB and tokens, if the log still has them and nothing but attention takes a share."""
    lane = release.shape.lanes[name]
    engine, geometry = ENGINES[lane.engine], summarize_lane(release, name).geometry
    boot, settings = engine.read_boot(log, lane), engine.cache(lane, release.board.gpu_access != "none")
    gib = settings.pinned_gib or boot.kv_gib
    if not (gib and boot.kv_tokens and geometry) or geometry.state_bytes or lane.arg("num-gpu-blocks-override"):
        return None
    block = settings.block_tokens  # vLLM counts in contexts, each of which takes whole blocks
    return gib, round(boot.kv_tokens * math.ceil(lane.context / block) * block / lane.context)
