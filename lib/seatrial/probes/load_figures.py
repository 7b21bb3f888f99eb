"""From the replies of a load to its figures: percentiles, throughput, goodput and the knee."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from seatrial.probes.reply import Reply
from seatrial.probes.traffic import Traffic

NEGLIGIBLE_LAG_MS = 20


@dataclass(frozen=True)
class Percentiles:
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    mean: float | None = None


@dataclass(frozen=True)
class LatencyTarget:
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None

    def __str__(self) -> str:
        limits = {"to the first token": self.ttft_ms, "a token": self.tpot_ms, "in all": self.e2e_ms}
        return " and ".join(f"{limit:g} ms {what}" for what, limit in limits.items() if limit is not None)

    def is_met_by(self, reply: Reply) -> bool:
        tpot_s = 0 if reply.completion_tokens == 1 else reply.tpot_s
        pairs = ((self.ttft_ms, reply.ttft_s), (self.tpot_ms, tpot_s), (self.e2e_ms, reply.wall_s))
        return all(limit is None or (taken_s is not None and taken_s * 1000 <= limit) for limit, taken_s in pairs)


def in_ms(seconds: Iterable[float | None]) -> Percentiles:
    known = [value * 1000 for value in seconds if value is not None]
    if not known:
        return Percentiles()
    cuts = statistics.quantiles(known if len(known) > 1 else known * 2, n=100, method="inclusive")
    return Percentiles(*(round(value, 3) for value in (cuts[49], cuts[89], cuts[98], statistics.fmean(known))))


def total(counts: Iterable[int | None]) -> int | None:
    """Sum the counts. Return None if any is unknown, or if there are none."""
    known = list(counts)
    return None if not known or None in known else sum(filter(None, known))


def client_bottleneck(traffic: Traffic, ttft_ms: Percentiles, e2e_ms: Percentiles) -> str | None:
    """Say why these figures may describe the client and not the server, if they may."""
    send_ms, clock_ms = in_ms(traffic.send_lags_s).p90 or 0, in_ms(traffic.clock_lags_s).p90 or 0
    if traffic.cpu_share > 0.9 and traffic.wall_s > 1:
        return f"it used {traffic.cpu_share:.0%} of a core"
    if send_ms > max(NEGLIGIBLE_LAG_MS, (e2e_ms.p50 or 0) / 10):
        return f"a tenth of its requests went out over {send_ms:.0f} ms late"
    if clock_ms > max(NEGLIGIBLE_LAG_MS, (ttft_ms.p50 or 0) / 10):
        return f"a tenth of the time it noticed arrivals over {clock_ms:.0f} ms late"
    return None


def knee(points: Sequence[tuple[float, float, float]]) -> float | None:
    """Find the load with the most throughput for its latency (Kleinrock's power), among (load, throughput, latency).

    Below it more load buys throughput; above it, only waiting. None unless the highest load is clearly past it.
    """
    power = {load: throughput / latency for load, throughput, latency in points}
    best = max(power, key=power.__getitem__, default=None)
    return None if best is None or power[max(power)] > 0.9 * power[best] else best


def drafted(replies: Sequence[Reply]) -> dict[str, Any] | None:
    """Sum up speculative decoding as llama.cpp reports it in each reply. It has no counters for that."""
    tokens = sum(reply.draft_tokens or 0 for reply in replies)
    accepted = sum(reply.accepted_tokens or 0 for reply in replies)
    if not tokens:
        return None
    known = {"draft_tokens": tokens, "accepted_tokens": accepted, "acceptance_rate": accepted / tokens}
    return known | dict.fromkeys(["drafts", "acceptance_length", "per_position"])
