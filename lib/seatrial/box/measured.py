"""What each lane really got, recorded beside what the budget predicted."""

from contextlib import suppress

from seatrial.base.errors import CouldNotRun
from seatrial.box.boot import LOG_LINES
from seatrial.box.budget import LaneBudget
from seatrial.box.budget_inputs import resident_gib
from seatrial.box.journal import Journal
from seatrial.client.metrics import read_metrics
from seatrial.engines import ENGINES
from seatrial.runtimes import RUNTIMES
from seatrial.spec.release import Release, instance_name
from seatrial.spec.replicas import lane_name

LABELS = {"holds_gib": "GiB in all", "kv_gib": "GiB of KV cache", "kv_tokens": "tokens of KV cache"}


def measure_memory(release: Release, name: str, journal: Journal) -> tuple[dict[str, float | None], dict[str, float]]:
    """Return a lane's measured KV cache and memory use, and the memory table that its boot log gives."""
    lane, slot = release.shape.lanes[name], seen.slot if (seen := journal.router.candidates.get(name)) else 0
    boot = ENGINES[lane.engine].read_boot(RUNTIMES[release.runtime].logs(name, LOG_LINES, slot), lane)
    booted = None if release.cluster else journal.state.booted.get(instance_name(name, slot))
    holds_gib = booted.held_gib if booted else None
    if booted and release.board.gpu_access == "none":
        holds_gib = resident_gib(booted.pid, with_files=True)
    kv_tokens = _pool_tokens(release, name) or boot.kv_tokens
    return {"kv_gib": boot.kv_gib, "kv_tokens": kv_tokens, "holds_gib": holds_gib}, boot.memory


def record_memory(release: Release, predicted: dict[str, LaneBudget], journal: Journal) -> None:
    for name in release.lanes:
        measured, table = measure_memory(release, name, journal)
        expected = {key: getattr(predicted.get(name), key, None) for key in measured}
        journal.evidence.add_facts(name, memory={"predicted": expected, "measured": measured, "table": table})
        figures = [
            f"{measured[key]} {label}" + (f" ({expected[key]} predicted)" if expected[key] else "")
            for key, label in LABELS.items()
            if measured[key]
        ]
        journal.evidence.note(f"{name}'s memory: {', '.join(figures) or 'not measured'}")


def _pool_tokens(release: Release, name: str) -> int | None:
    with suppress(CouldNotRun, ValueError, KeyError):
        metrics = read_metrics(f"{release.url}{release.path_to(name)}/metrics?model={lane_name(name)}")
        config = metrics.cache_config if metrics else {}
        return round(float(config["kv_cache_max_concurrency"]) * release.shape.lanes[name].context)
    return None
