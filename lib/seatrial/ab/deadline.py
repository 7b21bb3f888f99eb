"""The time limit of an A/B or a search, which holds however long a request takes."""

from __future__ import annotations

import signal
import threading
import time


class Deadline:
    """When the time is up it interrupts the main thread, as Ctrl-C would: one prefill can outlast any plan."""

    def __init__(self, allowed_s: float) -> None:
        self.has_struck = False
        self._allowed_s, self._began = allowed_s, time.monotonic()
        self._held_back_s = 0.0
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Deadline:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()  # so that no interrupt can come after this

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return self._allowed_s - self._held_back_s - self.spent_s

    def hold_back(self, seconds: float) -> None:
        self.__exit__()
        self._held_back_s = seconds
        self._timer = threading.Timer(max(self.left_s, 0), self._strike)
        self._timer.daemon = True
        self._timer.start()

    def _strike(self) -> None:
        self.has_struck = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
