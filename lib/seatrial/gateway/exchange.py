"""One request of a client, and the writing of its reply."""

from __future__ import annotations

import asyncio
import json
import socket
import struct
import time
from collections import deque
from collections.abc import Iterable
from http.client import responses
from typing import Any

from .body import RequestBody
from .conversation import NO_CONVERSATION
from .errors import HttpError
from .usage import EDGE_BYTES, LAST_PIECES

Headers = list[tuple[str, str]]
RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def encode_head(first_line: str, headers: Iterable[tuple[str, str]]) -> bytes:
    return "\r\n".join([first_line, *(f"{name}: {value}" for name, value in headers), "", ""]).encode("latin-1")


class Exchange:
    body: RequestBody

    def __init__(self, transport: asyncio.Transport, method: str = "", path: str = "") -> None:
        self.method, self.path, self.query = method, path, dict[str, str]()
        self.headers: Headers = []
        self.header: dict[str, str] = {}  # by lower-case name
        self.is_http_10 = self.keep_alive = False
        self.arrived = time.monotonic()
        self.only_replica = 0  # the number of the one replica that may answer, if its path names one
        # What the gateway has found out:
        self.key = self.lane = self.instance = ""
        self.route = ""  # the lane's name, or that of the replica which has the request
        self.conversation = NO_CONVERSATION
        self.error: HttpError | None = None
        self.waited_s = 0.0
        # The reply:
        self.status = 0
        self.added_headers: Headers = []
        self.first_byte_at: float | None = None
        self.first_bytes, self.last_pieces = b"", deque[bytes](maxlen=LAST_PIECES)  # where its usage may be
        self.source: asyncio.ReadTransport | None = None  # the lane's connection, which a slow client pauses
        self._transport = transport
        self._is_chunked = self.is_event_stream = self._is_muted = False

    def start(self, status: int, headers: Headers, length: int | None) -> None:
        self.status, headers = status, [*headers, *self.added_headers]
        self.is_event_stream = any("event-stream" in value for name, value in headers if name.lower() == "content-type")
        if length is not None:
            headers.append(("Content-Length", str(length)))
        elif self.is_http_10:
            self.keep_alive = False  # its end is the connection's
        elif status not in (204, 304):
            headers.append(("Transfer-Encoding", "chunked"))
            self._is_chunked = True
        if self.is_http_10 or not self.keep_alive:
            headers.append(("Connection", "keep-alive" if self.keep_alive else "close"))
        self._send(encode_head(f"HTTP/1.1 {status} {responses.get(status, 'Status')}", headers))
        self._is_muted = self.method == "HEAD"

    def write(self, data: bytes) -> None:
        """Send a piece of the reply's body. This runs for every token of every stream, so it calls no other Python."""
        if len(self.first_bytes) < EDGE_BYTES:
            self.first_byte_at = self.first_byte_at or time.monotonic()
            self.first_bytes += data[:EDGE_BYTES]
        self.last_pieces.append(data[-EDGE_BYTES:])
        if not (self._is_muted or self._transport.is_closing()):
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)

    def end(self) -> None:
        if self._is_chunked:
            self._send(b"0\r\n\r\n")

    def reply(self, status: int, content_type: str, body: bytes, headers: Iterable[tuple[str, str]] = ()) -> None:
        self.start(status, [("Content-Type", content_type), *headers], len(body))
        self._send(body)

    def reply_json(self, value: Any, status: int = 200, headers: Iterable[tuple[str, str]] = ()) -> None:
        self.reply(status, "application/json; charset=utf-8", json.dumps(value).encode(), headers)

    def fail(self, error: HttpError) -> None:
        """Answer with the error. If the reply has begun, cut it so that it cannot pass for a whole one."""
        self.error = error
        if not self.status:
            self.reply_json(error.as_json(), error.status, error.headers.items())
            return
        # HTTP/1.1 shows a cut by the missing last chunk. HTTP/1.0 has none, so it gets a reset. A proxy between may
        # turn that into a plain close, so a stream gets an error event as well.
        if self.is_http_10 and not self._transport.is_closing():
            if self.is_event_stream:
                self._send(b"\n\nevent: error\ndata: %b\n\n" % json.dumps(error.as_json()).encode())
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        self._transport.close()

    def close(self) -> None:
        if hasattr(self, "body"):
            self.body.close()

    def _send(self, data: bytes) -> None:
        if not (self._is_muted or self._transport.is_closing()):
            self._transport.write(data)
