"""Connections to lanes: sending a request, and passing its reply on as httptools parses it."""

from __future__ import annotations

import asyncio
import functools
import ssl
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

import httptools

from .endpoints import NOT_RELAYED, SOCKET_URL
from .errors import RETRY_AFTER_S
from .exchange import Headers, encode_head

CONNECT_TIMEOUT_S = 10
KEEP_S = 2  # both engines close a connection after five idle seconds, so let go of it well before
SILENCE_CHECKS = 20  # in each read timeout, which spares reading the clock for each token
BodySource = Callable[[], tuple[int, Iterable[bytes]]]  # gives a body's size and its pieces, anew for each try


class Receiver(Protocol):
    source: asyncio.ReadTransport | None

    def start(self, status: int, headers: Headers, length: int | None) -> None: ...

    def write(self, data: bytes) -> None: ...


@dataclass(frozen=True)
class LaneRequest:
    method: str
    path: str
    silence_s: float
    headers: Iterable[tuple[str, str]] = ()
    body: BodySource | None = None
    can_wait: Callable[[], bool] = bool  # asked if the lane answers 503: True keeps that from the receiver


class LaneSilent(OSError):
    pass


class LaneUnreachable(ConnectionError):
    """No connection was made."""


class LaneNotReady(ConnectionError):
    pass


class LaneConnection(asyncio.Protocol):
    """The `on_` methods are called by httptools."""

    transport: asyncio.Transport
    _ended: asyncio.Future[OSError | None]

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._can_send = asyncio.Event()
        self._can_send.set()
        self.expiry: asyncio.TimerHandle | None = None

    async def exchange(self, head: bytes, body: Iterable[bytes], receiver: Receiver, request: LaneRequest) -> None:
        self._can_wait, silence_s = request.can_wait, request.silence_s
        self._receiver, self._ended = receiver, asyncio.get_running_loop().create_future()
        self._headers = Headers()
        self._is_heard = self.has_answered = self.is_reusable = self._is_whole = self._ends_by_closing = False
        receiver.source = self.transport
        try:
            is_sent = await self._send(head, body, silence_s)
            silent_checks = 0
            while not self._ended.done():
                if silent_checks == SILENCE_CHECKS:
                    raise LaneSilent
                await asyncio.wait([self._ended], timeout=silence_s / SILENCE_CHECKS)
                silent_checks, self._is_heard = 0 if self._is_heard else silent_checks + 1, False
        finally:
            self._receiver = receiver.source = None
        if error := self._ended.result():
            raise error
        self.is_reusable &= is_sent

    async def _send(self, head: bytes, body: Iterable[bytes], silence_s: float) -> bool:
        """Send the request as fast as the lane takes it. Return False if the lane answered or closed first."""
        if self.transport.is_closing():
            raise ConnectionResetError("the lane closed the connection")
        for piece in body:
            self.transport.write(head + piece)
            head = b""
            if not self._can_send.is_set():
                try:
                    await asyncio.wait_for(self._can_send.wait(), silence_s)
                except asyncio.TimeoutError:
                    raise LaneSilent from None
            if self._ended.done() or self.transport.is_closing():
                return False
        self.transport.write(head)
        return True

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        del self._parser  # it points back here, and the cycle would wait for a collection
        if self._receiver:
            is_whole = self._ends_by_closing and error is None
            self._end(None if is_whole else ConnectionResetError("the lane closed the connection"))

    def pause_writing(self) -> None:
        self._can_send.clear()

    def resume_writing(self) -> None:
        self._can_send.set()

    def data_received(self, data: bytes) -> None:
        """Pass on what came. This runs for every token of every stream, so keep it short."""
        if (receiver := self._receiver) is None:  # nothing was asked
            self.transport.abort()
            return
        self._is_heard = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            cause = error.__context__
            self._end(cause if isinstance(cause, LaneNotReady) else ConnectionError("its reply is not valid HTTP"))
            return
        if pieces := self._pieces:
            receiver.write(b"".join(pieces))
            pieces.clear()
        if self._is_whole:
            self._end(None)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.decode("latin-1"), value.decode("latin-1")))

    def on_headers_complete(self) -> None:
        headers, self._headers, status = self._headers, [], self._parser.get_status_code()
        self.has_answered = True
        if status < 200 or self._receiver is None:
            return
        if status == 503 and self._can_wait():
            raise LaneNotReady("it answered 503")
        named = {name.lower(): value for name, value in headers}
        length = int(named["content-length"]) if "content-length" in named else None
        self._ends_by_closing = length is None and "transfer-encoding" not in named
        relayed = [(name, value) for name, value in headers if _is_relayed_to_client(name.lower())]
        if status == 503 and "retry-after" not in named:  # llama.cpp, while it loads
            relayed.append(("Retry-After", str(RETRY_AFTER_S)))
        self._receiver.start(status, relayed, length)

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._is_whole, self.is_reusable = True, self._parser.should_keep_alive()

    def _end(self, error: OSError | None) -> None:
        if self._receiver:
            self._receiver.source = None
        self._receiver = None
        self._ended.set_result(error)
        self._can_send.set()


class LanePool:
    """Connections are kept for a moment, and names are looked up anew: a container's old address may be another's."""

    def __init__(self) -> None:
        self._idle: defaultdict[str, list[LaneConnection]] = defaultdict(list)

    async def send(self, url: str, request: LaneRequest, receiver: Receiver) -> None:
        """Raise OSError unless the receiver got a whole reply."""
        if self._idle[url]:
            kept = self._idle[url].pop()
            if kept.expiry:
                kept.expiry.cancel()
            try:
                return await self._exchange(kept, url, request, receiver)
            except ConnectionError:
                if kept.has_answered:  # else the lane had closed the kept connection
                    raise
        return await self._exchange(await _connect(url), url, request, receiver)

    async def _exchange(self, connection: LaneConnection, url: str, request: LaneRequest, receiver: Receiver) -> None:
        address = urlsplit("http://localhost" if url.startswith(SOCKET_URL) else url)
        size, body = request.body() if request.body else (None, ())
        headers = [("Host", address.netloc), *(pair for pair in request.headers if pair[0].lower() not in NOT_RELAYED)]
        headers += [] if size is None else [("Content-Length", str(size))]
        head = encode_head(f"{request.method} {address.path.rstrip('/')}{request.path} HTTP/1.1", headers)
        try:
            await connection.exchange(head, body, receiver, request)
        except BaseException:
            connection.transport.abort()
            raise
        if connection.is_reusable and not connection.transport.is_closing():
            connection.transport.resume_reading()
            connection.expiry = asyncio.get_running_loop().call_later(KEEP_S, self._drop, url, connection)
            self._idle[url].append(connection)
        else:
            connection.transport.abort()

    def _drop(self, url: str, connection: LaneConnection) -> None:
        self._idle[url].remove(connection)
        connection.transport.close()


async def _connect(url: str) -> LaneConnection:
    address = urlsplit(url)
    tls = _tls() if address.scheme == "https" else None
    host, port = address.hostname or "", address.port or (443 if tls else 80)
    if url.startswith(SOCKET_URL):
        connecting = asyncio.get_running_loop().create_unix_connection(LaneConnection, address.path)
    else:
        connecting = asyncio.get_running_loop().create_connection(LaneConnection, host, port, ssl=tls)
    try:
        return (await asyncio.wait_for(connecting, CONNECT_TIMEOUT_S))[1]
    except asyncio.TimeoutError:
        raise LaneUnreachable(f"no connection within {CONNECT_TIMEOUT_S} s") from None
    except OSError as error:
        raise LaneUnreachable(str(error)) from None


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _is_relayed_to_client(name: str) -> bool:
    """Both engines let any origin in, so their CORS headers would undo `cors_origins`."""
    return name == "content-encoding" or not (name in NOT_RELAYED or name.startswith("access-control-"))
