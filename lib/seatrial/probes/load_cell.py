"""One cell of a load benchmark: send the requests in a clean window, and sum up their timings."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from seatrial.base.console import Elapsed
from seatrial.base.errors import quoted
from seatrial.base.tables import shown
from seatrial.base.verdict import Finding
from seatrial.evidence.provenance import Scrubber
from seatrial.gate import CleanWindow
from seatrial.probes import stream
from seatrial.probes.load_figures import LatencyTarget, Percentiles, client_bottleneck, drafted, in_ms, total
from seatrial.probes.reply import Reply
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
        if not (self.rate or self.concurrency):
            return "as-recorded"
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
    slo_attainment: float | None = None  # the share of the requests that met the latency target
    cache_hit_rate: float | None = None  # the share of the prompts' tokens that came from the server's cache
    replayed: bool = False  # then `cold` says that the cache held none of these prompts at the start
    # These have no annotation, so they are not dataclass fields and are not stored.
    is_key_refused = False
    garbled, short_wordless, sample = 0, 0, ""  # as in Traffic

    def finding(self) -> Finding:
        if self.failed:
            detail = f"{self.failed} of {self.ok + self.failed} requests failed: {next(iter(self.errors))}"
            return Finding("inconclusive" if self.is_key_refused else "fail", detail, asdict(self))
        garbled = self.garbled - self.short_wordless
        doubts = [
            *(self.unclean_because if self.clean is False else []),
            *(["the server took prompts from its cache"] if self.cold is False and not self.replayed else []),
            *([f"the server shortened {self.shortened} prompts or replies"] if self.shortened else []),
            *([f"{garbled} replies are garbled: {quoted(self.sample, 60)}"] if garbled else []),
            *(["no token was streamed"] if self.ttft_ms.p50 is None else []),
            *(["the replies have no usage"] if self.output_tps is None else []),
            *([f"the client was the bottleneck: {self.client_bottleneck}"] if self.client_bottleneck else []),
        ]
        measured = f"{shown(self.output_tps)} tokens/s, median TTFT {shown(self.ttft_ms.p50)} ms"
        unproven = [f"not proven {name}" for name in ("cold", "clean") if getattr(self, name) is None]
        if self.replayed and self.cache_hit_rate is not None:
            measured += f", {self.cache_hit_rate:.0%} of the prompts' tokens from the cache"
            measured += ", which had some from before this pass. --fresh rules that out" if self.cold is False else ""
        return Finding("inconclusive" if doubts else "pass", "; ".join([measured, *doubts, *unproven]), asdict(self))


def warm_up(target: Target, work: LoadWork) -> None:
    """Warm up on separate prompts, which leave nothing in the cache that a measured request could use."""
    users = min(work.concurrency or 1, 8)
    brief = LoadWork(users, None, users, work.prompt_tokens, min(work.gen_tokens, WARM_UP_TOKENS))
    _send(target, brief, _size(target, replace(work, depth=0)))


def measure_cell(target: Target, work: LoadWork, slo: LatencyTarget | None = None, *, wait: bool = False) -> LoadCell:
    size = _size(target, work)
    cell, good = measure_traffic(target, work, lambda: _send(target, work, size), slo, wait)
    cell.shortened = sum(
        is_shortened(size, reply.prompt_tokens, target) or reply.completion_tokens < work.gen_tokens
        for reply in good
        if reply.prompt_tokens is not None and reply.completion_tokens is not None
    )
    return cell


def measure_traffic(
    target: Target, work: LoadWork, send: Callable[[], Traffic], slo: LatencyTarget | None, wait: bool
) -> tuple[LoadCell, list[Reply]]:
    """Send any load in a clean window. Return its cell, and the replies that did not fail."""
    with CleanWindow(target.metrics_url, confirm=1, wait=wait) as window:
        traffic = send()
        window.in_flight = traffic.most_in_flight
        for reply in traffic.replies:
            reply.error = reply.error or target.mismatch(reply)
            window.sent(reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
    good = [reply for reply in traffic.replies if not reply.error]
    output_tokens = total(reply.completion_tokens for reply in good)
    prompt_tokens, hits = total(reply.prompt_tokens for reply in good), total(reply.cached_tokens for reply in good)
    cached_tokens = window.delta.get("prefix_cache_hits") if hits is None else hits
    within_slo = sum(map(slo.is_met_by, good)) if slo else None
    ttft_ms, e2e_ms = in_ms(reply.ttft_s for reply in good), in_ms(reply.wall_s for reply in good)

    def per_second(count: int | None) -> float | None:
        return None if count is None or not good else round(count / traffic.wall_s, 3)

    cell = LoadCell(
        concurrency=work.concurrency,
        rate=work.rate,
        depth=work.depth,
        ok=len(good),
        failed=len(traffic.replies) - len(good),
        errors=_commonest_errors(traffic.replies),
        cold=target.was_cold(good, window),
        clean=window.clean,
        unclean_because=window.reasons,
        shortened=0,
        total_prompt_tokens=prompt_tokens,
        total_output_tokens=output_tokens,
        server_counted={name: value for name, value in window.delta.items() if not name.startswith("spec_")},
        wall_s=round(traffic.wall_s, 3),
        request_rps=per_second(len(good)),
        output_tps=per_second(output_tokens),
        goodput_rps=per_second(within_slo),
        ttft_ms=ttft_ms,
        first_answer_ms=in_ms(reply.first_answer_s for reply in good),
        tpot_ms=in_ms(reply.tpot_s for reply in good),
        e2e_ms=e2e_ms,
        send_lag_ms=in_ms(traffic.send_lags_s),
        client_bottleneck=client_bottleneck(traffic, ttft_ms, e2e_ms),
        spec=window.spec or drafted(good),
        slo_attainment=None if within_slo is None else round(within_slo / len(traffic.replies), 4),
        cache_hit_rate=round(cached_tokens / prompt_tokens, 4) if prompt_tokens and cached_tokens is not None else None,
    )
    cell.is_key_refused = 2 * sum(reply.status == 401 for reply in traffic.replies) > cell.failed
    cell.garbled, cell.sample = traffic.garbled, traffic.sample
    cell.short_wordless = traffic.short_wordless
    return cell, good


def send_bodies(
    target: Target,
    work: LoadWork,
    bodies: Iterator[dict[str, Any]],
    arrivals_s: Sequence[float] | None = None,
) -> Traffic:
    """Send the bodies as the work says. One with neither users nor a rate sends them at `arrivals_s`."""
    with Elapsed(work.name) as progress:

        def payload() -> bytes:
            progress.label = f"{work.name}, {len(sender.traffic.replies)} of {work.requests} done"
            return stream.encode(next(bodies))

        sender = Sender(target.client, payload, work.requests, work.gen_tokens)
        if work.rate:
            return stream.run(sender.poisson(work.rate, random.Random()))
        if arrivals_s and not work.concurrency:
            return stream.run(sender.on_schedule(arrivals_s[: work.requests]))
        return stream.run(sender.closed_loop(work.concurrency or 1))


def _commonest_errors(replies: Sequence[Reply]) -> dict[str, int]:
    """Count the errors by their text. They are printed too, and a server may quote the key that it was sent."""
    scrubber = Scrubber()
    return dict(Counter(scrubber.text(reply.error) for reply in replies if reply.error).most_common(5))


def _frame(sentences: list[str]) -> str:
    return "".join([*sentences, "\n\nGo on at length."])


def _size(target: Target, work: LoadWork) -> Size:
    return fit(target, target.room(work.prompt_tokens + work.depth, work.gen_tokens), _frame)


def _send(target: Target, work: LoadWork, size: Size) -> Traffic:
    rng = random.Random()  # never seeded: a prompt seen before would come from the prefix cache
    prompts = (size.prompt(_frame, rng) for _ in range(work.requests))
    return send_bodies(target, work, (target.request(text, work.gen_tokens, work.gen_tokens) for text in prompts))
