"""How long a rollout will keep users waiting, by the earlier runs on this box."""

from dataclasses import dataclass

from seatrial.base import paths
from seatrial.base.tables import clock
from seatrial.box.changes import Change
from seatrial.evidence.reader import order_of, read_records
from seatrial.spec.release import Release
from seatrial.spec.replicas import lane_name
from seatrial.spec.shape import GATEWAY


@dataclass(frozen=True)
class Downtime:
    lanes: list[str]  # whose users wait
    seconds: float | None  # None: no earlier run has timed it
    text: str


def expected_downtime(release: Release, changes: list[Change], live: Release | None) -> Downtime:
    replaced = [change.service for change in changes if change.strategy == "replace"]
    lanes = [name for name in replaced if live and _names(live, [name]) & _names(release, release.lanes)]
    restarts = any(change.service == GATEWAY and change.action in ("restart", "stop") for change in changes)
    gateway = "the gateway refuses connections for the seconds that it takes to restart" if restarts else ""
    if not (live and lanes):
        return Downtime([], None if restarts else 0, f"Downtime: {gateway or 'none'}.")
    seconds, who = _by_earlier_runs(release, changes), ", ".join(dict.fromkeys(map(lane_name, lanes)))
    hold_s = max(release.shape.gateway.hold_s, live.shape.gateway.hold_s)
    if seconds is None:
        text = f"for {who}, as long as the boot and the checks take, which no earlier run here has timed"
    else:
        text = f"about {clock(seconds)} for {who}, by earlier runs"
    if restarts:
        then = f"Requests that wait then get 503, and {gateway}"
    elif seconds is not None and seconds < hold_s:
        then = f"Requests wait in the gateway, for up to hold_s ({hold_s:g} s)"
    else:
        then = f"A request gets 503 once it has waited for hold_s ({hold_s:g} s)"
    return Downtime(lanes, seconds, f"Downtime: {text}. {then}. Long requests in flight add to the time.")


def _names(release: Release, lanes: list[str]) -> set[str]:
    """Return the names that clients know these lanes by. A lane that is renamed may keep its aliases."""
    return {name for lane in lanes for name in (lane_name(lane), *release.shape.lanes[lane].aliases)}


def _by_earlier_runs(release: Release, changes: list[Change]) -> float | None:
    """Add up the steps that users wait for, each from this shape's newest passing rollout that has it."""
    passed = [
        record
        for record in read_records(paths.evidence())[0].values()
        if record["kind"] in ("rollout", "rollback") and record["verdict"] == "pass"
        if (record["shape"], record["board"]) == (release.name, release.shape.board)
    ]
    timed = {step["name"]: step["seconds"] for record in sorted(passed, key=order_of) for step in record["steps"]}
    starting = [c.service for c in changes if c.action in ("start", "restart") and c.service in release.lanes]
    needed = [f"boot {name}" for name in starting] + (["accept"] if release.shape.rollout.serve_after == "all" else [])
    stops = [f"stop {change.service}" for change in changes if change.strategy == "replace"]
    if any(timed.get(step) is None for step in needed):
        return None
    return round(float(sum(timed.get(step) or 0 for step in (*stops, *needed))), 1)
