"""Users' traffic during an A/B. It shares the board with the arm, so a window that has any is not counted."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from seatrial.ab.measurement import TRIES, Figures, Spoiled
from seatrial.base.console import Elapsed
from seatrial.base.errors import CouldNotRun
from seatrial.box.router import Activity, Router

QUIET_S = 1.0
PATIENCE_S = 600  # for one undisturbed window, while the live lane serves beside the arm
OTHER_LANES_PATIENCE_S = 15  # for a pause on the other lanes, during which the arm's lane may be down


@dataclass
class UserTraffic:
    router: Router
    lane: str
    note: Callable[[str], None]
    background: str = ""  # the other lanes, once their traffic has proved to be the box's ordinary load

    def undisturbed(self, job: Callable[[], Figures]) -> Figures:
        """Run the job until no user's request overlaps it."""
        began, tries = time.monotonic(), 0
        before = self.router.activity()
        while True:
            before = self._wait_for_quiet(began) if tries or self._busy(before, before) else before
            try:
                figures = job()
            except Spoiled:
                if not (lanes := self._busy(before, self.router.activity())):
                    raise
            else:
                if not (lanes := self._busy(before, self.router.activity())):
                    return figures
            self.note(f"a window was discarded: users sent requests to {', '.join(lanes)}")
            if (tries := tries + 1) >= TRIES:
                self._accept_as_background(lanes)

    def _wait_for_quiet(self, began: float) -> Activity:
        waiting_since, now = time.monotonic(), self.router.activity()
        with Elapsed("waiting for a pause in users' requests"):
            while True:
                time.sleep(QUIET_S)
                before, now = now, self.router.activity()
                lanes = self._busy(before, now)
                if time.monotonic() - began > PATIENCE_S and (self.lane in lanes or waiting_since - began > PATIENCE_S):
                    raise CouldNotRun(
                        f"Users' requests to {self.lane} left no window to measure in. Run the A/B when the box is "
                        'quiet, or set rollout.strategy to "replace", which holds them.'
                    )
                if not lanes:
                    return now
                if time.monotonic() - waiting_since > OTHER_LANES_PATIENCE_S:
                    self._accept_as_background(lanes)

    def _accept_as_background(self, lanes: list[str]) -> None:
        if self.lane not in lanes and not self.background:
            self.background = ", ".join(lanes)
            self.note(f"Warning: requests to {self.background} never pause, so the arms are measured under that load.")

    def _busy(self, before: Activity, after: Activity) -> list[str]:
        """Return the lanes that had a user's request at or between two readings, and whose traffic counts."""
        if before.started != after.started:
            return [self.lane]
        lanes = {request.lane for request in (*before.active, *after.active)}
        lanes |= {lane for lane, count in after.admitted.items() if count != before.admitted.get(lane)}
        return sorted(lanes & {self.lane} if self.background else lanes)
