"""Checking a release in turns, when not all of its lanes on demand can be awake at once."""

from collections.abc import Iterator

from seatrial.box.live import Box
from seatrial.box.sampler import Sampler
from seatrial.box.waking import awake_lanes, sharing_now, with_lane_awake
from seatrial.checks.acceptance import CheckList, release_checks, stability_checks
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release


class ChecksInTurns:
    """Gives each check once. Those that the box stayed stable come in the last turn, and so cover them all."""

    def __init__(self, sampler: Sampler) -> None:
        self.first_seen: dict[str, Observed] = {}  # by service, so that a restart between two turns shows
        self._sampler, self._given = sampler, set[str]()

    def of_turn(self, part: Release, instances: dict[str, Observed], *, is_last: bool) -> CheckList:
        self.first_seen = instances | self.first_seen | {n: s for n, s in instances.items() if n in part.on_demand}
        awake = {f"{name}.stayed_up" for name in part.on_demand}
        later = set() if is_last else set(stability_checks(part, {}, self._sampler)) - awake
        checks = release_checks(part, self.first_seen, self._sampler)
        due = {name: check for name, check in checks.items() if name not in self._given | later}
        self._given |= set(due)
        return due

    def of_live_release(self, box: Box) -> Iterator[CheckList]:
        """Yield each turn's checks, once its lanes are awake. The caller holds the box, so no watcher wakes them."""
        live, groups = box.require_live(), [list[str]()]
        if live.on_demand:
            groups = sharing_now(live, box.observed).turns(first=awake_lanes(live, box.observed))
        for group in groups:
            for name in group:
                box = with_lane_awake(box, name, group)
            part = live.with_awake(group)
            instances = {name: seen for name, seen in box.instances.items() if name in part.services}
            yield self.of_turn(part, instances, is_last=group is groups[-1])
