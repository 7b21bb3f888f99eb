"""Sends a load, closed or open, and keeps watch on whether the client itself kept up."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter, process_time

from seatrial.probes.junk import is_garbled
from seatrial.probes.reply import Reply, Response, read_reply
from seatrial.probes.stream import Client

MAX_IN_FLIGHT = 10_000
MANY_STREAMS = 8  # with fewer, the client has time to read each token as it comes
TICK_S = 0.02
LEAST_TOKENS_WITH_A_WORD = 8  # a shorter reply may well be only punctuation
SAMPLE_CHARS = 200


@dataclass
class Traffic:
    replies: list[Reply] = field(default_factory=list)
    send_lags_s: list[float] = field(default_factory=list)  # from when a request was due until it was written
    clock_lags_s: list[float] = field(default_factory=list)  # how late a timer fired: an arrival is noted as late
    most_in_flight: int = 0
    wall_s: float = 0  # from the first request written to the last byte read; at a rate, at least the span of arrivals
    cpu_share: float = 0
    garbled: int = 0  # replies
    sample: str = ""  # the start of one reply: a garbled one, if there is one
    short_wordless: int = 0  # of the garbled, those whose only fault is no word in a few tokens. `load` spares them


class Sender:
    def __init__(
        self, client: Client, payload: Callable[[], bytes], requests: int, forced_tokens: int | None = None
    ) -> None:
        """`forced_tokens` is each reply's length. It is 0 if they end by themselves, and None if it is not known."""
        self.client, self.payload, self.requests, self.forced_tokens = client, payload, requests, forced_tokens
        self.traffic = Traffic()
        self._unread: asyncio.Queue[Response] = asyncio.Queue()
        self._in_flight = self._begun = 0
        self._first_at, self._last_at = float("inf"), 0.0

    async def closed_loop(self, concurrency: int) -> Traffic:
        """Run `concurrency` users, each sending its next request when the last one ends."""

        async def user() -> None:
            due = perf_counter()
            while self._begun < self.requests:
                due = await self._send(self.payload(), due)

        return await self._watched(asyncio.gather(*(user() for _ in range(concurrency))))

    async def poisson(self, rate: float, rng: random.Random) -> Traffic:
        """Send requests at random times, however many are still open."""
        # Given their number, Poisson arrivals fall uniformly. So even a few offer exactly the asked rate.
        span_s = self.requests / rate
        return await self.on_schedule(sorted(rng.uniform(0, span_s) for _ in range(self.requests)), span_s)

    async def on_schedule(self, offsets_s: Sequence[float], span_s: float = 0) -> Traffic:
        """Send each request at its time from now, however many are still open."""

        async def arrivals() -> None:
            began, places = perf_counter(), asyncio.Semaphore(MAX_IN_FLIGHT)
            sending: set[asyncio.Task[float]] = set()
            for offset_s in offsets_s:
                due, payload = began + offset_s, self.payload()
                await places.acquire()
                await asyncio.sleep(due - perf_counter())
                task = asyncio.create_task(self._send(payload, due))
                sending.add(task)
                task.add_done_callback(sending.discard)
                task.add_done_callback(lambda _: places.release())
            await asyncio.gather(*sending)
            self._first_at, self._last_at = began, max(self._last_at, began + span_s)

        return await self._watched(arrivals())

    async def _send(self, payload: bytes, due: float) -> float:
        self._begun += 1
        self._in_flight += 1
        self.traffic.most_in_flight = max(self.traffic.most_in_flight, self._in_flight)
        forced_tokens = (self.forced_tokens or 0) if self._in_flight >= MANY_STREAMS else 0
        response, sent_at = await self.client.exchange(payload, forced_tokens=forced_tokens)
        self._in_flight -= 1
        self._unread.put_nowait(response)
        self.traffic.send_lags_s.append(max(sent_at - due, 0))
        self._first_at, self._last_at = min(self._first_at, sent_at), max(self._last_at, sent_at + response.ended_s)
        return sent_at + response.ended_s

    async def _watched(self, sending: Awaitable[object]) -> Traffic:
        began, cpu_s = perf_counter(), process_time()
        clock, reader = asyncio.create_task(self._watch_clock()), asyncio.create_task(self._read())
        await sending
        self.traffic.cpu_share = (process_time() - cpu_s) / (perf_counter() - began)
        self.traffic.wall_s = self._last_at - self._first_at
        clock.cancel()
        await reader
        return self.traffic

    async def _read(self) -> None:
        for _ in range(self.requests):
            reply = read_reply(await self._unread.get())
            text = reply.reasoning + reply.text
            is_junk = not reply.error and is_garbled(text, is_forced=self.forced_tokens != 0)
            is_short = (reply.completion_tokens or 0) < LEAST_TOKENS_WITH_A_WORD
            self.traffic.garbled += is_junk
            self.traffic.short_wordless += is_junk and is_short and not is_garbled(text, is_forced=False)
            self.traffic.sample = text[:SAMPLE_CHARS] if is_junk or not self.traffic.replies else self.traffic.sample
            reply.text = reply.reasoning = ""  # only the figures are kept, so that memory does not grow with the text
            self.traffic.replies.append(reply)
            await asyncio.sleep(0)  # one reply a turn: sockets are read in between

    async def _watch_clock(self) -> None:
        while True:
            due = perf_counter() + TICK_S
            await asyncio.sleep(TICK_S)
            self.traffic.clock_lags_s.append(max(perf_counter() - due, 0))
