"""How each lane is handed over to a new release: beside its live instance, or by replacing it."""

from dataclasses import dataclass, field, replace
from typing import Literal

from seatrial.box.budget import EVICTION_MARGIN_GIB, Demand, MemoryPool, is_hold_known, predict
from seatrial.box.budget_demands import read_demands
from seatrial.box.budget_inputs import read_pools
from seatrial.box.changes import IN_THE_WAY, Change, kept_instances
from seatrial.box.live import Box
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release

NOT_SERVING = "it is not serving"
ESTIMATE_MARGIN = 0.1  # of a size that was not measured: a wrong guess here could cost the live lane its life


@dataclass(frozen=True)
class Handover:
    beside: list[str] = field(default_factory=list)  # lanes whose live instance serves until the commit
    replaced: dict[str, str] = field(default_factory=dict)  # lanes whose live instance stops first, each with why
    refusal: str | None = None  # if the shape insists on `beside`, and there is no room
    rolling: list[str] = field(default_factory=list)  # those of `replaced` that have another replica serving meanwhile

    def marked(self, change: Change) -> Change:
        if change.action in ("restart", "stop") and change.service in self.beside:
            return replace(change, strategy="beside")
        if change.action in ("restart", "stop") and change.service in self.replaced:
            how: Literal["rolling", "replace"] = "rolling" if change.service in self.rolling else "replace"
            return replace(change, strategy=how, why_replaced=self.replaced[change.service])
        return change


@dataclass(frozen=True)
class NoRoom:
    why: str
    is_shown: bool  # by the figures. Else they are unknown, or leave too little to spare


def plan_handover(release: Release, box: Box, changes: list[Change]) -> Handover:
    """Decide for each live lane that the release does not keep. As many as fit stay up, in boot order."""
    if box.live is None:
        return Handover()
    kept, strategy = kept_instances(release, box.observed, changes), release.shape.rollout.strategy
    starting = [name for name in release.lanes if name not in kept]
    staying, replaced, refusal = list[Observed](), {}, None
    for name in box.live.lanes:
        if (seen := box.instances.get(name)) is None or kept.get(name) is seen:
            continue
        why = why_it_must_stop(release, seen, starting, changes) or box.no_place.get(name)
        if why != NOT_SERVING and seen.hash != box.live.services[name].hash:
            why = "a run that died has left it"
        if not why and starting and (no_room := lack_of_room(release, box, [*staying, seen], kept)):
            why = no_room.why if strategy == "auto" or no_room.is_shown or name in box.live.on_demand else None
            refusal = refusal or (why if strategy == "beside" and name not in box.live.on_demand else None)
        if why:
            replaced[name] = why
        else:
            staying.append(seen)
    fix = 'Free some memory, or set rollout.strategy to "auto"'
    return Handover([seen.name for seen in staying], replaced, refusal and f"{refusal}. {fix}")


def why_it_must_stop(release: Release, seen: Observed, starting: list[str], changes: list[Change]) -> str | None:
    runtime, lane = RUNTIMES[release.runtime], release.shape.lanes.get(seen.name)
    needed_ports = {service.port for service in release.services.values() if runtime.listen_address(service)}
    own_port = {release.services[seen.name].port} if lane else set()
    reasons = {
        NOT_SERVING: not (seen.healthy and seen.is_routed),
        "the runtime changes": seen.runtime != release.runtime,
        "it runs over several boxes": bool(seen.workers or (lane and lane.workers)),
        "it has a fixed port": lane is not None and lane.port is not None,
        "another service needs its port": bool(needed_ports.difference(own_port).intersection(seen.ports)),
        "its memory is needed": Change(seen.name, "restart", [IN_THE_WAY]) in changes,
        'rollout.strategy is "replace"': release.shape.rollout.strategy == "replace" and bool(starting),
    }
    return next((why for why, applies in reasons.items() if applies), None)


def lack_of_room(release: Release, box: Box, staying: list[Observed], kept: dict[str, Observed]) -> NoRoom | None:
    """Say why the lanes that start do not fit beside those that stay. Return None if they do.

    What stays counts twice over: as it is measured now, and as it is predicted, since a cache may not be filled yet.
    """
    if release.cluster:  # its scheduler tells, once the candidate is there
        return None
    pools = read_pools(release, box.observed)
    demands, old = read_demands(release, pools), {seen.name for seen in staying}
    starting = [demand for demand in demands if demand.name not in kept]
    running = [replace(d, name=f"live {d.name}") for d in read_demands(box.require_live(), pools) if d.name in old]
    running += [demand for demand in demands if demand.name in kept]
    stopping = [seen for seen in box.observed if seen not in (*staying, *kept.values())]
    found = [*_shortfalls([], starting, read_pools(release, stopping)), *_shortfalls(running, starting, pools)]
    return max(found, key=lambda no_room: no_room.is_shown, default=None)


def _shortfalls(running: list[Demand], starting: list[Demand], pools: list[MemoryPool]) -> list[NoRoom]:
    lanes, found = predict([*running, *starting], *pools).lanes, []
    for demand in starting:
        lane = lanes.get(demand.name)
        if lane is None or lane.holds_gib is None or not (is_hold_known(demand) and demand.is_placed):
            found.append(NoRoom(f"the memory that {demand.name} needs is unknown", is_shown=False))
            continue
        needs_gib = max(lane.holds_gib + pools[0].min_left_gib, lane.needs_gib or 0)
        spare_gib = EVICTION_MARGIN_GIB + (0 if lane.measured else ESTIMATE_MARGIN * lane.holds_gib)
        if needs_gib + spare_gib > lane.free_gib:
            needs = f"{demand.name} needs {needs_gib:.1f} GiB and {spare_gib:.1f} to spare"
            free = f"{max(lane.free_gib, 0):.1f} would be free beside the live lanes"
            found.append(NoRoom(f"{needs}, but {free}", is_shown=needs_gib > lane.free_gib))
    return found
