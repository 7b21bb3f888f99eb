"""A request's body: decoded, kept in memory or on disk, and searched for its `model` as it arrives."""

import json
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .errors import HttpError

MAX_BODY_BYTES = 64 * 2**20
IN_MEMORY_BYTES = 2**16  # a larger body waits on disk: the box may have little memory to spare
MAX_NAME_BYTES = 1024
COMPRESSED = ("gzip", "x-gzip", "deflate")
GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class ModelFinder:
    """Finds the top-level "model" of a JSON object as it streams past, without holding or parsing the rest."""

    def __init__(self) -> None:
        self.found: bytes | None = None
        self.found_at = 0  # the offset of its first byte
        self._depth = self._offset = 0
        self._in_string = False
        self._carry = self._string = self._last_string = self._gap = b""

    def feed(self, chunk: bytes) -> None:
        if self.found is not None:
            return
        text = self._carry + chunk
        # Once no quote is escaped, the pieces between quotes are in turn outside a string and inside one.
        masked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._carry, at = b"\\" if masked.endswith(b"\\") else b"", -1
        for piece in masked.removesuffix(self._carry).split(b'"'):
            if at >= 0:
                self._quote(self._offset + at)
                if self.found is not None:
                    return
            at += 1
            if self._in_string:
                self._string += text[at : at + min(len(piece), MAX_NAME_BYTES - len(self._string))]
            else:
                self._depth += piece.count(b"{") + piece.count(b"[") - piece.count(b"}") - piece.count(b"]")
                self._gap = (self._gap + piece.strip())[:2]
            at += len(piece)
        self._offset += at

    def model(self) -> str | None:
        try:
            return None if self.found is None else str(json.loads(b'"%s"' % self.found))
        except ValueError:
            raise HttpError(400, "invalid_model", "`model` is not a valid name.") from None

    def _quote(self, offset: int) -> None:
        if self._in_string:
            if self._depth == 1 and self._last_string == b"model" and self._gap == b":":
                self.found, self.found_at = self._string, offset - len(self._string)
            self._last_string, self._string, self._gap = self._string, b"", b""
        self._in_string = not self._in_string


class RequestBody:
    def __init__(self, encoding: str = "", declared_bytes: int = 0) -> None:
        encoding = encoding.strip().lower()
        if encoding not in ("", "identity", *COMPRESSED):
            message = f"Content-Encoding {encoding!r:.40} is not supported. Send the body as it is, or in gzip."
            raise HttpError(415, "unsupported_encoding", message, Accept_Encoding="gzip, deflate")
        _require_size(declared_bytes)
        self.size, self.finder = 0, ModelFinder()
        self._inflater = zlib.decompressobj(GZIP_OR_ZLIB) if encoding in COMPRESSED else None
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        if self._inflater is None:
            self._keep(data)
            return
        try:
            while piece := self._inflater.decompress(data, IN_MEMORY_BYTES):
                self._keep(piece)
                data = self._inflater.unconsumed_tail
        except zlib.error:
            raise _not_as_declared() from None
        if self._inflater.unused_data:
            raise _not_as_declared()

    def finish(self) -> None:
        if self._inflater and not self._inflater.eof:
            raise _not_as_declared()
        with _room_on_disk():
            self._file.flush()

    def move_to_disk(self) -> None:
        with _room_on_disk():
            self._file.rollover()
            self._file.flush()

    def read(self, model: str | None = None) -> tuple[int, Iterator[bytes]]:
        """Return the body's size and its pieces. With `model`, that name stands in place of the client's."""
        if model is None or self.finder.found is None:
            return self.size, self._pieces(0, self.size)
        name, start = json.dumps(model).encode()[1:-1], self.finder.found_at
        end = start + len(self.finder.found)
        parts = (self._pieces(0, start), [name], self._pieces(end, self.size))
        return self.size - (end - start) + len(name), (piece for part in parts for piece in part)

    def start(self, size: int) -> bytes:
        return b"".join(self._pieces(0, min(size, self.size)))

    def close(self) -> None:
        with suppress(OSError):  # it would write what a full disk had refused
            self._file.close()

    def _keep(self, data: bytes) -> None:
        self.size += len(data)
        _require_size(self.size)
        with _room_on_disk():
            self._file.write(data)
        self.finder.feed(data)

    def _pieces(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, IN_MEMORY_BYTES):
            self._file.seek(offset)
            yield self._file.read(min(IN_MEMORY_BYTES, end - offset))


def _require_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, "body_too_large", f"The limit is {MAX_BODY_BYTES // 2**20} MiB.")


def _not_as_declared() -> HttpError:
    return HttpError(400, "invalid_body", "The body is not what its Content-Encoding says.")


@contextmanager
def _room_on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"The gateway cannot keep the request's body in its TMPDIR: {error.strerror}."
        raise HttpError(507, "no_room_for_body", message) from None
