"""Watches the box in the background through a run: the lowest free memory, the highest temperature, and power."""

from __future__ import annotations

import itertools
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from seatrial.base import runner
from seatrial.base.files import MIB, utc_now
from seatrial.box import sensors
from seatrial.spec.board import Board

INTERVAL_S = 1.0
MAX_POINTS = 512
VMSTAT = Path("/proc/vmstat")

Point = tuple[float, int, float | None, float | None]  # seconds into the run, available MiB, degrees C, watts


@dataclass
class Samples:
    source: str
    started: str = field(default_factory=utc_now)
    min_available_mib: int | None = None
    max_temp_c: float | None = None
    max_power_w: float | None = None
    timeline: list[Point] = field(default_factory=list)

    def __str__(self) -> str:
        figures = (
            (self.min_available_mib, "MiB available at the lowest point"),
            (self.max_temp_c, "C at the hottest"),
            (self.max_power_w, "W at the peak"),
        )
        shown = ", ".join(f"{value:g} {unit}" for value, unit in figures if value is not None)
        return f"during the run: {shown} (from {'the kernel' if self.source == 'os' else self.source})"


class Sampler:
    def __init__(self, board: Board) -> None:
        self.samples = Samples(source=sensors.best_source(board))
        self.oom_kills_before = oom_kills()
        self._began, self._count, self._stride = time.monotonic(), 0, 1
        self._tegrastats = sensors.Reading()
        self._done, self._lock = threading.Event(), threading.Lock()

    def __enter__(self) -> Sampler:
        self.sample()
        for job in (self._keep_sampling, self._follow_tegrastats):
            threading.Thread(target=job, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def sample(self) -> None:
        available_mib = psutil.virtual_memory().available // MIB
        now = sensors.read(self.samples.source, self._tegrastats)
        self._add((round(time.monotonic() - self._began, 1), available_mib, now.temp_c, now.power_w))

    def _add(self, point: Point) -> None:
        with self._lock:
            samples, timeline = self.samples, self.samples.timeline
            so_far = (
                0,
                point[1] if samples.min_available_mib is None else samples.min_available_mib,
                samples.max_temp_c,
                samples.max_power_w,
            )
            _, samples.min_available_mib, samples.max_temp_c, samples.max_power_w = _worse(so_far, point)
            # A long run keeps fewer points, each the worst of its stretch, so that no peak is lost.
            if self._count % self._stride:
                timeline[-1] = _worse(timeline[-1], point)
            else:
                if len(timeline) == MAX_POINTS:
                    timeline[:] = map(_worse, timeline[::2], timeline[1::2])
                    self._stride *= 2
                timeline.append(point)
            self._count += 1

    def _keep_sampling(self) -> None:
        while not self._done.wait(INTERVAL_S):
            self.sample()

    def _follow_tegrastats(self) -> None:
        if self.samples.source == "tegrastats":
            with closing(runner.lines(["tegrastats", "--interval", str(int(INTERVAL_S * 1000))])) as lines:
                for line in itertools.takewhile(lambda _: not self._done.is_set(), lines):
                    self._tegrastats = sensors.parse_tegrastats(line)
            self._tegrastats = sensors.Reading()  # if it ended early, its last line must not stand for the present


def oom_kills() -> int | None:
    """Return the kernel's count of OOM kills since it booted. Unlike dmesg, this needs no root."""
    counts = dict(line.split() for line in VMSTAT.read_text().splitlines()) if VMSTAT.exists() else {}
    return int(counts["oom_kill"]) if "oom_kill" in counts else None


def _worse(a: Point, b: Point) -> Point:
    def highest(x: float | None, y: float | None) -> float | None:
        return max((value for value in (x, y) if value is not None), default=None)

    return a[0], min(a[1], b[1]), highest(a[2], b[2]), highest(a[3], b[3])
