"""Checks of the box around the lanes: that what runs is the release, and that it held up."""

from __future__ import annotations

from seatrial.changes import drift
from seatrial.release import Service
from seatrial.runtimes.observed import Observed
from seatrial.verdict import Finding


def as_released(service: Service, seen: Observed | None) -> Finding:
    if differences := drift(service, seen):
        return Finding("fail", "; ".join(differences))
    return Finding("pass", f"what runs is {service.hash}", {"hash": service.hash})


def stayed_up(before: Observed | None, after: Observed | None) -> Finding:
    if before is None or after is None or not after.running:
        return Finding("fail", "it is not running")
    if (before.pid, before.restarts) != (after.pid, after.restarts):
        return Finding("fail", "it restarted during the checks", {"restarts": after.restarts})
    if not after.healthy:
        return Finding("fail", "it is no longer healthy")
    return Finding("pass", "no restart, and still healthy", {"restarts": after.restarts})
