"""Bringing the box to a release: stop what differs, then boot one service at a time.

It acts on what it observes, never on what it remembers. So the same call makes a first rollout, an upgrade,
a rollback, and the repair of a run that died halfway.
"""

from __future__ import annotations

import shlex
import time

from seatrial.changes import plan_changes
from seatrial.console import Elapsed
from seatrial.engines import ENGINES
from seatrial.engines.common import diagnose
from seatrial.errors import CheckFailed
from seatrial.evidence import Evidence
from seatrial.release import Release, Service
from seatrial.runtimes import RUNTIMES, observe_all
from seatrial.runtimes.observed import Observed
from seatrial.state import State

LOG_LINES = 2000  # searched for the cause: vLLM prints several long tracebacks after it
QUOTED_LINES = 30
POLL_S = (0.02, 2.0)  # it grows with the wait: a quick boot is seen quickly, and a long one is left in peace


def bring_up(release: Release, state: State, evidence: Evidence) -> dict[str, Observed]:
    """Returns each service as it was when it became healthy."""
    observed = observe_all([*state.runtimes, release.runtime])
    kept = {change.service for change in plan_changes(release, observed) if change.action == "keep"}
    healthy = {seen.name: seen for seen in observed if seen.name in kept and seen.runtime == release.runtime}
    stop_all([seen for seen in observed if healthy.get(seen.name) is not seen], evidence)
    for name, service in release.services.items():
        if name not in healthy:
            with evidence.step(f"boot {name}"):
                healthy[name] = _boot(release, service, evidence)
    return healthy


def stop_all(observed: list[Observed], evidence: Evidence) -> None:
    for seen in sorted(observed, key=lambda each: each.started_at or "", reverse=True):
        with evidence.step(f"stop {seen.name}"):
            RUNTIMES[seen.runtime].stop(seen.name)


def _boot(release: Release, service: Service, evidence: Evidence) -> Observed:
    runtime, began = RUNTIMES[release.runtime], time.monotonic()
    evidence.note(f"$ {shlex.join(service.argv)}", quiet=True)
    evidence.add_facts(service.name, hash=service.hash, argv=service.argv)
    runtime.start(release, service)
    with Elapsed(f"waiting for {service.name}"):
        while True:
            seen, waited_s = runtime.observe(service.name).get(service.name), time.monotonic() - began
            if seen and seen.healthy and not seen.restarts:
                evidence.note(f"healthy after {waited_s:.1f} s")
                return seen
            # Docker restarts a container that died, so a restart counts as an exit.
            if seen and (not seen.running or seen.restarts):
                code = f" with code {seen.exit_code}" if seen.exit_code else ""
                raise _failure(release, service, evidence, f"exited{code} after {waited_s:.1f} s")
            if waited_s > service.boot_timeout_s:
                what = f"was not healthy within its boot_timeout_s ({service.boot_timeout_s} s)"
                raise _failure(release, service, evidence, what)
            time.sleep(min(max(waited_s / 20, POLL_S[0]), POLL_S[1]))


def _failure(release: Release, service: Service, evidence: Evidence, what: str) -> CheckFailed:
    log = RUNTIMES[release.runtime].logs(service.name, LOG_LINES)
    evidence.note("\n".join(f"| {line:.400}" for line in log.splitlines()[-QUOTED_LINES:]), quiet=True)
    lane = release.shape.lanes.get(service.name)
    line, known = diagnose(log, ENGINES[lane.engine].FAILURES if lane else [])
    remedy = known.remedy if known else "The transcript has the end of its log."
    return CheckFailed(f"{service.name} {what}: {line:.400}\n{remedy}")
