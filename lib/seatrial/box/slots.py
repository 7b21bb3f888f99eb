"""Where a lane's next instance starts. Each slot has a name, and for a process a port, of its own."""

from collections.abc import Collection
from contextlib import suppress

from seatrial.base.errors import CheckFailed
from seatrial.box.preflight import has_fixed_port, require_port
from seatrial.runtimes import RUNTIMES
from seatrial.spec.release import Release, Service

SLOTS = 8  # two are enough, unless other programs have the ports of some


def in_free_slot(release: Release, name: str, taken: Collection[int] = ()) -> Service:
    """Return the lane's service in the first slot that is not taken, and whose port is free."""
    runtime = RUNTIMES[release.runtime]
    reserved = {service.port for service in release.services.values() if runtime.listen_address(service)}
    for slot in sorted(set(range(SLOTS)) - set(taken)):
        service = runtime.in_slot(release.services[name], slot)
        if slot == 0 and has_fixed_port(release, name):  # its boot reports a port that is taken
            return service
        with suppress(CheckFailed):
            require_port(release, service)
            if slot == 0 or not runtime.listen_address(service) or service.port not in reserved:
                return service
    raise CheckFailed(f"{name} has no free port: other programs have all that were tried. Set lanes.{name}.port.")
