"""One cell of a load benchmark: send the requests in a clean window, and sum up their timings."""

import random
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

from seatrial.base.console import Elapsed
from seatrial.base.tables import shown
from seatrial.base.verdict import Finding
from seatrial.gate import CleanWindow
from seatrial.probes import stream
from seatrial.probes.load_figures import LatencyTarget, Percentiles, client_bottleneck, drafted, in_ms, total
from seatrial.probes.sizing import Size, fit, is_shortened
from seatrial.probes.target import Target
from seatrial.probes.traffic import Sender, Traffic

WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class LoadWork:
    concurrency: int | None = 1
    rate: float | None = None  # requests a second, instead of a concurrency
    requests: int = 16
    prompt_tokens: int = 512
    gen_tokens: int = 128
    depth: int = 0  # tokens of context before the prompt, as cold as the prompt

    @property
    def name(self) -> str:
        load = f"rate-{self.rate:g}" if self.rate else f"concurrency-{self.concurrency}"
        return f"{load}.depth-{self.depth}" if self.depth else load


@dataclass
class LoadCell:
    concurrency: int | None
    rate: float | None
    depth: int
    ok: int
    failed: int
    errors: dict[str, int]
    cold: bool | None
    clean: bool | None
    unclean_because: list[str]
    shortened: int  # prompts that the server cut, and replies that ended before their forced length
    total_prompt_tokens: int | None
    total_output_tokens: int | None
    server_counted: dict[str, float]
    wall_s: float
    request_rps: float | None
    output_tps: float | None
    goodput_rps: float | None
    ttft_ms: Percentiles
    first_answer_ms: Percentiles
    tpot_ms: Percentiles
    e2e_ms: Percentiles
    send_lag_ms: Percentiles
    client_bottleneck: str | None
    spec: dict[str, Any] | None
    # Without an annotation these are no fields, so they are not stored.
    is_key_refused = False
    garbled, sample = 0, ""  # as in Traffic

    def finding(self) -> Finding:
        if self.failed:
            detail = f"{self.failed} of {self.ok + self.failed} requests failed: {next(iter(self.errors))}"
            return Finding("inconclusive" if self.is_key_refused else "fail", detail, asdict(self))
        doubts = [
            *(self.unclean_because if self.clean is False else []),
            *(["the server took prompts from its cache"] if self.cold is False else []),
            *([f"the server shortened {self.shortened} prompts or replies"] if self.shortened else []),
            *(["no token was streamed"] if self.ttft_ms.p50 is None else []),
            *(["the replies have no usage"] if self.output_tps is None else []),
            *([f"the client was the bottleneck: {self.client_bottleneck}"] if self.client_bottleneck else []),
        ]
        measured = f"{shown(self.output_tps)} tokens/s, median TTFT {shown(self.ttft_ms.p50)} ms"
        unproven = [f"not proven {name}" for name in ("cold", "clean") if getattr(self, name) is None]
        return Finding("inconclusive" if doubts else "pass", "; ".join([measured, *doubts, *unproven]), asdict(self))


def warm_up(target: Target, work: LoadWork) -> None:
    """Warm up on separate prompts, which leave nothing in the cache that a measured request could use."""
    users = min(work.concurrency or 1, 8)
    brief = LoadWork(users, None, users, work.prompt_tokens, min(work.gen_tokens, WARM_UP_TOKENS))
    _send(target, brief, _size(target, replace(work, depth=0)))


def measure_cell(target: Target, work: LoadWork, slo: LatencyTarget | None = None, *, wait: bool = False) -> LoadCell:
    size = _size(target, work)
    with CleanWindow(target.metrics_url, confirm=1, wait=wait) as window:
        traffic = _send(target, work, size)
        window.in_flight = traffic.most_in_flight
        for reply in traffic.replies:
            reply.error = reply.error or target.mismatch(reply)
            window.sent(reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
    good = [reply for reply in traffic.replies if not reply.error]
    output_tokens = total(reply.completion_tokens for reply in good)
    ttft_ms, e2e_ms = in_ms(reply.ttft_s for reply in good), in_ms(reply.wall_s for reply in good)

    def per_second(count: int | None) -> float | None:
        return None if count is None or not good else round(count / traffic.wall_s, 3)

    cell = LoadCell(
        concurrency=work.concurrency,
        rate=work.rate,
        depth=work.depth,
        ok=len(good),
        failed=len(traffic.replies) - len(good),
        errors=dict(Counter(reply.error for reply in traffic.replies if reply.error).most_common(5)),
        cold=target.was_cold(good, window),
        clean=window.clean,
        unclean_because=window.reasons,
        shortened=sum(
            is_shortened(size, reply.prompt_tokens, target) or reply.completion_tokens < work.gen_tokens
            for reply in good
            if reply.prompt_tokens is not None and reply.completion_tokens is not None
        ),
        total_prompt_tokens=total(reply.prompt_tokens for reply in good),
        total_output_tokens=output_tokens,
        server_counted={name: value for name, value in window.delta.items() if not name.startswith("spec_")},
        wall_s=round(traffic.wall_s, 3),
        request_rps=per_second(len(good)),
        output_tps=per_second(output_tokens),
        goodput_rps=per_second(sum(map(slo.is_met_by, good))) if slo else None,
        ttft_ms=ttft_ms,
        first_answer_ms=in_ms(reply.first_answer_s for reply in good),
        tpot_ms=in_ms(reply.tpot_s for reply in good),
        e2e_ms=e2e_ms,
        send_lag_ms=in_ms(traffic.send_lags_s),
        client_bottleneck=client_bottleneck(traffic, ttft_ms, e2e_ms),
        spec=window.spec or drafted(good),
    )
    cell.is_key_refused = 2 * sum(reply.status == 401 for reply in traffic.replies) > cell.failed
    cell.garbled, cell.sample = traffic.garbled, traffic.sample
    return cell


def _frame(sentences: list[str]) -> str:
    return "".join([*sentences, "\n\nGo on at length."])


def _size(target: Target, work: LoadWork) -> Size:
    return fit(target, target.room(work.prompt_tokens + work.depth, work.gen_tokens), _frame)


def _send(target: Target, work: LoadWork, size: Size) -> Traffic:
    rng = random.Random()  # never seeded: a prompt seen before would come from the prefix cache
    with Elapsed(work.name) as progress:

        def payload() -> bytes:
            progress.label = f"{work.name}, {len(sender.traffic.replies)} of {work.requests} done"
            return stream.encode(target.request(size.prompt(_frame, rng), work.gen_tokens, work.gen_tokens))

        sender = Sender(target.client, payload, work.requests)
        return stream.run(sender.poisson(work.rate, rng) if work.rate else sender.closed_loop(work.concurrency or 1))
