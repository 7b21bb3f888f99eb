"""An engine's Prometheus page, under names that are the same for every engine."""

from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from seatrial.client.api import MAX_COUNT, Refused, send
from seatrial.engines import ENGINES

TIMEOUT_S = 30  # llama.cpp answers only between two batches
GAUGES = ("running", "waiting")


@dataclass(frozen=True)
class Metrics:
    engine: str
    running: int
    waiting: int
    counters: dict[str, float]
    started: str | None  # changes when the server restarts
    cache_config: dict[str, str] = field(default_factory=dict)


def read_metrics(url: str) -> Metrics | None:
    """Read a server's metrics, or None if it has no known ones. Raise CouldNotRun if it cannot answer just now."""
    try:
        response = send("GET", url, None, TIMEOUT_S)
    except Refused as error:
        if error.status in (500, 502, 503, 504):
            raise
        return None
    return parse_metrics(response.content.decode(errors="replace"), response.headers.get("Process-Start-Time-Unix"))


def parse_metrics(page: str, started: str | None = None) -> Metrics | None:
    for engine_name, engine in ENGINES.items():
        # Only the few lines that matter are parsed: the poller shares the interpreter with timed streams.
        lines = [line for line in page.splitlines() if line.partition("{")[0].partition(" ")[0] in engine.METRICS]
        try:
            families = text_string_to_metric_families("\n".join(lines))
            samples = [sample for family in families for sample in family.samples]
        except (ValueError, LookupError):  # its parser raises either
            return None
        if not all(sample.name in engine.METRICS and abs(sample.value) <= MAX_COUNT for sample in samples):
            return None
        values: dict[str, float] = defaultdict(float)
        cache_config = {}
        for sample in samples:
            name = engine.METRICS[sample.name]
            if name == "cache_config":
                cache_config = dict(sample.labels)
            elif name == "started":
                started = f"{started or ''} {sample.value}"
            else:  # summed over engines and reasons
                values[f"{name}_{sample.labels['position']}" if "position" in sample.labels else name] += sample.value
        if "running" in values and "waiting" in values:
            counters = {name: value for name, value in values.items() if name not in GAUGES}
            return Metrics(engine_name, int(values["running"]), int(values["waiting"]), counters, started, cache_config)
    return None
