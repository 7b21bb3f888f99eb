"""Telling a hang from slow work. Hung means that work is waiting, and nothing has moved for `hung_after_s`."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from seatrial.base.errors import CouldNotRun
from seatrial.engines import ENGINES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release
from seatrial.watch.gateway_client import GatewayClient, Progress

MAX_POLL_S = 15
LEAST_TIMEOUT_S = 0.2
COMPUTING_CORES = 0.1
# Without a GPU, one batch can outlast hung_after_s, and only the lane's use of the CPU shows it. A hang can spin too.
COMPUTING_PATIENCE, LEAST_COMPUTING_PATIENCE_S = 10, 600  # the first is times hung_after_s
NOT_PROGRESS = ("running", "waiting")  # these move as requests arrive at a hung engine


def lead_s(hung_after_s: float) -> float:
    """Return how much earlier a hang is called, so that the lane is taken out by `hung_after_s`."""
    return min(hung_after_s / 10, 2)


@dataclass(frozen=True)
class Look:
    """What one look at a lane has found."""

    elapsed_s: float  # since the look before
    working_s: float = 0  # the age of the oldest request that waits for the model
    answered: int = 0
    is_answering: bool = True
    progress: Progress | None = None  # None if it was not read
    cores: float = 0  # that it has kept busy, on a board without a GPU


class HangJudge:
    def __init__(self, hung_after_s: float, counter_digits: int) -> None:
        self._hung_after_s, self._exact_below = hung_after_s, 10**counter_digits
        self._counters: Progress | None = None
        self._answered = 0
        self.waited_s = 0.0  # with work, since anything moved. A client that gives up does not reset it
        self._silent_s = 0.0  # with no work and no answer
        self._computed_s = 0.0  # of `waited_s`, up to when the lane last computed

    @property
    def left_s(self) -> float:
        """The time after which the lane is hung, if nothing moves."""
        stalled_s = self.waited_s + self._silent_s
        longest_s = max(COMPUTING_PATIENCE * self._hung_after_s, LEAST_COMPUTING_PATIENCE_S)
        return min(self._computed_s + self._hung_after_s, longest_s) - stalled_s

    def judge(self, look: Look) -> str | None:
        """Return why the lane is hung, or None."""
        if has_moved := self._has_moved(look):
            self.waited_s = self._silent_s = self._computed_s = 0
        if look.is_answering:
            self._silent_s = 0
        if look.working_s and (look.progress or not look.is_answering):  # a lane with no metrics cannot be judged
            self._computed_s = self.waited_s if look.cores >= COMPUTING_CORES else self._computed_s
            self.waited_s += min(look.working_s, look.elapsed_s)  # it may have moved just after the look before
        elif not look.is_answering:
            self._silent_s += look.elapsed_s
        is_waited_for = look.working_s or not look.is_answering
        if has_moved or self.left_s > 0 or not is_waited_for:
            return None
        if self.waited_s > self._silent_s:
            return f"requests have waited for {self.waited_s + self._silent_s:.0f} s, and nothing has moved"
        return f"it has not answered its health check for {self._silent_s:.0f} s"

    def _has_moved(self, look: Look) -> bool:
        has_moved, self._answered = look.answered != self._answered, look.answered
        if not look.progress:
            return has_moved
        counters = {name: value for name, value in look.progress.items() if name not in NOT_PROGRESS}
        before, self._counters = self._counters, counters
        # A count of steps that is rounded stands still. The engine that has one answers only between two steps.
        is_rounded = counters.get("steps", 0) >= self._exact_below and bool(look.progress.get("running"))
        return has_moved or counters != before or is_rounded


class HangMonitor:
    """Looks at one instance from a thread of its own, since a hung lane makes each look wait."""

    def __init__(self, release: Release, seen: Observed, gateway: GatewayClient) -> None:
        self.why_hung: str | None = None
        self._name, self._engine, self._gateway = seen.name, release.shape.lanes[seen.name].engine, gateway
        self._pid = seen.pid if release.board.gpu_access == "none" else None  # a hung GPU keeps a core spinning
        self._hung_after_s = hung_after_s = release.shape.watch.hung_after_s
        self._poll_s, self._ended = min(hung_after_s / 10, MAX_POLL_S), threading.Event()
        self._judge = HangJudge(hung_after_s - lead_s(hung_after_s), ENGINES[self._engine].COUNTER_DIGITS)
        self._looked_at, self._cpu_s = time.monotonic(), self._used_cpu_s()
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def _keep_looking(self) -> None:
        pause_s = self._poll_s
        while not self._ended.wait(pause_s):
            began = time.monotonic()
            try:
                self.why_hung = self._judge.judge(self._look())
            except CouldNotRun:  # with no gateway, nothing is known of the lane
                self.why_hung, self._looked_at = None, time.monotonic()
            due_s = min(self._poll_s - (time.monotonic() - began), self._judge.left_s)
            pause_s = self._poll_s if self._judge.left_s <= 0 else max(due_s, 0)

    def _look(self) -> Look:
        longest_s = min(max(self._poll_s, 1), self._hung_after_s / 3)
        timeout_s = max(min(longest_s, self._judge.left_s), LEAST_TIMEOUT_S)
        before = self._gateway.traffic(longest_s).get(self._name)
        wants_progress = (before and before.working_s) or self._judge.waited_s
        progress = self._gateway.progress(self._name, self._engine, timeout_s) if wants_progress else None
        is_answering = progress is not None if wants_progress else self._gateway.is_answering(self._name, timeout_s)
        # Asked again after a silence, so that a frozen gateway does not pass for a frozen lane.
        lane = before if is_answering else self._gateway.traffic(longest_s).get(self._name)
        now, cpu_s = time.monotonic(), self._used_cpu_s() if wants_progress else None
        elapsed_s, used_s = now - self._looked_at, 0 if cpu_s is None or self._cpu_s is None else cpu_s - self._cpu_s
        self._looked_at, self._cpu_s = now, cpu_s
        working_s, answered = (lane.working_s, lane.answered) if lane else (0, 0)
        return Look(elapsed_s, working_s, answered, is_answering, progress, used_s / elapsed_s)

    def _used_cpu_s(self) -> float | None:
        with suppress(psutil.Error):
            if self._pid:
                leader = psutil.Process(self._pid)
                return float(sum(sum(process.cpu_times()[:2]) for process in (leader, *leader.children(True))))
        return None
