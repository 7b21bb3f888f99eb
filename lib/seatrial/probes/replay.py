"""Sending a user's own requests. Prefixes that they share stay shared, but two passes over them share none."""

import itertools
import random
import secrets
from collections.abc import Iterator
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.probes import prose
from seatrial.probes.load_cell import LoadCell, LoadWork, measure_traffic, send_bodies
from seatrial.probes.load_figures import LatencyTarget
from seatrial.probes.replay_file import ReplayFile, TraceRow
from seatrial.probes.target import TEMPLATE_TOKENS, Target

WARM_UP = LoadWork(prompt_tokens=128, gen_tokens=16)
MARK_WORDS = 4


class Replay:
    """A file's requests, for one model. The rows of a trace that do not fit its window are left out."""

    def __init__(self, target: Target, file: ReplayFile) -> None:
        self.target, self.file = target, file
        fitting = [number for number, request in enumerate(file.requests) if self._fits(request)]
        if not fitting:
            raise BadInput(f"{file.name}: no request fits {target.model.id}'s window of {target.model.context}.")
        self.left_out = len(file.requests) - len(fitting)
        self.requests = [file.requests[number] for number in fitting]
        arrivals_s = file.arrivals_s
        self.arrivals_s = arrivals_s and [arrivals_s[number] - arrivals_s[fitting[0]] for number in fitting]

    def __str__(self) -> str:
        span = f", which arrive over {self.arrivals_s[-1]:.1f} s" if self.arrivals_s else ""
        left_out = f" {self.left_out} more do not fit the window, and are left out." if self.left_out else ""
        return f"{len(self.requests)} requests of {self.file.name}{span}.{left_out}"

    def work(self, users: int | None = None, rate: float | None = None, requests: int = 0) -> LoadWork:
        """Describe a pass. With neither users nor a rate, it keeps the file's own times if there are any."""
        users = users or (None if rate or self.arrivals_s else 1)
        return LoadWork(users, rate, requests or len(self.requests), prompt_tokens=0, gen_tokens=0)

    def measure(
        self, work: LoadWork, slo: LatencyTarget | None = None, *, fresh: bool = True, wait: bool = False
    ) -> LoadCell:
        """Send one pass. With `fresh`, an engine without a cache salt gets a mark before each request's first turn."""
        is_trace = isinstance(self.requests[0], TraceRow)
        template_tokens = self.target.count("Hi") - 1 if is_trace else 0
        laps = itertools.chain.from_iterable(self._lap(template_tokens, fresh or lap > 0) for lap in itertools.count())
        cell, replies = measure_traffic(
            self.target, work, lambda: send_bodies(self.target, work, laps, self.arrivals_s), slo, wait
        )
        cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
        cell.replayed, cell.cold = True, min(cached) <= TEMPLATE_TOKENS if cached else None
        return cell

    def _fits(self, request: dict[str, Any] | TraceRow) -> bool:
        if not isinstance(request, TraceRow) or self.target.model.context is None:
            return True
        return max(request.input_tokens, 2 * TEMPLATE_TOKENS) + request.output_tokens < self.target.model.context

    def _lap(self, template_tokens: int, fresh: bool) -> Iterator[dict[str, Any]]:
        target, salt = self.target, secrets.token_hex(16)
        options = target.engine.request_options(0, salt, True) if target.engine else {}
        salt_keys = [key for key, value in options.items() if value == salt]
        mark = f"({prose.common_words(MARK_WORDS, random.Random()).strip()}) " if fresh and not salt_keys else ""
        for number, request in enumerate(self.requests):
            if isinstance(request, TraceRow):
                prompt = self._prompt(request, request.input_tokens - template_tokens, salt, number)
                body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "ignore_eos": True}
                body |= {"max_tokens": request.output_tokens}
            else:
                body = request | {"messages": _marked(request["messages"], mark)}
            salted = {key: f"{salt}{body.get(key) or ''}" for key in salt_keys}
            yield body | salted | {"model": target.model.id, "stream": True}

    def _prompt(self, row: TraceRow, tokens: int, salt: str, number: int) -> str:
        """Make each block's words from its id. What no id covers is this row's own."""
        size, tokens = self.file.block_tokens, max(tokens, 1)
        seeds = itertools.chain(row.blocks, (f"{number}.{extra}" for extra in itertools.count()))
        return "".join(
            prose.common_words(min(size, tokens - start), random.Random(f"{salt} {seed}"))
            for start, seed in zip(range(0, tokens, size), seeds, strict=False)
        )


def _marked(messages: list[dict[str, Any]], mark: str) -> list[dict[str, Any]]:
    if not mark:
        return messages
    content = messages[0].get("content") or ""
    marked = [{"type": "text", "text": mark}, *content] if isinstance(content, list) else f"{mark}{content}"
    return [messages[0] | {"content": marked}, *messages[1:]]
