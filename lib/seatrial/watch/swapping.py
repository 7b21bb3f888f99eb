"""Which lane on demand to wake next, and which to put to sleep for it. Pure.

Lanes wake in the order in which they were asked for, so none starves. A lane in use keeps its memory for a turn that
is several times its boot, so the box spends its time serving and not swapping.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from seatrial.box.sharing import Sharing
from seatrial.gateway.errors import RETRY_AFTER_S
from seatrial.gateway.traffic import LaneTraffic

TURN_BOOTS, LEAST_TURN_S = 3, 3.0
# A shorter pause is one between two requests of a client. Each is a share of the lane's boot, and the least seconds.
REST, REST_IN_DEMAND = (0.1, 0.2), (1.0, 3.0)
PATIENT_HOLDS = 5  # for this many times hold_s, a lane that is asked for lets long requests go first
USABLE_HOLD = 0.8  # of hold_s. The rest is for the requests in flight to end


@dataclass(frozen=True)
class LaneUse:
    name: str
    traffic: LaneTraffic
    boot_s: float = 0
    awake_s: float | None = None  # None while it sleeps
    idle_s: float = 0
    is_held: bool = False  # its new requests wait already, since it is about to sleep

    @property
    def is_busy(self) -> bool:
        return bool(self.traffic.active) if self.is_held else self.traffic.is_busy


@dataclass(frozen=True)
class Swap:
    sleep: list[str] = field(default_factory=list)  # their new requests wait, and they stop once they have none
    wake: str | None = None  # after that
    no_room_for: str | None = None  # even with every other lane on demand asleep


def next_swap(lanes: Sequence[LaneUse], sharing: Sharing, hold_s: float) -> Swap:
    awake = [lane for lane in lanes if lane.awake_s is not None]
    wanted = [lane for lane in lanes if lane.awake_s is None and lane.traffic.wanted_s is not None]
    if not wanted:
        return Swap()
    first, *later = sorted(wanted, key=lambda lane: lane.traffic.wanted_s or 0, reverse=True)
    names = [lane.name for lane in awake]
    awake.sort(key=lambda lane: (not lane.is_held, -lane.idle_s, -(lane.awake_s or 0)))
    resting = [lane.name for lane in awake if not lane.is_busy and lane.idle_s >= _rest_s(lane, first, hold_s)]
    done = [lane.name for lane in awake if _has_had_its_turn(lane, first, len(wanted), hold_s)]
    if (sleep := sharing.must_sleep(first.name, names, resting)) is None:
        # An idle lane that is about to count as resting is worth the wait, if it was used less recently.
        idle_or_done = [lane.name for lane in awake if lane.name in {*resting, *done} or not _is_in_demand(lane, first)]
        sleep = sharing.must_sleep(first.name, names, idle_or_done)
        sleep = sleep if sleep and set(sleep) <= {*resting, *done} else None
    in_the_way = sleep if sleep is not None else sharing.must_sleep(first.name, names, [lane.name for lane in awake])
    if in_the_way is None:
        return Swap(no_room_for=first.name)
    if sleep is None or any(lane.is_busy for lane in awake if lane.name in sleep):
        staying = [name for name in names if name not in in_the_way]
        for lane in later:  # one that takes nothing from the first need not wait behind it
            if sharing.admits(lane.name, names) and sharing.admits(first.name, [*staying, lane.name]):
                return Swap(wake=lane.name)
    return Swap() if sleep is None else Swap(sleep, first.name)


def _is_in_demand(lane: LaneUse, wanted: LaneUse) -> bool:
    """Tell whether it has been used since the other was asked for. One user who changes models never does that."""
    return lane.is_busy or lane.idle_s < (wanted.traffic.wanted_s or 0)


def _rest_s(lane: LaneUse, wanted: LaneUse, hold_s: float) -> float:
    """If the boot outlasts the hold, the lane's clients were refused, and need time to come back."""
    boots, least_s = REST_IN_DEMAND if _is_in_demand(lane, wanted) else REST
    return max(boots * lane.boot_s, 1.5 * RETRY_AFTER_S if lane.boot_s > hold_s else least_s)


def _has_had_its_turn(lane: LaneUse, wanted: LaneUse, waiting_lanes: int, hold_s: float) -> bool:
    """The turn is shorter if that lets the waiting lanes' requests in before `hold_s` runs out."""
    if lane.traffic.oldest_s > max(USABLE_HOLD * hold_s, (wanted.traffic.wanted_s or 0) - PATIENT_HOLDS * hold_s):
        return False  # holding the lane's other users until that request ends would refuse them
    whole_s = max(TURN_BOOTS * lane.boot_s, LEAST_TURN_S)
    in_time_s = (USABLE_HOLD * hold_s - wanted.boot_s) / waiting_lanes - lane.boot_s
    return (lane.awake_s or 0) >= (min(whole_s, in_time_s) if in_time_s >= lane.boot_s / 4 else whole_s)
