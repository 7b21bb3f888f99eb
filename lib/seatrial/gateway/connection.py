"""A client's connection: httptools parses its requests, and they are answered one at a time."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from typing import Any, Protocol
from urllib.parse import parse_qsl, unquote

import httptools

from .body import RequestBody
from .endpoints import split_replica, with_version
from .errors import HttpError, try_again
from .exchange import Exchange, Headers, encode_head

MAX_HEAD_BYTES = 2**16
IDLE_S = 3600  # longer than any client keeps a connection, so that none is closed under a request
LINGER_S = 10  # for a client to finish sending a body that was refused, and then read why


class Handler(Protocol):
    connections: set[ClientConnection]

    def inspect(self, exchange: Exchange) -> None:
        """Raise HttpError for a request that is refused by its head alone."""

    async def answer(self, exchange: Exchange) -> None: ...


class ClientConnection(asyncio.Protocol):
    """The `on_` methods are called by httptools."""

    transport: asyncio.Transport

    def __init__(self, handler: Handler) -> None:
        self._handler, self._parser = handler, httptools.HttpRequestParser(self)
        self._url, self._headers, self._head_bytes = b"", Headers(), 0
        self._reading: Exchange | None = None  # its head has come, and its body is coming
        self._queue: deque[Exchange] = deque()  # the first is being answered
        self._task: asyncio.Task[None] | None = None
        self._is_discarding = self._is_slow = False
        self._active_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def close_if_idle(self) -> None:
        if not self._queue and time.monotonic() - self._active_at > IDLE_S:
            self.transport.abort()

    def cut(self) -> None:
        if self._queue:
            self._queue[0].fail(try_again("gateway_stopping", "The gateway is stopping."))
        self.transport.close()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._handler.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._handler.connections.discard(self)
        if self._task:
            self._task.cancel()  # which closes the lane's connection, and so cancels the request there
        for exchange in filter(None, (self._reading, *self._queue)):
            exchange.close()
        del self._parser  # it points back here, and the cycle would wait for a collection

    def pause_writing(self) -> None:
        self._is_slow = True
        if self._queue and (source := self._queue[0].source):
            source.pause_reading()

    def resume_writing(self) -> None:
        self._is_slow = False
        if self._queue and (source := self._queue[0].source):
            source.resume_reading()
        self._read_on()

    def data_received(self, data: bytes) -> None:
        if self._is_discarding:
            return
        self._active_at = time.monotonic()
        self._head_bytes += len(data)  # since the last piece of a body: the parser also keeps a trailer whole
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(HttpError(400, "invalid_request", f"The request is not valid HTTP: {error}."))
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(_head_too_large())
        elif self._reading and self._reading.error:
            self._refuse(self._reading.error)
        if len(self._queue) > 1 or self._is_slow:  # a client that sends ahead waits for its answers
            self.transport.pause_reading()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._reading is None:  # else it is a trailer
            self._headers.append((name.decode("latin-1"), value.decode("latin-1")))

    def on_headers_complete(self) -> None:
        self._head_bytes, parser = 0, self._parser
        if parser.should_upgrade():
            return
        url = httptools.parse_url(self._url)
        replica, path = split_replica(unquote(url.path or b"/"))
        exchange = self._reading = Exchange(self.transport, parser.get_method().decode(), with_version(path))
        exchange.only_replica = replica
        exchange.query = dict(parse_qsl(url.query.decode("latin-1"))) if url.query else {}
        exchange.headers, exchange.header = self._headers, {name.lower(): value for name, value in self._headers}
        exchange.is_http_10, exchange.keep_alive = parser.get_http_version() != "1.1", parser.should_keep_alive()
        self._url, self._headers, header = b"", [], exchange.header
        try:
            if sum(len(name) + len(value) for name, value in exchange.headers) > MAX_HEAD_BYTES:
                raise _head_too_large()
            self._handler.inspect(exchange)
            if header.get("transfer-encoding", "chunked").strip().lower() != "chunked":
                raise HttpError(501, "unsupported_encoding", "The only Transfer-Encoding that is supported is chunked.")
            exchange.body = RequestBody(header.get("content-encoding", ""), int(header.get("content-length", 0)))
        except HttpError as error:
            exchange.error = error
        if header.get("expect", "").lower() == "100-continue" and not (exchange.error or self._queue):
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        self._head_bytes = 0
        if (exchange := self._reading) and not exchange.error:
            try:
                exchange.body.write(data)
            except HttpError as error:
                exchange.error = error

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if exchange := self._reading:
            self._enqueue(exchange)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Go on in HTTP/1.1. Java's client offers HTTP/2 with each request, and the parser then skips the body."""
        method, version = self._parser.get_method().decode(), self._parser.get_http_version()
        headers = [(name, value) for name, value in self._headers if name.lower() != "upgrade"]
        if len(headers) == len(self._headers):
            self._refuse(HttpError(405, "no_route", f"{method} is not supported."))
            return
        head = encode_head(f"{method} {self._url.decode('latin-1')} HTTP/{version}", headers)
        self._url, self._headers, self._parser = b"", [], httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _refuse(self, error: HttpError) -> None:
        """Answer a request that has not arrived whole, and end the connection."""
        if not self._is_discarding:
            exchange = self._reading or Exchange(self.transport)
            exchange.error, exchange.keep_alive, self._is_discarding = exchange.error or error, False, True
            self._enqueue(exchange)

    def _enqueue(self, exchange: Exchange) -> None:
        self._reading = None
        self._queue.append(exchange)
        if self._task is None:
            self._task = asyncio.ensure_future(self._answer_all())

    async def _answer_all(self) -> None:
        while self._queue and not self.transport.is_closing():
            exchange = self._queue[0]
            await self._handler.answer(exchange)
            self._queue.popleft().close()
            if not exchange.keep_alive:
                await self._close()
        self._task, self._active_at = None, time.monotonic()
        self._read_on()

    async def _close(self) -> None:
        if self._is_discarding and not self.transport.is_closing():
            self.transport.resume_reading()
            self.transport.write_eof()
            await asyncio.sleep(LINGER_S)
        self.transport.close()

    def _read_on(self) -> None:
        if not (len(self._queue) > 1 or self._is_slow or self.transport.is_closing()):
            self.transport.resume_reading()


def _head_too_large() -> HttpError:
    return HttpError(431, "headers_too_large", f"The limit for a request's headers is {MAX_HEAD_BYTES // 1024} KiB.")
