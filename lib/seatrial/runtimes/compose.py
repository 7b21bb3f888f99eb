"""The `compose` runtime. Compose creates containers; the Docker client inspects and stops them by label.

Going by label means that `status` and `down` need neither the release's file nor its secrets.
"""

import functools
import json
from collections.abc import Collection
from typing import Any

from seatrial.base import paths, runner
from seatrial.base.console import say
from seatrial.base.errors import CouldNotRun
from seatrial.base.paths import release_folder
from seatrial.base.secrets import secret
from seatrial.engines import ENGINES
from seatrial.engines.common import CONTAINER_HUB, python_health_command, socket_health_command
from seatrial.engines.vllm_nodes import socket_arguments
from seatrial.engines.vllm_six_bit import with_plugin
from seatrial.runtimes.common import LaneInputs, render_gateway, write_gateway_files
from seatrial.runtimes.compose_file import (
    GATEWAY_MOUNT,
    HASH_LABEL,
    STOP_GRACE_S,
    instance_yaml,
    socket_name,
    write_compose_folder,
)
from seatrial.runtimes.compose_file import lane_url as lane_url
from seatrial.runtimes.compose_images import docker_info, image_id
from seatrial.runtimes.compose_images import gpu_access as gpu_access
from seatrial.runtimes.compose_images import image_bytes as image_bytes
from seatrial.runtimes.compose_images import image_needs as image_needs
from seatrial.runtimes.compose_images import program_id as program_id
from seatrial.runtimes.compose_images import remove_image as remove_image
from seatrial.runtimes.compose_images import run_once as run_once
from seatrial.runtimes.observed import Observed, newest_of_each
from seatrial.spec.release import Release, Service, instance_name, split_instance_name
from seatrial.spec.replicas import lane_name
from seatrial.spec.shape import GATEWAY, GatewaySpec, LaneSpec, Mount

PROJECT_LABEL = "com.docker.compose.project"
SERVICE_LABEL = "com.docker.compose.service"
BINDS_AS_ROOT = True
CONTAINER_PORT = 8000
GATEWAY_PACKAGES = "httptools==0.9.0 prometheus-client==0.27.0 uvloop==0.24.0"
LANE_SOCKETS = "/run/seatrial"
DOCKERFILE = """\
FROM {base_image}
RUN python3 -c "import httptools, prometheus_client, uvloop" 2>/dev/null \\
 || python3 -m pip install --no-cache-dir {packages}
COPY seatrial_gateway /seatrial_gateway
COPY gateway.py /gateway.py
"""
# A container that is only `created` has never run, and is no instance.
STARTED = ("running", "restarting", "paused", "exited", "removing", "dead")

_prepared: dict[tuple[str, str], str] = {}  # by instance and hash: the container that this process has created for it


def lane_service(inputs: LaneInputs) -> Service:
    name, lane, adapter = inputs.name, inputs.lane, inputs.adapter
    engine, port = ENGINES[lane.engine], lane.port or CONTAINER_PORT
    model, needed = engine.model_mounts(lane, inputs.model, inputs.overlay)
    needed += [(adapter.folder, adapter.folder)] if adapter else []
    needed += [(path, path) for path in (inputs.plugin.folder, inputs.plugin.scales)] if inputs.plugin else []
    health_url = f"http://127.0.0.1:{port}/health"
    service = Service(
        name=name,
        image=inputs.image,
        command=inputs.command_in_image,
        arguments=engine.arguments(
            lane_name(name), lane, model, "127.0.0.1" if lane.workers else "0.0.0.0", port, adapter
        ),
        port=port,
        env=with_plugin(engine.environment(CONTAINER_HUB) | lane.env, inputs.plugin),
        secrets=dict.fromkeys(lane.secrets, True),
        # Read-only, so that no container leaves root-owned lock files for a later download to trip on.
        mounts=[*(Mount(source=source, target=target) for source, target in needed), *inputs.mounts],
        gpu_access=inputs.board.gpu_access,
        gpus=lane.gpus,
        health_url=health_url,
        health_command=engine.health_command(health_url),
        boot_timeout_s=lane.boot_timeout_s,
    )
    return _as_head(service, lane) if lane.workers else service


def _as_head(service: Service, lane: LaneSpec) -> Service:
    """A node is on its box's own network. So the head serves its API on a socket, which only the gateway is given."""
    folder = Mount(source=str(paths.sockets_folder()), target=LANE_SOCKETS, read_only=False)
    path = f"{LANE_SOCKETS}/{socket_name(service)}"
    return service.model_copy(
        update={"workers": lane.workers, "link": lane.link, "is_node": True, "mounts": [folder, *service.mounts]}
        | {"arguments": [*service.arguments, *socket_arguments(path)], "health_command": socket_health_command(path)}
    )


def gateway_files(gateway: GatewaySpec) -> dict[str, str]:
    return {"Dockerfile": DOCKERFILE.format(base_image=gateway.base_image, packages=GATEWAY_PACKAGES)}


def gateway_service(gateway: GatewaySpec, files_hash: str) -> Service:
    health_url = f"http://127.0.0.1:{gateway.port}/health"
    return render_gateway(
        gateway,
        bind="0.0.0.0",
        folder=GATEWAY_MOUNT,
        flags=[] if gateway.is_exposed else ["--behind-published-port"],
        image=f"seatrial-gateway:{files_hash}",
        command=["python3", "/gateway.py"],
        # The folder, since the mount of a file would not show the one that replaces it.
        mounts=[Mount(source=str(paths.routing_folder()), target=str(GATEWAY_MOUNT))],
        health_url=health_url,
        health_command=python_health_command(health_url),
    )


def in_slot(service: Service, slot: int) -> Service:
    return service.model_copy(update={"slot": slot})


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
    paths.routing_folder().mkdir(parents=True, exist_ok=True)  # the gateway mounts it
    for name, service in release.services.items():
        image = str(service.image)
        if image_id(image) is None:
            if name == GATEWAY:
                argv = ["docker", "build", "--force-rm", "--tag", image, str(write_gateway_files(release))]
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


def instances(name: str | None = None) -> list[Observed]:
    while ids := _containers(name, states=STARTED):
        try:
            return [*map(_observed, json.loads(runner.run(["docker", "inspect", *ids])))]
        except CouldNotRun:
            if ids == _containers(name, states=STARTED):  # else one was removed meanwhile, as when a lane sleeps
                raise
    return []


def observe(name: str | None = None) -> dict[str, Observed]:
    return newest_of_each(instances(name))


def start(release: Release, service: Service) -> None:
    if service.workers:
        paths.sockets_folder().mkdir(parents=True, exist_ok=True)
        (paths.sockets_folder() / socket_name(service)).unlink(missing_ok=True)  # a killed engine leaves it
    container = _prepared.pop((service.instance, service.hash), None)
    if container is None or runner.attempt(["docker", "start", container], timeout_s=300) is None:
        _compose_up(release, service, "--detach")


def prepare_start(release: Release, service: Service) -> None:
    """Create the container, since Compose takes longer over that than Docker does to start it."""
    _compose_up(release, service, "--no-start")
    for container in _containers(service.name, service.slot, ["created"]):
        _prepared[service.instance, service.hash] = container


def undo_prepared() -> None:
    _prepared.clear()
    _remove(_containers(None, states=["created"]))


def _compose_up(release: Release, service: Service, how: str) -> None:
    """Run Compose on a file of the instance alone, which needs no room on the disk."""
    project = ["--project-name", paths.project(), "--project-directory", str(release_folder(release.hash))]
    env = {name: secret(name) for name in service.secrets}
    env |= {"COMPOSE_IGNORE_ORPHANS": "true", "COMPOSE_REMOVE_ORPHANS": "false"}  # to this file, the others are orphans
    argv = [*compose_command()[0], *project, "--file", "-", "up", how, "--no-build"]
    runner.run(argv, env=env, timeout_s=300, feed=instance_yaml(release, service))


def stop(name: str, slot: int | None = None) -> None:
    if ids := _containers(name, slot):
        # An engine in its boot has no handler for SIGTERM yet, and as a container's first process it ignores that.
        booting = [] if name == GATEWAY else _containers(name, slot, health="starting")
        if up := [container for container in ids if container not in booting]:
            runner.run(["docker", "stop", "-t", str(STOP_GRACE_S), *up])
        _remove(ids)


def kill(name: str) -> None:
    _remove(_containers(name))


def _remove(containers: list[str]) -> None:
    if containers:
        runner.run(["docker", "rm", "--force", "--volumes", *containers])


def built_images(release: Release) -> list[str]:
    return [str(release.services[GATEWAY].image)]


def clean() -> None:
    undo_prepared()
    label = f"label={PROJECT_LABEL}={paths.project()}"
    if networks := runner.run(["docker", "network", "ls", "--quiet", "--filter", label]).split():
        runner.run(["docker", "network", "rm", *networks])


def logs(name: str, lines: int, slot: int | None = None) -> str:
    ids = _containers(name, slot)
    return runner.run(["docker", "logs", "--tail", str(lines), ids[0]], merge_stderr=True) if ids else ""


def follow_command(name: str, lines: int, slot: int | None = None) -> list[str]:
    return ["docker", "logs", "--follow", "--tail", str(lines), *_containers(name, slot)[:1]]


def _containers(name: str | None, slot: int | None = None, states: Collection[str] = (), health: str = "") -> list[str]:
    """Return the ids of this home's containers, or of one service's or one instance's, the newest first."""
    labels = [f"{PROJECT_LABEL}={paths.project()}", "com.docker.compose.oneoff=False"]
    labels += [f"{SERVICE_LABEL}={instance_name(name, slot)}"] if name and slot is not None else []
    columns = f'--format={{{{.ID}}}} {{{{.Label "{SERVICE_LABEL}"}}}}'
    filters = [*(f"--filter=label={label}" for label in labels), *(f"--filter=status={state}" for state in states)]
    filters += [f"--filter=health={health}"] if health else []
    listed = runner.run(["docker", "ps", "--all", columns, *filters])
    rows = [line.partition(" ") for line in listed.splitlines()]
    return [container for container, _, instance in rows if name in (None, split_instance_name(instance)[0])]


def _observed(container: dict[str, Any]) -> Observed:
    state, config = container["State"], container["Config"]
    running = state["Status"] == "running"
    health = state.get("Health", {}).get("Status")
    if running and health == "starting":  # run the same check now, instead of waiting for Docker's next turn
        argv = ["docker", "exec", container["Id"], *config["Healthcheck"]["Test"][1:]]
        health = "starting" if runner.attempt(argv) is None else "healthy"
    bindings = (container["HostConfig"]["PortBindings"] or {}).values()
    name, slot = split_instance_name(config["Labels"][SERVICE_LABEL])
    return Observed(
        name=name,
        slot=slot,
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
