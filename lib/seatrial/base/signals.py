"""Signal handling: one Ctrl-C ends the work, and no signal interrupts the restore that follows."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress
from typing import Any


class Signals:
    """The first SIGINT or SIGTERM raises KeyboardInterrupt. Later ones, and a closed terminal, stop nothing."""

    def __init__(self) -> None:
        self.are_held = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                self._before[number] = signal.signal(number, self._handle)  # lanes would inherit SIG_IGN
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        """Ignore every signal from here on."""
        self.are_held = True

    def _handle(self, number: int, _: object) -> None:
        if number != signal.SIGHUP and not self.are_held:
            self.are_held = True
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nThe run ends as soon as the box is in order.\n")
