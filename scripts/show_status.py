"""Show the live release and the health of each lane.

python scripts/show_status.py --json
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from seatrial import command
from seatrial.box import read_box
from seatrial.changes import drift
from seatrial.runtimes.observed import Observed
from seatrial.shape import GATEWAY
from seatrial.verdict import Verdict, passes_if


@dataclass
class ServiceStatus:
    healthy: bool
    running: bool
    pid: int | None = None
    started_at: str | None = None
    restarts: int | None = None

    def __str__(self) -> str:
        if not self.running:
            return "not running"
        return f"{'healthy' if self.healthy else 'NOT healthy'}, pid {self.pid}, since {self.started_at!s:.19}Z"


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

    def text(self) -> str:
        lines = ["No release is live."]
        if self.release:
            arm = f" with arm {self.arm}" if self.arm else ""
            lines = [f"{self.shape}{arm} ({self.release}) at {self.url}, runtime {self.runtime}"]
            lines += [f"  {name}: {each}" for name, each in {**self.lanes, GATEWAY: self.gateway}.items()]
        if self.drift:
            lines += ["Drift, which a rollout mends:", *(f"  {each}" for each in self.drift)]
        return "\n".join(lines)


def show_status() -> Status:
    box = read_box()
    live = box.live
    ours = {s.name: s for s in box.observed if live and s.runtime == live.runtime and s.name in live.services}
    strays = [f"{s.name}: it belongs to no live release" for s in box.observed if ours.get(s.name) is not s]
    if live is None:
        return Status("fail" if strays else None, drift=strays)
    services = {name: _service_status(ours.get(name)) for name in live.services}
    drifted = [f"{name}: {each}" for name, service in live.services.items() for each in drift(service, ours.get(name))]
    return Status(
        verdict=passes_if(all(each.healthy for each in services.values()) and not (drifted or strays)),
        release=live.hash,
        shape=live.name,
        arm=live.arm,
        runtime=live.runtime,
        url=live.url,
        lanes={name: services[name] for name in live.lanes},
        gateway=services[GATEWAY],
        drift=drifted + strays,
    )


def _service_status(seen: Observed | None) -> ServiceStatus:
    if seen is None:
        return ServiceStatus(healthy=False, running=False)
    return ServiceStatus(seen.healthy, seen.running, seen.pid, seen.started_at, seen.restarts)


def main(argv: list[str] | None = None) -> int:
    return command.run(show_status, command.parser(__doc__).parse_args(argv).json)


if __name__ == "__main__":
    sys.exit(main())
