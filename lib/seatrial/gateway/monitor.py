"""What the gateway tells of its requests: Prometheus metrics, and one line of log for each. Neither holds a prompt."""

import collections
import time
from collections.abc import Collection, Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from .admission import Admission
from .endpoints import COUNT_TOKENS, WITHOUT_THE_MODEL
from .exchange import Exchange
from .keys import ANONYMOUS, DEFAULT, OWN, PROBE
from .output import STDOUT, write_line
from .usage import reported_tokens

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
CLIENT_LEFT = 499  # as nginx logs it
FIRST_BYTE_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
STATES = ("serving", "booting", "asleep", "down")
RECENT_STREAMS = 10
BY = ("lane", "key")


class Monitor:
    def __init__(self, *, logs_requests: bool) -> None:
        self._logs_requests, self._registry = logs_requests, CollectorRegistry()
        self.answered = collections.Counter[str]()  # by lane: users' requests that got a whole 200
        self.probed = collections.Counter[str]()  # by lane: the requests to its candidates
        self.inferred = collections.Counter[str]()  # by replica: those of `answered` that the model worked on
        self.first_tokens = collections.defaultdict[str, collections.deque[float]](
            lambda: collections.deque(maxlen=RECENT_STREAMS)
        )

        def named(name: str) -> str:
            return f"seatrial_gateway_{name}"

        own = self._registry
        self._requests = Counter(named("requests"), "Requests that have ended.", (*BY, "status"), registry=own)
        self._errors = Counter(named("errors"), "Requests that failed, by cause.", (*BY, "code"), registry=own)
        self._tokens = Counter(named("tokens"), "Tokens, where the reply reports them.", (*BY, "kind"), registry=own)
        self._first_byte = Histogram(
            named("time_to_first_byte_seconds"),
            "From a request's arrival to the first byte of its reply's body, with any wait in the gateway.",
            BY,
            buckets=FIRST_BYTE_BUCKETS_S,
            registry=own,
        )
        self._active = Gauge(named("active_requests"), "Requests that a lane is working on.", BY, registry=own)
        self._waiting = Gauge(named("waiting_requests"), "Requests that wait in the gateway.", BY, registry=own)
        self._state = Gauge(named("lane_state"), "1 for the state that a lane is in.", ("lane", "state"), registry=own)
        self._callers: set[tuple[str, str]] = set()

    def record(self, exchange: Exchange, path: str | None, *, has_left: bool) -> None:
        """Count and log a request that has ended. `path` is None if it is the client's own text."""
        status = exchange.status or CLIENT_LEFT
        error = exchange.error.code if exchange.error else "lane_error" if exchange.status >= 400 else None
        tokens = {} if path == COUNT_TOKENS else reported_tokens(exchange.first_bytes, b"".join(exchange.last_pieces))
        first_byte_s = exchange.first_byte_at and exchange.first_byte_at - exchange.arrived
        if exchange.key == PROBE:
            self.probed[exchange.lane] += exchange.method == "POST"
        elif exchange.method == "POST" or error:
            by = (exchange.lane, exchange.key)
            self._callers.add(by)
            self._requests.labels(*by, status).inc()
            for kind, count in tokens.items():
                self._tokens.labels(*by, kind).inc(count)
            if error:
                self._errors.labels(*by, error).inc()
            elif first_byte_s:
                self._first_byte.labels(*by).observe(first_byte_s)
                self.answered[exchange.lane] += not has_left
                self.inferred[exchange.route] += not has_left and path not in WITHOUT_THE_MODEL
                if exchange.is_event_stream:
                    self.first_tokens[exchange.route].append(first_byte_s)
        if self._logs_requests:
            write_line(
                STDOUT,
                method=exchange.method or None,
                path=path,
                key=exchange.key or None,
                lane=exchange.lane or None,
                instance=exchange.instance or None,
                status=status,
                error=error or ("client_left" if has_left else None),
                waited_s=round(exchange.waited_s, 4),
                first_byte_s=first_byte_s and round(first_byte_s, 4),
                total_s=round(time.monotonic() - exchange.arrived, 4),
                prompt_tokens=tokens.get("prompt"),
                completion_tokens=tokens.get("completion"),
            )

    def forget_removed_keys(self, names: Collection[str]) -> None:
        """Drop the metrics of all but these named keys, which would otherwise pile up as keys are replaced."""
        kept = {*names, DEFAULT, ANONYMOUS, OWN, PROBE, ""}
        self._callers = {(lane, key) for lane, key in self._callers if key in kept}
        for metric in (self._requests, self._errors, self._tokens, self._first_byte, self._active, self._waiting):
            labelled = [sample.labels for family in metric.collect() for sample in family.samples]
            gone = [labels for labels in labelled if labels["key"] not in kept and "le" not in labels]
            for values in {tuple(labels.values()) for labels in gone}:
                metric.remove(*values)

    def page(self, admission: Admission, states: Mapping[str, str]) -> bytes:
        self._state.clear()
        for lane, state in states.items():
            for possible in STATES:
                self._state.labels(lane, possible).set(possible == state)
        self._set(self._active, admission.active.values())
        self._set(self._waiting, admission.waiting.values())
        return generate_latest(self._registry)

    def _set(self, gauge: Gauge, groups: Iterable[Iterable[Exchange]]) -> None:
        counts = collections.Counter((exchange.lane, exchange.key) for group in groups for exchange in group)
        self._callers.update(counts)
        for lane, key in self._callers:
            if lane:
                gauge.labels(lane, key).set(counts[lane, key])
