"""The `compose` runtime. Compose creates containers; the Docker client inspects and stops them by label.

Going by label means that `status` and `down` need neither the release's file nor its secrets.
"""

import functools
import json
from typing import Any

from seatrial.base import paths, runner
from seatrial.base.console import say
from seatrial.base.errors import CouldNotRun
from seatrial.base.paths import release_folder
from seatrial.base.secrets import secret
from seatrial.runtimes import compose_services
from seatrial.runtimes.compose_file import COMPOSE_FILE, HASH_LABEL, STOP_GRACE_S, write_compose_folder
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY

PROJECT_LABEL = "com.docker.compose.project"
SERVICE_LABEL = "com.docker.compose.service"
BINDS_AS_ROOT = True

lane_service = compose_services.lane_service
gateway_files = compose_services.gateway_files
gateway_service = compose_services.gateway_service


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
    try:
        info = json.loads(runner.run(["docker", "info", "--format", "{{json .}}"], timeout_s=30))
    except CouldNotRun as error:
        info = {"ServerErrors": [str(error)]}
    if info.get("ServerErrors"):
        raise CouldNotRun(f"{info['ServerErrors'][0]}\nStart Docker and join its group, or pass --runtime process.")
    if release.board.gpu_access == "runtime" and "nvidia" not in info["Runtimes"]:
        raise CouldNotRun("Docker has no `nvidia` runtime. Run `sudo nvidia-ctk runtime configure`, then restart it.")
    return {"docker": info["ServerVersion"], "compose": compose_command()[1]}


def prepare(release: Release) -> dict[str, str]:
    programs = {}
    for name, service in release.services.items():
        image = str(service.image)
        if image_id(image) is None:
            if name == GATEWAY:
                argv = [
                    "docker",
                    "build",
                    "--force-rm",
                    "--tag",
                    image,
                    str(release_folder(release.hash) / name),
                ]
            else:
                argv = ["docker", "pull", image]
            say(f"{name}: docker {argv[1]} {image}")
            runner.run(argv, timeout_s=None, progress=True)
        programs[name] = f"{image} {image_id(image)}"
    return programs


def image_id(image: str) -> str | None:
    found = runner.attempt(["docker", "image", "inspect", "--format", "{{.Id}}", image])
    return found.strip() if found else None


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
    )
