"""The client for every timed request.

While a response arrives it only notes the time and keeps the bytes. They are parsed once it has ended, so that
parsing one stream does not delay the clock of another. Each request has a connection of its own, and its clock starts
when it is written: connecting and TLS are not the model's time.
"""

import asyncio
import json
import math
import resource
import ssl
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httptools
import uvloop

from seatrial.base.files import MIB
from seatrial.base.tunnel import reachable
from seatrial.client.access import key_for
from seatrial.client.api import BYTES_PER_TIMEOUT, CONNECT_TIMEOUT_S, TOKENS_PER_TIMEOUT, no_answer
from seatrial.probes.batched_reads import BatchedReads
from seatrial.probes.reply import Reply, Response, read_reply

DEFAULT_SILENCE_S = 4 * 3600
MAX_RESPONSE_BYTES = 256 * MIB
EVENT_END = b"\n\n\r\n"  # of a chunk that holds whole events. No response ends so
MAX_UNPARSED = 256  # reads
PING = ord(":")  # llama.cpp sends such comments while it has nothing to say, and also when it hangs
T = TypeVar("T")


def run(job: Coroutine[Any, Any, T]) -> T:
    """Run the job on a thread of its own. Inside uvloop, Ctrl-C would be taken for a cut connection."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 would cap the streams
    caller_waits: Future[None] = Future()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: None)  # starts the thread: the pool would not wait for one whose start was interrupted
        try:
            running = pool.submit(lambda: uvloop.run(_until_cancelled(job, caller_waits)))
            while not running.done():
                wait([running], timeout=0.2)  # Python sees a signal that came just before a wait only after it
            return running.result()
        finally:
            caller_waits.cancel()


async def _until_cancelled(job: Coroutine[Any, Any, T], caller_waits: Future[None]) -> T:
    task, waiting = asyncio.create_task(job), asyncio.wrap_future(caller_waits)
    waiting.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    finally:
        waiting.cancel()


class Client:
    """`silence_s` bounds the time without a byte. With `answer_timeout_s`, the time without a token is bounded too.

    That bound grows with all the work that this client has open, since a request may wait for the others.
    """

    def __init__(self, root: str, silence_s: float = DEFAULT_SILENCE_S, answer_timeout_s: float = math.inf) -> None:
        url = urlsplit(root)
        self.silence_s, self.answer_timeout_s = silence_s, answer_timeout_s
        self._open_work = 0  # in answer timeouts
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._root = root
        lines = [
            f"POST {quote(url.path, safe='/%')}/v1/chat/completions HTTP/1.1",
            f"Host: {url.netloc}",
            "Connection: close",
            "Accept-Encoding: identity",
            "Content-Type: application/json",
            *([f"Authorization: Bearer {key}"] if (key := key_for(root)) else []),
        ]
        self._head = "\r\n".join(lines).encode()

    def chat(self, body: dict[str, Any]) -> Reply:
        unseen_tokens = 0 if body.get("stream") else body.get("max_tokens") or 0
        return read_reply(run(self.exchange(encode(body), unseen_tokens))[0])

    async def exchange(self, payload: bytes, unseen_tokens: int = 0, forced_tokens: int = 0) -> tuple[Response, float]:
        """Send a request. Return the response, which holds any failure, and the `perf_counter` at which it was sent.

        With `forced_tokens`, the reply's length, its middle is read in batches.
        """
        loop = asyncio.get_running_loop()
        exchange = _Exchange(b"%s\r\nContent-Length: %d\r\n\r\n" % (self._head, len(payload)), payload, forced_tokens)
        try:
            url = urlsplit(reachable(self._root))
            address = (url.hostname or "", url.port or (443 if self._tls else 80))
            connecting = loop.create_connection(lambda: exchange, *address, ssl=self._tls)
            transport, _ = await asyncio.wait_for(connecting, 6 * CONNECT_TIMEOUT_S)
        except (OSError, asyncio.TimeoutError) as error:
            return Response(broken=f"cannot connect: {error or 'timed out'}"), perf_counter()
        work = 1 + len(payload) // BYTES_PER_TIMEOUT + unseen_tokens // TOKENS_PER_TIMEOUT
        self._open_work += work
        timeout_s = 0.0
        try:
            while not exchange.ended.done():
                exchange.parse()
                timeout_s, now = max(timeout_s, self.answer_timeout_s * self._open_work), perf_counter()
                byte_due_s, token_due_s = exchange.heard_at + self.silence_s - now, exchange.data_at + timeout_s - now
                if byte_due_s <= 0:
                    exchange.end(f"the server was silent for {self.silence_s:g} s")
                elif token_due_s <= 0:
                    exchange.end(no_answer(timeout_s))
                await asyncio.wait([exchange.ended], timeout=min(byte_due_s, token_due_s))
        finally:
            self._open_work -= work
            transport.abort()  # when interrupted, this is what cancels the request on the server
        return exchange.response, exchange.sent_at


def encode(body: dict[str, Any]) -> bytes:
    usage = {"stream_options": {"include_usage": True}} if body.get("stream") else {}
    return json.dumps(body | usage).encode()


class _Exchange(asyncio.Protocol):
    """One request and its response. The `on_` methods are called by httptools."""

    def __init__(self, head: bytes, payload: bytes, forced_tokens: int = 0) -> None:
        self._forced_tokens, self._will_close = forced_tokens, False
        self._batches: BatchedReads | None = None
        self.response = Response()
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.sent_at = self.heard_at = self.data_at = perf_counter()
        self._request = [head, payload]
        self._parser: Any = httptools.HttpResponseParser(self)
        self._is_framed = self._is_chunked = False
        self._unparsed: list[bytes] = []  # reads
        self._unparsed_at: list[float] = []
        self._size = 0

    def connection_made(self, transport: Any) -> None:
        self.sent_at = self.heard_at = self.data_at = perf_counter()
        if self._forced_tokens:
            self._batches = BatchedReads(transport.get_extra_info("socket"), self._forced_tokens)
        transport.writelines(self._request)
        self._request = []

    def data_received(self, data: bytes) -> None:
        self._unparsed_at.append(perf_counter())
        self._unparsed.append(data)
        if not (self._is_chunked and data.endswith(EVENT_END) and len(self._unparsed) < MAX_UNPARSED):
            self.parse()
        if self._batches and self._will_close and not self._batches.on_read(data):
            self._batches = None

    def parse(self) -> None:
        """Parse the reads that have waited. That is much cheaper in a batch than after each token."""
        reads = zip(self._unparsed_at, self._unparsed, strict=True)
        self._unparsed_at, self._unparsed = [], []
        for self.heard_at, data in reads:
            self._size += len(data)
            if self._size > MAX_RESPONSE_BYTES:
                self.end(f"the response is over the limit of {MAX_RESPONSE_BYTES // MIB} MiB")
            if self._parser is not None:
                try:
                    self._parser.feed_data(data)
                except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                    self.end("the response is not valid HTTP")

    def connection_lost(self, error: Exception | None) -> None:
        self.parse()
        self.heard_at = perf_counter()
        ends_by_closing = self.response.status and not self._is_framed and error is None
        self.end(None if ends_by_closing else f"the connection was cut{f' ({error})' if error else ''}")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._is_framed, self._is_chunked = True, b"chunked" in value.lower()
        elif name == b"connection":
            self._will_close = value.strip().lower() == b"close"
        elif name == b"content-type":
            self.response.is_stream = b"event-stream" in value.lower()

    def on_headers_complete(self) -> None:
        self.response.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.response.chunks.append(body)
        self.response.times.append(self.heard_at - self.sent_at)
        if body[0] != PING or b"data:" in body:
            self.data_at = self.heard_at

    def on_message_complete(self) -> None:
        if (self.response.status or 0) >= 200:
            self.end(None)

    def end(self, broken: str | None) -> None:
        if not self.ended.done():
            self.response.broken, self.response.ended_s = broken, self.heard_at - self.sent_at
            self._parser = None  # it points back here, and the cycle would hold the bytes until a collection
            self.ended.set_result(None)
