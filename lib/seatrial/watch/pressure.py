"""Whether the box is short of memory or too hot, by the shape's `[limits]`."""

import time

import psutil

from seatrial.base.files import MIB
from seatrial.box import sensors
from seatrial.box.notify import Announcer
from seatrial.spec.release import Release

TEMPERATURE_EVERY_S = 15  # reading it may start a program
CALM_S = 30  # within the limit, before that is announced. So a figure that hovers at it makes one event
ALWAYS_ON = "Idle lanes on demand are put to sleep. Lanes that are always on stay."


class Pressure:
    def __init__(self, announcer: Announcer) -> None:
        self._announcer = announcer
        self._last_past: dict[str, float] = {}  # by kind, while it is announced: when it was last past its limit
        self._temp_c: float | None = None
        self._read_at = -float("inf")

    def check(self, release: Release) -> str | None:
        """Announce what has changed, and return why idle lanes should sleep now."""
        limits, now, causes = release.shape.limits, time.monotonic(), []
        if limits.min_available_mib is not None:
            available_mib = psutil.virtual_memory().available // MIB
            figures = f"{available_mib} MiB are available, and the minimum is {limits.min_available_mib:g}."
            if self._is_past("memory", available_mib < limits.min_available_mib, figures):
                causes.append("memory is short")
        if limits.max_temp_c is not None:
            if now - self._read_at >= TEMPERATURE_EVERY_S:
                self._temp_c, self._read_at = sensors.read_once(release.board).temp_c, now
            if self._temp_c is not None:
                figures = f"The box is at {self._temp_c:g} C, and the limit is {limits.max_temp_c:g}."
                if self._is_past("temperature", self._temp_c > limits.max_temp_c, figures):
                    causes.append("the box is too hot")
        return " and ".join(causes) or None

    def _is_past(self, what: str, is_past: bool, figures: str) -> bool:
        now = time.monotonic()
        if is_past:
            if what not in self._last_past:
                self._announcer.warn(f"{what}_limit", None, f"{figures} {ALWAYS_ON}")
            self._last_past[what] = now
        elif now - self._last_past.get(what, now) >= CALM_S:
            del self._last_past[what]
            self._announcer.info(f"{what}_ok", None, figures)
        return is_past
