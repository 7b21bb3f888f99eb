"""All that differs by runtime, behind `Runtime`. No other package compares a runtime's name."""

import shutil
from collections.abc import Iterable
from subprocess import CompletedProcess
from typing import Protocol, cast

from seatrial.base.errors import CouldNotRun
from seatrial.engines import llamacpp_programs
from seatrial.engines.common import KnownImage
from seatrial.runtimes import compose, kubernetes, process
from seatrial.runtimes.common import ImageNeeds, LaneInputs
from seatrial.runtimes.nodes import WithWorkers
from seatrial.runtimes.observed import Observed
from seatrial.spec.board import Board, RuntimeName
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GatewaySpec, Shape


class Runtime(Protocol):
    BINDS_AS_ROOT: bool  # so it can listen on ports that the user cannot

    def lane_service(self, inputs: LaneInputs) -> Service:
        """Render a lane's service, without its hash."""

    def gateway_files(self, gateway: GatewaySpec) -> dict[str, str]:
        """Return the files that the gateway needs besides its source, by name."""

    def gateway_service(self, gateway: GatewaySpec, files_hash: str) -> Service:
        """Render the gateway's service, without its hash."""

    def in_slot(self, service: Service, slot: int) -> Service:
        """Return a lane's service as it runs in that slot, at an address of its own and with the same hash."""

    def lane_url(self, service: Service) -> str:
        """Return the URL at which the gateway reaches this instance."""

    def listen_address(self, service: Service) -> str | None:
        """Return the address of the box on which the service takes its port, if it takes one there."""

    def store(self, release: Release) -> None:
        """Write the files that `start` needs."""

    def has_argv(self, service: Service, seen: Observed) -> bool:
        """Tell whether what runs was started with the service's argv."""

    def versions(self, release: Release) -> dict[str, str]:
        """Return the versions of the runtime's own parts. Raise CouldNotRun, with the fix, if one is missing."""

    def gpu_access(self, board: Board) -> str | None:
        """Say how services get the GPU, if that needs a toolkit. Raise CheckFailed, with the fix, if they cannot."""

    def image_needs(self, service: Service, known: KnownImage) -> ImageNeeds | None:
        """Return what the service's image needs of the box, if it has one. This pulls nothing."""

    def program_id(self, service: Service) -> str | None:
        """Identify the service's program. Return None if it is not on the box."""

    def run_once(self, service: Service, argv: list[str], timeout_s: float) -> CompletedProcess[str]:
        """Run a command with the service's program, variables, files and GPUs, but without its secrets."""

    def prepare(self, release: Release) -> dict[str, str]:
        """Fetch or build each service's program, and say what it is. Nothing that runs is touched."""

    def program_change(self, service: Service, seen: Observed) -> str | None:
        """Say so if the service would now start on another program than the one that runs. This fetches nothing."""

    def instances(self, name: str | None = None) -> list[Observed]:
        """Return this home's instances as they are now, or only those of the named service."""

    def observe(self, name: str | None = None) -> dict[str, Observed]:
        """Return the newest of those for each service."""

    def start(self, release: Release, service: Service) -> None:
        """Start an instance that does not exist, without waiting for it."""

    def prepare_start(self, release: Release, service: Service) -> None:
        """Do ahead of time what makes this process's next `start` of the service quicker. Nothing runs yet."""

    def undo_prepared(self) -> None:
        """Remove what any `prepare_start` in this home has left."""

    def stop(self, name: str, slot: int | None = None) -> None:
        """Return once nothing is left of the service's instance in that slot, or of any."""

    def kill(self, name: str) -> None:
        """Stop every instance of the service, without the time to end by itself that `stop` gives."""

    def built_images(self, release: Release) -> list[str]:
        """Return the images that Seatrial builds for the release, as against those that it pulls."""

    def image_bytes(self, release: Release, image: str) -> int | None:
        """Return what removing that image would free, or None if it is not on the box or is in use."""

    def remove_image(self, image: str) -> None: ...

    def clean(self) -> None:
        """Remove what the services shared, once all are stopped."""

    def logs(self, name: str, lines: int, slot: int | None = None) -> str:
        """Return the end of the log of the service's instance in that slot, or of its newest."""

    def follow_command(self, name: str, lines: int, slot: int | None = None) -> list[str]: ...


def _with_workers(name: RuntimeName, runtime: Runtime) -> Runtime:
    return cast(Runtime, WithWorkers(name, runtime))


RUNTIMES: dict[RuntimeName, Runtime] = {
    "compose": _with_workers("compose", compose),
    "process": _with_workers("process", process),
    "kubernetes": kubernetes,
}


def observe_all(runtimes: Iterable[RuntimeName], if_present: Iterable[RuntimeName] = ()) -> list[Observed]:
    """List the instances of these runtimes. One that cannot be asked is an error: unknown must not read as empty."""
    required, observed = set(runtimes), list[Observed]()
    for name in sorted({*required, *if_present}):
        try:
            observed += RUNTIMES[name].instances()
        except CouldNotRun:
            if name in required:
                raise
    return observed


def find_instance(runtime: RuntimeName, name: str, slot: int) -> Observed | None:
    return next((seen for seen in RUNTIMES[runtime].instances(name) if seen.slot == slot), None)


def runs_containers(runtime: RuntimeName) -> bool:
    return runtime != runtime_for(containers=False)


def runtime_for(*, containers: bool) -> RuntimeName:
    return "compose" if containers else "process"


def can_run_as_process(program: str) -> bool:
    """Tell whether the program is installed, or is one that Seatrial fetches."""
    return program == llamacpp_programs.SERVER or bool(shutil.which(program))


def is_in_cluster(runtime: str | None) -> bool:
    return runtime == "kubernetes"


def default_runtime(shape: Shape, board: Board) -> RuntimeName:
    return shape.runtime or ("kubernetes" if shape.kubernetes else board.runtime)
