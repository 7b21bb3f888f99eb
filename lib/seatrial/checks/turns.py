"""Checking a release in turns, when not all of its lanes on demand can be awake at once."""

from collections.abc import Iterator
from contextlib import closing

from seatrial.base.console import say
from seatrial.base.errors import CheckFailed
from seatrial.base.secrets import pinned
from seatrial.box.drain import drain_lanes
from seatrial.box.live import Box, read_box
from seatrial.box.preflight import require_secrets
from seatrial.box.router import Router
from seatrial.box.sampler import Sampler
from seatrial.box.waking import awake_lanes, put_to_sleep, sharing_now, wake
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
                box = _with_lane_awake(box, name, group)
            part = live.with_awake(group)
            instances = {name: seen for name, seen in box.instances.items() if name in part.services}
            yield self.of_turn(part, instances, is_last=group is groups[-1])


def _with_lane_awake(box: Box, name: str, group: list[str]) -> Box:
    """Wake the lane for a command that holds the box, sparing its group. Return the box as it is then."""
    live = box.require_live()
    if name in (awake := awake_lanes(live, box.observed)):
        return box
    sleeping = sharing_now(live, box.observed).must_sleep(name, awake, [lane for lane in awake if lane not in group])
    if sleeping is None:
        say(f"{name} does not fit in the memory that is free now.")
        return box
    with closing(Router()) as router, pinned(box.secrets_in_use()):
        require_secrets(live.only([name]), box.observed)
        router.open(live, box.state, box.observed)
        drain_lanes([seen for seen in box.observed if seen.name in sleeping], router)
        for lane in (*sleeping, name):
            put_to_sleep(live, lane, router)
        say(f"Waking {name}" + (f", in place of {', '.join(sleeping)}." if sleeping else "."))
        try:
            wake(live, name, box.state, router)
        except CheckFailed as error:
            say(str(error))
            router.hold([name], has_failed=True)
    return read_box()
