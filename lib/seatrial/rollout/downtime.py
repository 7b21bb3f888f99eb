"""How long a rollout will keep users waiting, by the earlier runs on this box."""

from dataclasses import dataclass

from seatrial.base import paths
from seatrial.base.tables import clock
from seatrial.box.changes import Change
from seatrial.evidence.reader import order_of, read_records
from seatrial.spec.release import Release
from seatrial.spec.shape import GATEWAY


@dataclass(frozen=True)
class Downtime:
    lanes: list[str]  # whose users wait
    seconds: float | None  # None: no earlier run has timed it
    text: str


def expected_downtime(release: Release, changes: list[Change]) -> Downtime:
    lanes = [change.service for change in changes if change.strategy == "replace" and change.service in release.lanes]
    restarts = any(change.service == GATEWAY and change.action in ("restart", "stop") for change in changes)
    gateway = "the gateway refuses connections for the seconds that it takes to restart" if restarts else ""
    if not lanes:
        return Downtime([], None if restarts else 0, f"Downtime: {gateway or 'none'}.")
    seconds, hold_s = _by_earlier_runs(release, changes), release.shape.gateway.hold_s
    who = ", ".join(lanes)
    if seconds is None:
        text = f"for {who}, as long as the boot and the checks take, which no earlier run here has timed"
    else:
        text = f"about {clock(seconds)} for {who}, by earlier runs"
    if seconds is not None and seconds < hold_s:
        then = f"Requests wait in the gateway, for up to hold_s ({hold_s:g} s)"
    else:
        then = f"A request gets 503 once it has waited for hold_s ({hold_s:g} s)"
    return Downtime(lanes, seconds, f"Downtime: {text}. {then}{f'. Also, {gateway}' if gateway else ''}.")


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
