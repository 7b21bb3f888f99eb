"""The clean-window gate: proof that a measurement had the server to itself. Part of the stable API.

with CleanWindow("http://127.0.0.1:8001/metrics", in_flight=1) as window:
    usage = send_one_request()
    window.sent(usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens)
window.clean  # True, False, or None when it cannot be known
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from seatrial.base.console import Elapsed
from seatrial.base.errors import CouldNotRun
from seatrial.client.local import Silent
from seatrial.client.metrics import Metrics, read_metrics
from seatrial.engines import ENGINES

DEFAULT_POLL_S = 2
DEFAULT_CONFIRM = 6
DEFAULT_TIMEOUT_S = 3600
SETTLE_S = 1.0  # a server may count a request a moment after it has answered it

__all__ = [
    "DEFAULT_CONFIRM",
    "DEFAULT_POLL_S",
    "DEFAULT_TIMEOUT_S",
    "CleanWindow",
    "PreflightError",
    "server_counters",
    "server_load",
    "spec_delta",
    "wait_for_idle",
]


class PreflightError(CouldNotRun):
    """The server did not become idle in time."""


def server_load(metrics_url: str) -> tuple[int, int] | None:
    """Return the requests (running, waiting), or None if the server does not say."""
    metrics = _try_reading(metrics_url)
    return None if metrics is None else (metrics.running, metrics.waiting)


def server_counters(metrics_url: str) -> dict[str, float] | None:
    """Return the server's counters by engine-neutral name, or None. One that the engine lacks is left out."""
    metrics = _try_reading(metrics_url)
    return None if metrics is None else metrics.counters


def wait_for_idle(
    metrics_url: str,
    poll_s: float = DEFAULT_POLL_S,
    confirm: int = DEFAULT_CONFIRM,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    *,
    down_s: float = math.inf,
) -> bool:
    """Wait for `confirm` polls in a row with no request and no counter moving. Return False at once without metrics.

    Once the server has been down for `down_s`, raise its error. One that is only slow to answer is not down.
    """
    up_at = time.monotonic()
    deadline, quiet, before = up_at + timeout_s, 0, None
    with Elapsed("waiting for an idle server") as progress:
        while True:
            try:
                now = read_metrics(metrics_url)
            except CouldNotRun as error:
                up_at = time.monotonic() if isinstance(error, Silent) else up_at
                if time.monotonic() - up_at > down_s:
                    raise
                quiet, state = 0, str(error).rstrip(".")
            else:
                up_at = time.monotonic()
                if now is None:
                    return False
                # A request that began and ended between two polls shows in the counters alone.
                quiet = 0 if now.running or now.waiting else quiet + 1 if now.counters == before else 1
                before, state = now.counters, f"{now.running} running, {now.waiting} waiting"
            progress.label = f"waiting for an idle server ({state})"
            if quiet >= max(confirm, 1):
                return True
            if time.monotonic() >= deadline:
                raise PreflightError(
                    f"The server was not idle within {timeout_s:g} s ({state}). Stop its other clients, or restart it."
                )
            time.sleep(poll_s)


def spec_delta(before: Mapping[str, float] | None, after: Mapping[str, float] | None) -> dict[str, Any] | None:
    """Sum up speculative decoding between two `server_counters`. Return None without drafts, or if they fell."""
    if before is None or after is None:
        return None
    moved = {name: value - before.get(name, 0) for name, value in after.items() if name.startswith("spec_")}
    drafts, drafted, accepted = (moved.get(f"spec_{name}", 0) for name in ("drafts", "draft_tokens", "accepted_tokens"))
    if drafts <= 0 or drafted <= 0 or min(moved.values()) < 0:
        return None
    positions = itertools.takewhile(moved.__contains__, (f"spec_accepted_at_{i}" for i in itertools.count()))
    return {
        "drafts": int(drafts),
        "draft_tokens": int(drafted),
        "accepted_tokens": int(accepted),
        "acceptance_rate": accepted / drafted,
        "acceptance_length": 1 + accepted / drafts,  # tokens a step, with the one that the model adds itself
        "per_position": [moved[name] / drafts for name in positions],
    }


class CleanWindow:
    """Watches a server while you measure it. Tell it of each request with `sent`, and read `clean` afterwards.

    `in_flight` is the most requests that you have open at once, and may be raised inside the window.
    With `wait`, entering waits for an idle server, and may raise PreflightError.
    """

    def __init__(
        self,
        metrics_url: str,
        poll_s: float = DEFAULT_POLL_S,
        confirm: int = DEFAULT_CONFIRM,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        *,
        in_flight: int = 1,
        wait: bool = True,
    ) -> None:
        self.metrics_url, self.poll_s, self.confirm, self.timeout_s = metrics_url, poll_s, confirm, timeout_s
        self.in_flight, self.wait = in_flight, wait
        self._reset()

    def _reset(self) -> None:
        self.clean: bool | None = None
        self.reasons: list[str] = []  # why `clean` is not True
        self.delta: dict[str, float] = {}  # how far each of the server's counters moved
        self.spec: dict[str, Any] | None = None
        self._sent: list[tuple[int | None, int | None, int | None]] = []
        self._polls: list[Metrics | None] = []  # only those that tell something
        self._closed = threading.Event()
        self._poller = threading.Thread(target=self._poll, daemon=True)

    def sent(self, prompt_tokens: int | None, completion_tokens: int | None, cached_tokens: int | None = None) -> None:
        """Count one request, with the figures from its usage. Pass None for those of a request that failed."""
        self._sent.append((prompt_tokens, completion_tokens, cached_tokens))

    def __enter__(self) -> CleanWindow:
        self._reset()
        if self.wait:
            wait_for_idle(self.metrics_url, self.poll_s, self.confirm, self.timeout_s)
        self._before = _try_reading(self.metrics_url)
        if self._before is not None:
            self._poller.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closed.set()
        if self._before is None or kind is not None:
            self.reasons = ["the server has no metrics" if kind is None else "the window was interrupted"]
            return
        self._poller.join()
        deadline = time.monotonic() + SETTLE_S
        while True:
            after = _try_reading(self.metrics_url)
            faults, doubts = self._judge(self._before, after)
            if not faults or time.monotonic() >= deadline:
                break
            time.sleep(SETTLE_S / 10)
        self.clean = False if faults else None if doubts else True
        self.reasons = faults or doubts
        if after is not None and not self._restarted(self._before, after):
            self.delta = {name: value - self._before.counters.get(name, 0) for name, value in after.counters.items()}
            self.spec = spec_delta(self._before.counters, after.counters)

    def _poll(self) -> None:
        while not self._closed.wait(self.poll_s):
            now = _try_reading(self.metrics_url)
            if now not in self._polls[-1:]:
                self._polls.append(now)

    def _restarted(self, before: Metrics, after: Metrics) -> bool:
        readings = [before, *filter(None, self._polls), after]
        return any(
            new.started != old.started or any(new.counters.get(name, 0) < was for name, was in old.counters.items())
            for old, new in itertools.pairwise(readings)
        )

    def _judge(self, before: Metrics, after: Metrics | None) -> tuple[list[str], list[str]]:
        """Return what shows that the window was disturbed, and what leaves that open."""
        if after is None:
            return ["the server no longer answers"], []
        if self._restarted(before, after):
            return ["the server restarted"], []
        faults, doubts = self._reconcile(before, after)
        most = max((poll.running + poll.waiting for poll in self._polls if poll), default=0)
        if before.running or before.waiting:
            faults.append("the server was busy at the start")
        if most > self.in_flight:
            faults.append(f"the server had {most} requests at once, and this client at most {self.in_flight}")
        if after.running or after.waiting:
            faults.append("the server was still busy at the end")
        if None in self._polls and before.started is None:
            doubts.append("a poll went unanswered, and the server does not say when it started")
        return faults, doubts

    def _reconcile(self, before: Metrics, after: Metrics) -> tuple[list[str], list[str]]:
        engine = ENGINES[before.engine]
        ours = {"requests": len(self._sent)}
        whole = all(prompt is not None and completion is not None for prompt, completion, _ in self._sent)
        if whole:
            cached = 0 if engine.COUNTS_CACHED_TOKENS else sum(tokens or 0 for _, _, tokens in self._sent)
            ours["prompt_tokens"] = sum(prompt or 0 for prompt, _, _ in self._sent) - cached
            ours["generation_tokens"] = sum(completion or 0 for _, completion, _ in self._sent)
        faults, proven = [], False
        for name in ours.keys() & before.counters.keys() & after.counters.keys():
            moved = after.counters[name] - before.counters[name]
            rounding = 10 ** max(len(f"{after.counters[name]:.0f}") - engine.COUNTER_DIGITS, 0)
            # A request that failed may never have been counted, so then only an excess tells.
            if (abs(moved - ours[name]) if whole else moved - ours[name]) >= rounding + (rounding > 1):
                faults.append(f"the server counted {moved:.0f} {name.replace('_', ' ')}, and this client {ours[name]}")
            proven = proven or rounding == 1
        if not whole:
            return sorted(faults), ["a request has no usage, so the counters cannot be reconciled"]
        return sorted(faults), [] if proven else ["the server's counters are missing, or too large to be exact"]


def _try_reading(metrics_url: str) -> Metrics | None:
    with suppress(CouldNotRun):
        return read_metrics(metrics_url)
    return None
