"""Reading the middle of a long stream a few events at a time. Only its first and last token are timed."""

import re
import socket
from contextlib import suppress
from typing import Any

EVENTS_IN_A_READ = 8
MAX_READ_BYTES = 8192
LAST_EVENTS = 3 * EVENTS_IN_A_READ  # these are read as they come again
FIRST_ANSWER = re.compile(rb'"content": ?"[^"]')


class BatchedReads:
    """Raises the socket's low-water mark after the first token of the answer, and lowers it before the last.

    A reply may end sooner than its events suggest, as under speculative decoding. Then only the server's closing of
    the connection wakes the reader, so this is for a response that has promised to close it.
    """

    def __init__(self, connection: Any, forced_tokens: int) -> None:
        self._connection, self._events_left, self._is_raised = connection, forced_tokens, False

    def on_read(self, data: bytes) -> bool:
        """Take note of a read. Return False once there is no more to do."""
        events = data.count(b"data:")
        self._events_left -= events
        if self._events_left <= LAST_EVENTS:
            self._wake_at(1)
            return False
        if not self._is_raised and events and FIRST_ANSWER.search(data):
            self._is_raised = True
            event_bytes = len(data) - data.rfind(b"data:")
            self._wake_at(min(event_bytes * EVENTS_IN_A_READ, MAX_READ_BYTES))
        return True

    def _wake_at(self, size: int) -> None:
        with suppress(OSError):  # it is closed already
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
