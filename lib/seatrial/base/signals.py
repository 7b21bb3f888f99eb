"""Signal handling: one Ctrl-C ends the work, and no signal interrupts the restore that follows."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

RESEND_AFTER_S = 0.1  # by when the finalizer that swallowed an interrupt has returned


class Signals:
    """The first SIGINT or SIGTERM raises KeyboardInterrupt. Later ones, and a closed terminal, stop nothing."""

    def __init__(self) -> None:
        self.are_held = False
        self._before: dict[int, Any] = {}
        self._must_hold = False
        self._resend: threading.Timer | None = None

    def __enter__(self) -> Signals:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                self._before[number] = signal.signal(number, self._handle)  # lanes would inherit SIG_IGN
            self._hook_before, sys.unraisablehook = sys.unraisablehook, self._resend_if_swallowed
        return self

    def __exit__(self, *_: object) -> None:
        if self._resend:
            self._resend.cancel()
            self._resend.join()
        if self._before:
            sys.unraisablehook = self._hook_before
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        """Ignore every signal from here on."""
        self.are_held = self._must_hold = True

    def listen_again(self) -> None:
        """Take the next signal too, after a time limit of the run's own has used the first."""
        self.are_held = self._must_hold

    def _handle(self, number: int, _: object) -> None:
        if number != signal.SIGHUP and not self.are_held:
            self.are_held = True
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nThe run ends as soon as the box is in order.\n")

    def _resend_if_swallowed(self, swallowed: sys.UnraisableHookArgs) -> None:
        """Python drops an exception that is raised inside a finalizer, and a signal can arrive during one."""
        if not isinstance(swallowed.exc_value, KeyboardInterrupt):
            self._hook_before(swallowed)
        elif not self._must_hold:
            main_thread = threading.main_thread().ident
            self._resend = threading.Timer(RESEND_AFTER_S, signal.pthread_kill, (main_thread, signal.SIGTERM))
            self._resend.start()
            self.are_held = False
