"""Show the live release and the health of each lane.

python scripts/show_status.py --json
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from seatrial.base.cluster import attached
from seatrial.base.errors import NeedsPerson
from seatrial.base.verdict import Verdict, passes_if
from seatrial.box.changes import changed_files, drift
from seatrial.box.events import Event, recent_events
from seatrial.box.hosted_nodes import hosted_nodes
from seatrial.box.live import Box, read_box
from seatrial.box.lock import lock_holder
from seatrial.box.watcher import WatcherStatus, watcher_status
from seatrial.cli import command
from seatrial.client.access import read_routes
from seatrial.gateway.routes import LaneRoute
from seatrial.render.store import load_release
from seatrial.runtimes.nodes import unstopped_nodes
from seatrial.runtimes.observed import Observed, ObservedNode
from seatrial.spec.replicas import lane_name
from seatrial.spec.shape import GATEWAY

EARLIER = 5
SHOWN_EVENTS = 5
WITHOUT_A_WATCHER = "so nothing restarts or wakes a lane. `seatrial watch` or a rollout starts it"


@dataclass
class ServiceStatus:
    healthy: bool
    running: bool
    pid: int | None = None
    started_at: str | None = None
    restarts: int | None = None
    state: str = "down"  # serving, booting, asleep or down: what users find
    instance: str | None = None
    replicas: dict[str, "ServiceStatus"] = field(default_factory=dict)  # each by itself, if the lane has several
    workers: list[ObservedNode] = field(default_factory=list)
    pod: str | None = None

    @classmethod
    def of_replicas(cls, replicas: dict[str, "ServiceStatus"]) -> "ServiceStatus":
        """A lane is as its best replica is, since that is what users find."""
        best = min(replicas.values(), key=lambda replica: (replica.state != "serving", replica.state == "down"))
        return replace(best, replicas=replicas) if len(replicas) > 1 else best

    def __str__(self) -> str:
        if self.replicas:
            serving = sum(replica.state == "serving" for replica in self.replicas.values())
            lines = [f"    {name}: {replica}" for name, replica in self.replicas.items()]
            return "\n".join([f"{serving} of {len(self.replicas)} replicas serve", *lines])
        return "\n".join([self._own_line(), *(f"    worker {node}" for node in self.workers)])

    def _own_line(self) -> str:
        if not self.running:
            return self.state if self.state in ("booting", "asleep") else "not running"
        health = "healthy" if self.healthy else "booting" if self.state == "booting" else "NOT healthy"
        held = {"serving": "", "down": ", not serving" if self.healthy else ""}.get(self.state, ", users wait")
        return f"{health}{held}, {f'pod {self.pod}' if self.pod else f'pid {self.pid}'}, since {self.started_at!s:.19}Z"


@dataclass
class Status(command.Result):
    verdict: Verdict | None = None  # none while nothing is live
    release: str | None = None
    shape: str | None = None
    arm: str | None = None
    runtime: str | None = None
    url: str | None = None
    lanes: dict[str, ServiceStatus] = field(default_factory=dict)
    gateway: ServiceStatus | None = None
    drift: list[str] = field(default_factory=list)  # how the box differs from its release
    waived: list[str] = field(default_factory=list)  # checks that the release went live without
    locked_by: str | None = None
    step: str | None = None  # of the run in progress
    interrupted: str | None = None  # a run that died, or could not restore the box
    earlier: dict[str, str] = field(default_factory=dict)  # releases to roll back to, newest first: their shapes
    watcher: WatcherStatus = field(default_factory=WatcherStatus)
    events: list[Event] = field(default_factory=list)  # the watcher's last, and its last warning
    hosted: list[str] = field(default_factory=list)  # the nodes that this box runs for another's lanes
    cluster: str | None = None

    def text(self) -> str:
        lines = ["No release is live."]
        if self.release:
            arm = f" with arm {self.arm}" if self.arm else ""
            lines = [f"{self.shape}{arm} ({self.release}) at {self.url}, runtime {self.runtime}"]
            lines += [f"  {name}: {service}" for name, service in {**self.lanes, GATEWAY: self.gateway}.items()]
            lines += [] if self.cluster else [f"Watcher: {self.watcher}"]
        lines += [f"On Kubernetes: {self.cluster}"] if self.cluster else []
        lines += [f"This box runs {node}." for node in self.hosted]
        if self.waived:
            lines += [f"Waived: {', '.join(self.waived)}"]
        if self.locked_by:
            lines += [f"Locked by {self.locked_by}" + (f", at the step `{self.step}`." if self.step else ".")]
        if self.interrupted:
            lines += [f"Interrupted: {self.interrupted}.", "The next `rollout` or `rollback` recovers the box."]
        if self.drift:
            lines += ["Drift:", *(f"  {difference}" for difference in self.drift)]
        if self.earlier:
            lines += ["Earlier: " + ", ".join(f"{name} ({release})" for release, name in self.earlier.items())]
        if self.events:
            lines += ["Events:", *(f"  {event}" for event in self.events)]
        return "\n".join(lines)


def show_status() -> Status:
    holder, box = lock_holder(), read_box()
    status, run = _of_services(box, has_driver=holder is not None), box.state.run
    status.cluster = str(cluster) if (cluster := attached()) else None
    status.locked_by = str(holder) if holder and (run or not holder.is_watcher) else None
    status.watcher, status.hosted = watcher_status(holder), [*map(str, hosted_nodes())]
    if status.watcher.state in ("gone", "frozen") and box.live:
        status.drift.append(f"the watcher is {status.watcher.state}, {WITHOUT_A_WATCHER}")
        status.verdict = "fail"
    if left := unstopped_nodes():
        status.drift, status.verdict = [*status.drift, *map(str, left)], "fail"
    status.events = recent_events(SHOWN_EVENTS) if box.live and not cluster else []
    if run and holder:
        status.step, status.verdict = run.step, "inconclusive"
    elif run:
        status.interrupted = str(run)
        status.verdict = "fail" if run.touched else status.verdict
    for release in [digest for digest in reversed(box.state.accepted) if digest != box.state.live][:EARLIER]:
        with suppress(NeedsPerson):
            status.earlier[release] = load_release(release).name
    return status


def _of_services(box: Box, *, has_driver: bool) -> Status:
    live, ours = box.live, box.instances
    strays = [
        f"{seen.name}: " + ("it has a second instance" if seen.name in ours else "it belongs to no live release")
        for seen in box.observed
        if ours.get(seen.name) is not seen
    ]
    if live is None:
        return Status("fail" if strays else None, drift=strays)
    lanes = routes.users.lanes if (routes := read_routes()) else {}
    services = {name: _service_status(ours.get(name), lanes.get(name), has_driver) for name in live.services}
    resting = [name for name in live.on_demand if services[name].state in ("asleep", "booting")]
    due = {name: service for name, service in live.services.items() if name not in resting}
    drifted = [f"{name}: {why}" for name, service in due.items() for why in drift(service, ours.get(name))]
    unrouted = [name for name in due if name in ours and not (ours[name].is_routed or drift(due[name], ours[name]))]
    drifted += [f"{name}: its last wake failed" for name in due if name in lanes and lanes[name].has_failed]
    unknown = [(name, node) for name in due if name in ours for node in ours[name].workers if node.why_unreachable]
    drifted += [f"{name}: its worker {node.box} cannot be reached" for name, node in unknown]
    given_up = [name for name, lane in lanes.items() if lane.state == "down"]
    drifted += [f"{name}: the watcher gave up on it. `seatrial restart --lane {name}` tries again" for name in given_up]
    drifted += [*(f"{name}: the gateway does not send users to it" for name in unrouted), *changed_files(live)]
    return Status(
        verdict=passes_if(all(services[name].healthy for name in due) and not (drifted or strays)),
        release=live.hash,
        shape=live.name,
        arm=live.arm,
        runtime=live.runtime,
        url=live.url,
        lanes={
            lane: ServiceStatus.of_replicas({name: services[name] for name in live.replicas_of(lane)})
            for lane in map(lane_name, live.lanes)
        },
        gateway=services[GATEWAY],
        waived=box.state.waived,
        drift=drifted + strays,
    )


def _service_status(seen: Observed | None, route: LaneRoute | None, has_driver: bool) -> ServiceStatus:
    is_serving = seen and seen.healthy and (seen.is_routed or (has_driver and route and route.provisional))
    state = "serving" if is_serving else "down"
    if route and route.state not in ("serving", "down"):
        if route.state == "asleep" or (route.on_demand and not (has_driver or route.url)):
            state = "down" if route.has_failed else "asleep"
        elif has_driver or (not route.url and watcher_status().state == "running"):
            state = "booting"
    if seen is None:
        return ServiceStatus(healthy=False, running=False, state=state)
    figures = (seen.healthy, seen.running, seen.pid, seen.started_at, seen.restarts)
    return ServiceStatus(*figures, state, seen.instance, workers=seen.workers, pod=seen.pod)


def main(argv: list[str] | None = None) -> int:
    return command.run(show_status, command.parser(__doc__).parse_args(argv).json)


if __name__ == "__main__":
    raise SystemExit(main())
