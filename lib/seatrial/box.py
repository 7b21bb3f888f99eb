"""The box as it is now: its state, its live release, and what really runs."""

from __future__ import annotations

from dataclasses import dataclass

from seatrial.board import RuntimeName
from seatrial.errors import BadInput
from seatrial.release import Release
from seatrial.runtimes import observe_all
from seatrial.runtimes.observed import Observed
from seatrial.state import State, load_state
from seatrial.store import load_release


@dataclass(frozen=True)
class Box:
    state: State
    live: Release | None
    observed: list[Observed]

    def require_live(self) -> Release:
        if self.live is None:
            raise BadInput("No release is live. `seatrial rollout` makes one.")
        return self.live


def read_box(*also: RuntimeName) -> Box:
    """`also` names runtimes that may hold services which no rollout started, as after a plain `up`."""
    state = load_state()
    return Box(state, load_release(state.live) if state.live else None, observe_all(state.runtimes, if_present=also))
