"""The turns of a rollout. Lanes on demand that cannot be awake together are booted and checked one group at a time."""

from dataclasses import dataclass, field, replace

from seatrial.box.budget_demands import read_demands
from seatrial.box.budget_inputs import read_pools
from seatrial.box.changes import Change, plan_changes
from seatrial.box.differences import service_differences
from seatrial.box.handover import Handover, plan_handover
from seatrial.box.live import Box
from seatrial.box.rolling import plan_rolling
from seatrial.box.sharing import Sharing
from seatrial.box.waking import awake_lanes
from seatrial.spec.release import Release

ASLEEP = "it is asleep, and is woken for its checks"
MAKES_ROOM = "it is put to sleep, to make room for the other lanes' checks"


@dataclass(frozen=True)
class Turns:
    groups: list[list[str]]  # of lanes on demand. A shape with none has one empty group
    changes: list[Change]
    handover: Handover
    later: list[str] = field(default_factory=list)  # replicas that each wait for a turn of their own, after the first


def plan_turns(release: Release, box: Box) -> Turns:
    """Plan each turn as a rollout of its own, and put them together. A live lane stays up if it can in every turn."""
    groups: list[list[str]] = [[]]
    if release.on_demand:
        pools = read_pools(release, box.observed)
        sharing = Sharing.of(read_demands(release, pools), release.on_demand, pools)
        groups = sharing.turns(first=awake_lanes(release, box.observed))
    parts = [release.with_awake(group) for group in groups]
    planned = [plan_changes(part, box.observed, box.live) for part in parts]
    handover = _merged([plan_handover(part, box, changes) for part, changes in zip(parts, planned, strict=True)])
    handover, later = plan_rolling(parts[0], box, planned[0], handover)
    stops = [c for c in planned[0] if c.action == "stop" and (c.reasons or c.service not in release.on_demand)]
    own = [change for changes in planned for change in changes if change.action != "stop"]
    by_service = {change.service: change for change in sorted(own, key=lambda change: change.action != "keep")}
    changes = [*stops, *(_as_told(by_service[name], release, box, handover) for name in release.services)]
    return Turns(groups, [handover.marked(change) for change in changes], handover, later)


def _merged(handovers: list[Handover]) -> Handover:
    replaced = {name: why for handover in reversed(handovers) for name, why in handover.replaced.items()}
    beside = dict.fromkeys(name for handover in handovers for name in handover.beside if name not in replaced)
    return Handover(
        list(beside), replaced, next((handover.refusal for handover in handovers if handover.refusal), None)
    )


def _as_told(change: Change, release: Release, box: Box, handover: Handover) -> Change:
    """Waking a lane for its checks, or putting it to sleep, is no change to what the box serves."""
    name, live = change.service, box.live
    if not (live and name in live.on_demand):
        return change
    if change.action == "keep" and name in handover.replaced:
        return replace(change, reasons=[MAKES_ROOM])
    if change.action != "start":
        return change
    if live.services[name].hash != release.services[name].hash:
        return replace(change, reasons=service_differences(live.services[name], release.services[name]))
    return Change(name, "keep", [ASLEEP]) if name in release.on_demand else change
