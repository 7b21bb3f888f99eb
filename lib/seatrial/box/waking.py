"""Waking a lane on demand, and putting it to sleep. The caller holds the box, and has opened the router.

A lane passed its checks at the rollout, so a wake asks only for its health. `has_changed` says when that is not enough.
"""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from seatrial.base.errors import CouldNotRun
from seatrial.base.files import content_hash, file_fingerprint
from seatrial.box.boot_failures import explained, how_boot_failed
from seatrial.box.budget import Demand
from seatrial.box.budget_demands import read_demands
from seatrial.box.budget_inputs import held_now_gib, memory_by_pool, read_pools, rise_since
from seatrial.box.page_cache import drop_caches
from seatrial.box.preflight import require_port
from seatrial.box.router import Router
from seatrial.box.sharing import Sharing
from seatrial.box.slots import in_free_slot
from seatrial.box.state import LastCheck, State
from seatrial.client.access import key_for
from seatrial.client.local import ask
from seatrial.runtimes import RUNTIMES, find_instance
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service

POLL_S = (0.01, 0.25)  # of the gateway. It grows with the wait
LOOK_S = (1.0, 5.0)  # between two looks at whether the instance has exited, which cost much more
READY_TIMEOUT_S = 1
LOG_LINES = 2000


def sharing_now(release: Release, observed: list[Observed], demands: Sequence[Demand] = ()) -> Sharing:
    """Measure the box. Pass `demands` to spare reading the models' files again."""
    pools = read_pools(release, observed)
    held = {seen.name: held_now_gib(seen, release.board) for seen in observed if seen.running}
    return Sharing.of(demands or read_demands(release, pools), release.on_demand, pools).with_measured(held)


def awake_lanes(release: Release, observed: list[Observed]) -> list[str]:
    """Return the lanes on demand that serve users as the release has them."""
    serving = {(seen.name, seen.hash) for seen in observed if seen.running and seen.is_routed and seen.is_as_booted}
    return [name for name in release.on_demand if (name, release.services[name].hash) in serving]


def last_check(release: Release, seen: Observed) -> LastCheck:
    """Describe an instance that has just passed its checks."""
    return LastCheck(hash=seen.hash, program=seen.program, program_files=seen.program_files, files=_files(release))


def has_changed(release: Release, name: str, state: State) -> bool:
    """Tell whether the lane would boot on another program, or on other files, than it last passed its checks on."""
    service, last = release.services[name], state.checked.get(name)
    if last is None or (last.hash, last.files) != (service.hash, _files(release)):
        return True
    seen = Observed(name, release.runtime, last.hash, False, program=last.program, program_files=last.program_files)
    return RUNTIMES[release.runtime].program_change(service, seen) is not None


def wake(
    release: Release, name: str, state: State, router: Router, on_look: Callable[[], None] = lambda: None
) -> float:
    """Boot a sleeping lane, let its users in, and return the seconds that it took. `on_look` may raise, to give up."""
    runtime, service = RUNTIMES[release.runtime], in_free_slot(release, name)
    require_port(release, service)
    if release.board.unified_memory:
        drop_caches()
    before, began = memory_by_pool(release.board), time.monotonic()
    try:
        runtime.start(release, service)
        router.withdraw([name])
        starting = Observed(name, release.runtime, service.hash, running=True, slot=service.slot)
        router.show(release.only([name]), {name: starting})
        seen = _wait_until_ready(release, service, began, on_look)
    except Exception:
        runtime.kill(name)
        router.put_to_sleep([name])
        raise
    router.admit(release, [name])
    boot_s = time.monotonic() - began
    state.note_boot(seen, *rise_since(before, release.board), boot_s=boot_s)
    state.save_even_if_full()
    return boot_s


def put_to_sleep(release: Release, name: str, router: Router) -> None:
    """Stop a lane that has been drained."""
    router.put_to_sleep([name])
    RUNTIMES[release.runtime].stop(name)


def _wait_until_ready(release: Release, service: Service, began: float, on_look: Callable[[], None]) -> Observed:
    """Ask through the gateway, which is quick in every runtime. A port of the box may also be a stranger's."""
    has_own_port, next_look_s, seen = RUNTIMES[release.runtime].listen_address(service), 0.0, None
    while True:
        is_ready, waited_s = _is_ready(release, service.name), time.monotonic() - began
        if is_ready and seen and not has_own_port:
            return seen
        if is_ready or waited_s >= next_look_s:
            seen = find_instance(release.runtime, service.name, service.slot)
            if seen and seen.healthy:  # whatever the gateway says, which may hang
                return seen
            if how := how_boot_failed(release, service, seen, waited_s):
                log = RUNTIMES[release.runtime].logs(service.name, LOG_LINES, service.slot)
                raise explained(release, service.name, how, log)
            on_look()
            next_look_s = time.monotonic() - began + min(max(waited_s / 4, LOOK_S[0]), LOOK_S[1])
        time.sleep(min(max(waited_s / 100, POLL_S[0]), POLL_S[1]))


def _is_ready(release: Release, name: str) -> bool:
    with suppress(CouldNotRun, ValueError, LookupError):
        _, body = ask(f"{release.url}/ready", READY_TIMEOUT_S, key_for(release.url))
        return bool(json.loads(body)["lanes"][name] == "serving")
    return False


def _files(release: Release) -> str:
    return content_hash([file_fingerprint(Path(path)) for path in release.file_fingerprints])
