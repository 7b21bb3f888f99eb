"""Scales in a rollout: the warning of their absence, the lane's overlay, and its acceptance."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.base.verdict import Finding
from seatrial.box.budget_inputs import model_on_box
from seatrial.engines import vllm
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.overlay import doubt, verify_overlay, write_overlay
from seatrial.models.scales import Scales, read_scales
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release

LOG_LINES = 200_000  # the warning comes early in the boot


def unscaled_caches(release: Release) -> Iterator[str]:
    for name, lane in release.shape.lanes.items():
        if lane.engine != "vllm" or lane.kv_scales or vllm.kv_cache_type(lane) not in vllm.SCALED_CACHES:
            continue
        has_own = None
        if folder := model_on_box(lane, release.models[name]):
            with suppress(BadInput):
                has_own = any(each.endswith((".k_scale", ".kv_scale")) for each in Checkpoint(name, folder).tensors)
        if not has_own:
            unless = ", unless its checkpoint has scales of its own" if has_own is None else ""
            yield f"{name}'s fp8 cache runs at scale 1.0{unless}. Run kv_calibrate, and set the lane's kv_scales."


def prepare_overlay(release: Release, name: str) -> str:
    """Once the lane's model is fetched. A sound overlay is left alone, since a lane may be running on it."""
    lane, overlay = release.shape.lanes[name], release.overlays[name]
    scales, folder = read_scales(Path(overlay.scales)), Path(overlay.folder)
    try:
        verify_overlay(folder, scales)
    except BadInput:
        try:
            model = model_on_box(lane, release.models[name]) or Path(lane.model)
            write_overlay(Checkpoint(lane.model_id, model), scales, folder)
        except BadInput as error:
            raise BadInput(f"{release.source}: lanes.{name}.kv_scales: {error}") from None
    return f"overlay {folder.name}"


def scales_in_use(release: Release, name: str, seen: Observed | None) -> Finding:
    overlay = release.overlays[name]
    if seen is None or overlay.folder not in seen.argv:
        return Finding("fail", "the engine was not started on the overlay")
    try:
        scales = read_scales(Path(overlay.scales))
        verify_overlay(Path(overlay.folder), scales)
    except BadInput as error:
        return Finding("fail", str(error))
    finding = _judged(scales, RUNTIMES[release.runtime].logs(name, LOG_LINES))
    if finding.verdict == "pass" and (unknown := doubt(Checkpoint(name, Path(overlay.folder)))):
        return Finding("inconclusive", unknown)
    return finding


def _judged(scales: Scales, log: str) -> Finding:
    if warning := vllm.SCALES_NOT_LOADED.search(log):
        return Finding("fail", f"the engine did not load the scales. Its log says: {warning[0]}")
    if (kl := scales.kl.get("fp8-calibrated")) is None or kl > scales.max_kl:
        return Finding("fail", f"these scales failed their calibration: KL {kl}, and the limit is {scales.max_kl:g}")
    detail = f"started on scales for {len(scales.layers)} layers of weights {scales.fingerprint}, with KL {kl:.4f}"
    detail += f" as measured on {scales.measured_on}" + (
        f" up to position {scales.context:,}" if scales.context else ""
    )
    return Finding("pass", detail, {"kl": kl, "fingerprint": scales.fingerprint})
