"""Bringing the box to a release: stop what differs, then boot one service at a time.

It acts on what it observes, never on what it remembers. So the same call makes a first rollout, an upgrade,
a rollback, and the repair of a run that died halfway.
"""

import shlex
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import TypeVar

from seatrial.base import paths
from seatrial.base.console import Elapsed
from seatrial.base.errors import CouldNotRun
from seatrial.base.shared_files import delete_shared
from seatrial.box.boot_failures import BootFailed, NoPlace, explained, how_boot_failed
from seatrial.box.budget_inputs import memory_by_pool, rise_since
from seatrial.box.changes import kept_instances, plan_changes
from seatrial.box.drain import drain
from seatrial.box.journal import Journal
from seatrial.box.live import has_own_routes, observe
from seatrial.box.page_cache import drop_caches
from seatrial.box.preflight import require_port
from seatrial.box.slots import in_free_slot
from seatrial.runtimes import RUNTIMES, find_instance, runs_containers
from seatrial.runtimes.nodes import started_nodes, worker_logs
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY
from seatrial.spec.workers import node_name

LOG_LINES = 2000  # searched for a good boot's memory figures
WHOLE_LOG_LINES = 10**7  # each runtime bounds its logs' size
QUOTED_LINES = 30
CLUSTER_POLL_S = 0.3
LONG_BOOT_S = 2  # from then on, each poll also looks at the gateway
POLL_S = (0.02, 2.0)  # it grows with the wait: a quick boot is seen quickly, and a long one is left in peace
Result = TypeVar("Result")


def bring_up(
    release: Release, journal: Journal, *, is_restore: bool = False, leave: Collection[str] = ()
) -> dict[str, Observed]:
    """Stop what differs and boot what is missing. Return each service as it was when it became healthy.

    What boots is a candidate: this run's own requests reach it, and users' do not. `leave` is as for `make_room`.
    """
    healthy = make_room(release, journal, is_restore=is_restore, leave=leave)
    for name in _boot_order(release, healthy, journal):
        if name not in healthy and name == GATEWAY:
            healthy[name] = restart_gateway(release, journal)
        elif name not in healthy:
            healthy[name] = boot_lane(release, name, journal)
        journal.evidence.add_facts(name, program=healthy[name].program_for_evidence)
    journal.router.show(release, healthy)
    return healthy


def make_room(
    release: Release, journal: Journal, *, is_restore: bool = False, leave: Collection[str] = ()
) -> dict[str, Observed]:
    """Drain and stop what differs from the release, and return what the release keeps.

    `leave` names the services whose live instance goes on serving users although it differs.
    """
    journal.touch(release)
    observed = observe(journal.state)
    journal.router.open(release, journal.state, observed)
    changes = plan_changes(release, observed, is_restore=is_restore)
    healthy = kept_instances(release, observed, changes, is_restore=is_restore)
    staying = [*healthy.values(), *(seen for seen in observed if seen.name in leave and seen.is_routed)]
    for seen in observed:
        if seen.name == GATEWAY and _can_route(seen, release):  # if it must restart, that comes last
            staying.append(seen)
            healthy |= {GATEWAY: seen} if GATEWAY in leave else {}
    stop([seen for seen in observed if seen not in staying], journal)
    journal.router.hold_all_but(staying)
    for other in set(journal.state.runtimes) - {release.runtime}:
        RUNTIMES[other].clean()
    return healthy


def boot_lane(release: Release, name: str, journal: Journal) -> Observed:
    """Boot a candidate for the lane, beside any instance that it has."""
    runtime = RUNTIMES[release.runtime]
    service = in_free_slot(release, name, taken={seen.slot for seen in runtime.instances(name)})
    journal.router.vacate(service.instance, runtime.lane_url(service))
    return _boot_with_one_retry(release, service, journal)


def restart_gateway(release: Release, journal: Journal) -> Observed:
    """Drain and stop any gateway that runs, and boot the release's."""
    stop(RUNTIMES[release.runtime].instances(GATEWAY), journal)
    journal.router.move_to(release.url)
    return _boot_with_one_retry(release, release.services[GATEWAY], journal)


def healthy_gateway(journal: Journal) -> Observed | None:
    return next((seen for seen in observe(journal.state) if seen.name == GATEWAY and seen.healthy), None)


def again_if_gateway_dies(
    check_lanes: Callable[[], Result], has_passed: Callable[[Result], bool], journal: Journal
) -> Result:
    """Checks that lose their gateway say nothing of the lanes, so they get a second try. `check_lanes` boots one."""

    def has_stayed_up() -> bool:
        return bool((gateway := healthy_gateway(journal)) and gateway.is_as_booted)

    try:
        if has_passed(result := check_lanes()) or has_stayed_up():
            return result
    except CouldNotRun:
        if has_stayed_up():
            raise
    journal.evidence.note("trying again, since the gateway did not stay up")
    return check_lanes()


def take_down(journal: Journal) -> None:
    stop(observe(journal.state), journal)
    journal.router.close()
    delete_shared(paths.routes_file())
    for runtime in journal.state.runtimes:
        RUNTIMES[runtime].clean()


def stop(observed: list[Observed], journal: Journal) -> None:
    """Let users' requests on these instances finish, and stop them, the newest first."""
    drain(observed, journal.router, journal.evidence)
    for seen in sorted(observed, key=lambda seen: seen.started_at or "", reverse=True):
        with journal.evidence.step("stop", seen.name):
            if serving := journal.router.instance_of(seen.name):
                journal.evidence.note(f"the instance {seen.instance} stops, and users stay on {serving}")
            RUNTIMES[seen.runtime].stop(seen.name, seen.slot)


def _boot_order(release: Release, healthy: Collection[str], journal: Journal) -> list[str]:
    """The gateway comes last, unless users have lost it. Then no lane can be reached until it is back."""
    if GATEWAY in healthy or not (journal.state.live and release.has_routes_file):
        return list(release.services)
    return list(release.services) if healthy_gateway(journal) else [GATEWAY, *release.lanes]


def _needs_this_gateway(release: Release, journal: Journal) -> bool:
    """Tell whether a boot must end if the gateway dies. Nothing restarts a process while this run holds the box."""
    is_new = journal.state.live not in (None, release.hash)
    return is_new and not runs_containers(release.runtime) and _gateway_runs(release)


def _gateway_runs(release: Release) -> bool:
    return any(seen.running for seen in RUNTIMES[release.runtime].instances(GATEWAY))


def _can_route(gateway: Observed, release: Release) -> bool:
    is_current = release.has_routes_file and not has_own_routes(gateway)
    return is_current and gateway.healthy and gateway.runtime == release.runtime


def _boot_with_one_retry(release: Release, service: Service, journal: Journal) -> Observed:
    evidence = journal.evidence
    try:
        with evidence.step("boot", service.name):
            return _boot(release, service, journal)
    except BootFailed as failure:
        if failure.would_repeat:
            raise
        evidence.note(str(failure))
        evidence.add_facts(service.name, first_boot_failed=str(failure))
    with evidence.step("retry", service.name):
        RUNTIMES[release.runtime].stop(service.name, service.slot)
        return _boot(release, service, journal)


def _boot(release: Release, service: Service, journal: Journal) -> Observed:
    evidence, runtime = journal.evidence, RUNTIMES[release.runtime]
    require_port(release, service)
    if release.board.unified_memory and service.name in release.lanes and not release.cluster:
        evidence.note(drop_caches())
    evidence.note(f"$ {shlex.join(service.argv)}", quiet=True)
    evidence.add_facts(service.name, hash=service.hash, argv=service.argv)
    before, began = memory_by_pool(release.board), time.monotonic()
    runtime.start(release, service)
    for nodes in started_nodes(service.name):
        evidence.note(f"its {len(nodes.link.ends)} nodes talk over {nodes.link}")
        evidence.add_facts(service.name, link=[asdict(end) for end in nodes.link.ends])
    needs_gateway = service.name != GATEWAY and _needs_this_gateway(release, journal)
    with Elapsed(f"waiting for {service.name}"):
        while True:
            seen, waited_s = find_instance(release.runtime, service.name, service.slot), time.monotonic() - began
            if seen and seen.healthy and not seen.restarts:
                break
            if how := how_boot_failed(release, service, seen, waited_s):
                if seen and seen.has_no_place:
                    runtime.stop(service.name, service.slot)
                    raise NoPlace(service.name, str(seen.why_waiting))
                raise _failure(release, service, journal, how, seen)
            if needs_gateway and waited_s > LONG_BOOT_S and not _gateway_runs(release):
                raise CouldNotRun(f"The gateway died while {service.name} was booting. Users need it back first.")
            time.sleep(min(max(waited_s / 20, CLUSTER_POLL_S if release.cluster else POLL_S[0]), POLL_S[1]))
    journal.booted(seen, *rise_since(before, release.board), boot_s=waited_s)
    evidence.note(f"healthy after {waited_s:.1f} s")
    return seen


def _failure(release: Release, service: Service, journal: Journal, how: str, seen: Observed | None) -> BootFailed:
    """Explain it from the log of the node that died. The other nodes' logs are kept too."""
    evidence, head_log = journal.evidence, RUNTIMES[release.runtime].logs(service.name, WHOLE_LOG_LINES, service.slot)
    logs = {0: head_log} | worker_logs(service.name, WHOLE_LOG_LINES)
    states = [node.state for node in seen.workers] if seen and seen.running else []
    log = logs.pop(rank := states.index("dead") + 1 if "dead" in states else 0)
    for other, text in logs.items():
        evidence.keep_log(node_name(service.name, other), text)
    evidence.note("\n".join(f"| {line:.400}" for line in log.splitlines()[-QUOTED_LINES:]), quiet=True)
    kept = evidence.keep_log(node_name(service.name, rank), log)
    where = f"Its whole log is {kept}" if kept else "The transcript has the end of its log."
    return explained(release, service.name, how, log, where)
