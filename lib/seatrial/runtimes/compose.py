"""The `compose` runtime. Compose creates containers; the Docker client inspects and stops them by label.

Going by label means that `status` and `down` need neither the release's file nor its secrets.
"""

import functools
import json
from typing import Any

from seatrial.base import paths, runner
from seatrial.base.console import say
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.paths import release_folder
from seatrial.base.secrets import secret
from seatrial.engines import ENGINES
from seatrial.engines.common import CONTAINER_HUB, known_image, python_health_command
from seatrial.runtimes.common import LaneInputs, render_gateway
from seatrial.runtimes.compose_file import COMPOSE_FILE, HASH_LABEL, STOP_GRACE_S, write_compose_folder
from seatrial.runtimes.compose_images import docker_info, image_id
from seatrial.runtimes.compose_images import gpu_access as gpu_access
from seatrial.runtimes.compose_images import image_needs as image_needs
from seatrial.runtimes.compose_images import program_id as program_id
from seatrial.runtimes.compose_images import run_once as run_once
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY, GatewaySpec, Mount, Shape

PROJECT_LABEL = "com.docker.compose.project"
SERVICE_LABEL = "com.docker.compose.service"
BINDS_AS_ROOT = True
CONTAINER_PORT = 8000
GATEWAY_AIOHTTP = "aiohttp==3.14.5"
DOCKERFILE = """\
FROM {base_image}
RUN python3 -c "import aiohttp" 2>/dev/null || python3 -m pip install --no-cache-dir {aiohttp}
COPY gateway.py /gateway.py
"""


def lane_service(inputs: LaneInputs) -> Service:
    name, lane, adapter = inputs.name, inputs.lane, inputs.adapter
    engine, port = ENGINES[lane.engine], lane.port or CONTAINER_PORT
    image = lane.image or inputs.board.images.get(lane.engine)
    if image is None:
        raise BadInput(f"{inputs.shape_path}: lanes.{name}.image: missing, and the board has none. Name an image.")
    model, needed = engine.model_mounts(lane, inputs.model, inputs.overlay)
    needed += [(adapter.folder, adapter.folder)] if adapter else []
    health_url = f"http://127.0.0.1:{port}/health"
    return Service(
        name=name,
        image=image,
        command=lane.command or known_image(image, engine.KNOWN_IMAGES).command or engine.CONTAINER_COMMAND,
        arguments=engine.arguments(name, lane, model, "0.0.0.0", port, adapter),
        port=port,
        env=engine.environment(CONTAINER_HUB) | lane.env,
        secrets=dict.fromkeys(lane.secrets, True),
        # Read-only, so that no container leaves root-owned lock files for a later download to trip on.
        mounts=[*(Mount(source=source, target=target) for source, target in needed), *inputs.mounts],
        gpu_access=inputs.board.gpu_access,
        gpus=lane.gpus,
        health_url=health_url,
        health_command=engine.health_command(health_url),
        boot_timeout_s=lane.boot_timeout_s,
    )


def gateway_files(gateway: GatewaySpec) -> dict[str, str]:
    return {"Dockerfile": DOCKERFILE.format(base_image=gateway.base_image, aiohttp=GATEWAY_AIOHTTP)}


def gateway_service(shape: Shape, lanes: dict[str, Service], files_hash: str) -> Service:
    health_url = f"http://127.0.0.1:{shape.gateway.port}/health"
    return render_gateway(
        shape,
        {name: f"http://{name}:{service.port}" for name, service in lanes.items()},
        bind="0.0.0.0",
        flags=[] if shape.gateway.is_exposed else ["--behind-published-port"],
        image=f"seatrial-gateway:{files_hash}",
        command=["python3", "/gateway.py"],
        health_url=health_url,
        health_command=python_health_command(health_url),
    )


def listen_address(service: Service) -> str | None:
    return service.publish_on


def store(release: Release) -> None:
    write_compose_folder(release, release_folder(release.hash))


def has_argv(service: Service, seen: Observed) -> bool:
    return seen.argv == service.argv


@functools.cache
def compose_command() -> tuple[tuple[str, ...], str]:
    """Return the argv of Compose, as a plugin or standalone, and its version."""
    for command in (("docker", "compose"), ("docker-compose",)):
        version = runner.attempt([*command, "version", "--short"])
        if version and not version.startswith("1."):
            return command, version.strip()
    raise CouldNotRun("Docker Compose 2 or newer was not found. Install it, or pass --runtime process.")


def versions(release: Release) -> dict[str, str]:
    return {"docker": docker_info()["ServerVersion"], "compose": compose_command()[1]}


def prepare(release: Release) -> dict[str, str]:
    programs = {}
    for name, service in release.services.items():
        image = str(service.image)
        if image_id(image) is None:
            if name == GATEWAY:
                argv = ["docker", "build", "--force-rm", "--tag", image, str(release_folder(release.hash) / name)]
            else:
                argv = ["docker", "pull", image]
            say(f"{name}: docker {argv[1]} {image}")
            runner.run(argv, timeout_s=None, progress=True)
        programs[name] = f"{image} {image_id(image)}"
    return programs


def program_change(service: Service, seen: Observed) -> str | None:
    found = image_id(str(service.image))
    is_same = found is None or seen.program in (None, f"{service.image} {found}")
    return None if is_same else f"its image, {service.image}, was replaced since it started"


def observe(name: str | None = None) -> dict[str, Observed]:
    ids = _containers(name)
    containers = json.loads(runner.run(["docker", "inspect", *ids])) if ids else []
    return {seen.name: seen for seen in map(_observed, containers)}


def start(release: Release, service: Service) -> None:
    file = release_folder(release.hash) / COMPOSE_FILE
    command = [*compose_command()[0], "--project-name", paths.project(), "--file", str(file)]
    # Compose fills in the whole file, whichever service it starts.
    secrets = {name: secret(name) for service in release.services.values() for name in service.secrets}
    runner.run([*command, "up", "--detach", "--no-deps", "--no-build", service.name], env=secrets, timeout_s=300)


def stop(name: str) -> None:
    if ids := _containers(name):
        runner.run(["docker", "stop", "-t", str(STOP_GRACE_S), *ids])
        runner.run(["docker", "rm", "--force", "--volumes", *ids])


def clean() -> None:
    label = f"label={PROJECT_LABEL}={paths.project()}"
    if networks := runner.run(["docker", "network", "ls", "--quiet", "--filter", label]).split():
        runner.run(["docker", "network", "rm", *networks])


def logs(name: str, lines: int) -> str:
    ids = _containers(name)
    return runner.run(["docker", "logs", "--tail", str(lines), ids[0]], merge_stderr=True) if ids else ""


def follow_command(name: str, lines: int) -> list[str]:
    return ["docker", "logs", "--follow", "--tail", str(lines), *_containers(name)[:1]]


def _containers(name: str | None) -> list[str]:
    labels = [f"{PROJECT_LABEL}={paths.project()}", "com.docker.compose.oneoff=False"]
    labels += [f"{SERVICE_LABEL}={name}"] if name else []
    return runner.run(["docker", "ps", "--all", "--quiet", *(f"--filter=label={label}" for label in labels)]).split()


def _observed(container: dict[str, Any]) -> Observed:
    state, config = container["State"], container["Config"]
    running = state["Status"] == "running"
    health = state.get("Health", {}).get("Status")
    if running and health == "starting":  # run the same check now, instead of waiting for Docker's next turn
        argv = ["docker", "exec", container["Id"], *config["Healthcheck"]["Test"][1:]]
        health = "starting" if runner.attempt(argv) is None else "healthy"
    bindings = (container["HostConfig"]["PortBindings"] or {}).values()
    return Observed(
        name=config["Labels"][SERVICE_LABEL],
        runtime="compose",
        hash=config["Labels"].get(HASH_LABEL, ""),
        running=running,
        healthy=running and health == "healthy",
        started_at=state["StartedAt"],
        restarts=container["RestartCount"],
        exit_code=None if running else state["ExitCode"],
        pid=state["Pid"] or None,
        image=config["Image"],
        argv=[container["Path"], *container["Args"]],
        ports=[int(published["HostPort"]) for binding in bindings for published in binding if published["HostPort"]],
        env=dict(pair.partition("=")[::2] for pair in config["Env"] or []),
        program=f"{config['Image']} {container['Image']}",
    )
