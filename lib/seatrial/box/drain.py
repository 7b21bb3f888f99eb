"""Draining: letting users' requests finish before an instance or the gateway stops.

Where new requests will have to wait, those in flight finish first while the instance goes on serving. So one long
stream does not keep everyone else waiting. Then new ones are held, and the rest finish. Each gets `drain_s`.
"""

import time
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress

from seatrial.base.console import Elapsed, say
from seatrial.base.errors import CouldNotRun
from seatrial.base.secrets import API_KEY
from seatrial.box.live import has_own_routes
from seatrial.box.router import Router
from seatrial.client.access import own_key, probing
from seatrial.client.api import Server, Silent
from seatrial.evidence.writer import Evidence
from seatrial.gate import server_load
from seatrial.runtimes.observed import Observed
from seatrial.spec.shape import GATEWAY

POLL_S = 0.05
Ages = Callable[[], list[float]]  # gives the age of each request in flight, in seconds


def drain(instances: list[Observed], router: Router, evidence: Evidence) -> None:
    """Return once these can stop. Users' routes no longer name them."""
    lanes = [seen for seen in instances if seen.name != GATEWAY]
    if lanes:
        drain_lanes(lanes, router, evidence)
        router.withdraw(router.lanes_on(lanes))
    for gateway in [seen for seen in instances if seen.name == GATEWAY and seen.healthy and router.routes]:
        if has_own_routes(gateway):
            _wait_for_idle_lanes(gateway, router, evidence)
        else:
            _drain(GATEWAY, lambda: _ages(router), lambda: _ages(router, pause=True), router.drain_s, evidence)


def drain_lanes(instances: list[Observed], router: Router, evidence: Evidence | None = None) -> None:
    """Drain these instances, and leave their lanes' users waiting."""
    names, routed = {seen.instance for seen in instances}, router.lanes_on(instances)

    def held_ages() -> list[float]:
        router.hold(set(routed) - set(router.held_lanes), state="draining")
        return _ages(router, names)

    subject = ", ".join(sorted({seen.name for seen in instances}))
    _drain(subject, lambda: _ages(router, names), held_ages, router.drain_s, evidence)
    router.hold(routed, state="booting")


def _drain(subject: str, serving_ages: Ages, held_ages: Ages, drain_s: float, evidence: Evidence | None) -> None:
    if not (serving_ages() or held_ages()):
        return
    began, note = time.monotonic(), evidence.note if evidence else say
    with evidence.step("drain", subject) if evidence else nullcontext(), Elapsed(f"draining {subject}"):
        while (spent_s := time.monotonic() - began) < drain_s and max(serving_ages(), default=0) > spent_s:
            time.sleep(POLL_S)
        held_at = time.monotonic()
        while (ages := held_ages()) and min(*ages, time.monotonic() - began) < drain_s:
            if time.monotonic() - held_at > drain_s:  # the gateway has stopped answering
                break
            time.sleep(POLL_S)
        if ages:
            note(f"Warning: drain_s ({drain_s:g} s) has run out. Requests that are cut: {len(ages)}.")


def _ages(router: Router, instances: Collection[str] | None = None, *, pause: bool = False) -> list[float]:
    try:
        active = router.activity(pause=pause).active
    except Silent:  # it may be too busy to answer, so take it that something is in flight
        return [0]
    except CouldNotRun:  # no gateway, no requests
        return []
    return [request.age_s for request in active if instances is None or request.instance in instances]


def _wait_for_idle_lanes(gateway: Observed, router: Router, evidence: Evidence) -> None:
    """Wait for a moment with no request, by the engines' own metrics: this gateway cannot count or hold them."""
    url, deadline = router.routes.url if router.routes else "", time.monotonic() + router.drain_s
    with probing(url, gateway.env.get(API_KEY, "").strip() or own_key()), suppress(CouldNotRun):
        pages = [f"{url}/metrics?model={model.id}" for model in Server(url).models()]
        with evidence.step("drain", GATEWAY), Elapsed("waiting for a moment with no request"):
            while any(sum(server_load(page) or ()) for page in pages):
                if time.monotonic() > deadline:
                    evidence.note(f"Warning: the lanes were never idle in drain_s ({router.drain_s:g} s).")
                    break
                time.sleep(POLL_S)
