"""Telling that a boot has failed, and why."""

import signal

from seatrial.base.errors import CheckFailed
from seatrial.client.local import is_healthy
from seatrial.engines import ENGINES
from seatrial.engines.common import diagnose
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service

WAITING_PATIENCE_S = 10  # for a pod that has no node, or cannot start on it


class BootFailed(CheckFailed):
    def __init__(self, message: str, would_repeat: bool) -> None:
        super().__init__(message)
        self.would_repeat = would_repeat


class NoPlace(CheckFailed):
    """A cluster has no room for the candidate now, and would have if other lanes stopped."""

    def __init__(self, lane: str, why: str) -> None:
        super().__init__(f"Kubernetes has no room for {lane}: {why}")
        self.lane, self.why = lane, why


def how_boot_failed(release: Release, service: Service, seen: Observed | None, waited_s: float) -> str | None:
    """Say what became of an instance that is not healthy yet. Return None if it may still be."""
    if seen and seen.why_waiting and waited_s > WAITING_PATIENCE_S:
        return f"cannot start ({seen.why_waiting})"
    if seen and seen.dead_worker:
        return f"lost its node on {seen.dead_worker} after {waited_s:.1f} s"
    if seen and (not seen.running or seen.restarts):  # Docker restarts a container that died
        return f"{ending(seen.exit_code)} after {waited_s:.1f} s"
    if waited_s <= service.boot_timeout_s:
        return None
    is_answered = RUNTIMES[release.runtime].listen_address(service) and is_healthy(service.health_url)
    foreign = ", and a process that is not its own answers on its port" if is_answered else ""
    return f"was not healthy within its boot_timeout_s ({service.boot_timeout_s} s){foreign}"


def explained(release: Release, name: str, how: str, log: str, where_the_log_is: str = "") -> BootFailed:
    """Return the failure, with the line of the log that best explains it and the fix."""
    lane = release.shape.lanes.get(name)
    line, known = diagnose(log, ENGINES[lane.engine].FAILURES if lane else [])
    remedy = " ".join(filter(None, [known.remedy if known else "", where_the_log_is]))
    would_repeat = bool(known and known.would_repeat(release.board.unified_memory))
    return BootFailed(f"{name} {how}: {line:.400}\n{remedy}".rstrip(), would_repeat)


def ending(exit_code: int | None) -> str:
    if exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return "was killed, as the kernel does when memory runs out,"
    return f"exited with code {exit_code}" if exit_code else "exited"
