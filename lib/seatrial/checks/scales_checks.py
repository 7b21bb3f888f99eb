"""The checks of a lane's KV scales: a warning if they are missing, and that the engine runs on them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.base.verdict import Finding
from seatrial.box.budget_demands import model_on_box
from seatrial.engines import ENGINES
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.overlay import doubt, verify_overlay
from seatrial.models.scales import Scales, read_scales
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release

LOG_LINES = 200_000  # the warning comes early in the boot


def unscaled_caches(release: Release) -> Iterator[str]:
    for name, lane in release.shape.lanes.items():
        if lane.kv_scales or not ENGINES[lane.engine].needs_scales(lane):
            continue
        has_own = None
        if folder := model_on_box(lane, release.models[name]):
            with suppress(BadInput):
                has_own = any(key.endswith((".k_scale", ".kv_scale")) for key in Checkpoint(name, folder).tensors)
        if not has_own:
            unless = ", unless its checkpoint has scales of its own" if has_own is None else ""
            fix = "" if lane.workers or release.cluster else " Run `seatrial calibrate`, and set its kv_scales."
            yield f"{name}'s fp8 cache runs at scale 1.0{unless}.{fix}"


def scales_in_use(release: Release, name: str, seen: Observed | None) -> Finding:
    overlay = release.overlays[name]
    if seen is None or overlay.folder not in seen.argv:
        return Finding("fail", "the engine was not started on the overlay")
    try:
        scales = read_scales(Path(overlay.scales))
        verify_overlay(Path(overlay.folder), scales)
    except BadInput as error:
        return Finding("fail", str(error))
    log = RUNTIMES[release.runtime].logs(name, LOG_LINES, seen.slot)
    if warning := ENGINES[release.shape.lanes[name].engine].scales_warning(log):
        return Finding("fail", f"the engine did not load the scales. Its log says: {warning}")
    finding = calibration_finding(scales, "fp8-calibrated", "started on scales for")
    if finding.verdict == "pass" and (unknown := doubt(Checkpoint(name, Path(overlay.folder)))):
        return Finding("inconclusive", unknown)
    return finding


def calibration_finding(scales: Scales, cache_format: str, opening: str) -> Finding:
    if (kl := scales.kl.get(cache_format)) is None or kl > scales.max_kl:
        return Finding("fail", f"these scales failed their calibration: KL {kl}, and the limit is {scales.max_kl:g}")
    detail = f"{opening} {len(scales.layers)} layers of weights {scales.fingerprint}, with KL {kl:.4f}"
    detail += f" as measured on {scales.measured_on}" + (
        f" up to position {scales.context:,}" if scales.context else ""
    )
    return Finding("pass", detail, {"kl": kl, "fingerprint": scales.fingerprint})
