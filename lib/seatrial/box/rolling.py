"""Replacing a lane's replicas one at a time, so that another serves while each one boots and is checked."""

from collections.abc import Sequence
from dataclasses import replace

from seatrial.box.changes import Change, kept_instances
from seatrial.box.handover import Handover, lack_of_room, why_it_must_stop
from seatrial.box.live import Box
from seatrial.spec.release import Release
from seatrial.spec.replicas import lane_name


def plan_rolling(release: Release, box: Box, changes: list[Change], handover: Handover) -> tuple[Handover, list[str]]:
    """Return the handover with its rolling replicas marked, and the replicas that wait for a turn of their own.

    The others boot first. A replica that waits goes on serving until those before it have passed, and users reach them.
    """
    if box.live is None:
        return handover, []
    kept, later, rolling = kept_instances(release, box.observed, changes), list[str](), list[str]()
    for lane in dict.fromkeys(map(lane_name, handover.replaced)):
        replaced = [name for name in release.replicas_of(lane) if name in handover.replaced]
        serving = [name for name in replaced if not why_it_must_stop(release, box.instances[name], [], changes)]
        first = [name for name in release.replicas_of(lane) if name not in (*kept, *serving, *handover.beside)]
        # Better to boot the replicas that have nothing to replace first. That takes more room.
        orders = [*([serving] if first else []), *([serving[1:] + first] if serving[1:] else [])]
        waiting = next((order for order in orders if _has_room(release, box, changes, handover, later + order)), [])
        later += waiting
        if waiting or any(lane_name(name) == lane for name in (*kept, *handover.beside)):
            rolling += [name for name in handover.replaced if lane_name(name) == lane]
    return replace(handover, rolling=rolling), later


def turns_of(release: Release, later: Sequence[str]) -> list[tuple[Release, list[str]]]:
    """Return for each turn the part of the release that is up after it, and the replicas that still wait."""
    waiting = [list(later[at:]) for at in range(len(later) + 1)]
    return [(release.only(set(release.lanes) - set(names)), names) for names in waiting]


def _has_room(release: Release, box: Box, changes: list[Change], handover: Handover, later: list[str]) -> bool:
    """Only figures rule it out: a replica takes the place of one like it."""
    kept = kept_instances(release, box.observed, changes)
    for part, waiting in turns_of(release, later)[:-1]:
        staying = [seen for name, seen in box.instances.items() if name in (*handover.beside, *waiting)]
        if (no_room := lack_of_room(part, box, staying, kept)) and no_room.is_shown:
            return False
    return True
