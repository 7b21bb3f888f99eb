"""Reading one container's settings, in the words of a Compose service."""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.yamlfile import as_list, as_table, as_text, as_texts, is_true
from seatrial.init.env_files import OF_AN_ENGINE, read_env_file
from seatrial.init.launch import Container, ProgramLaunch, PublishedPort, Source, absolute
from seatrial.init.shell import split_words
from seatrial.init.variables import NAME, PLACEHOLDER, Variables, readable
from seatrial.spec.shape import Mount

READ = (
    "image",
    "entrypoint",
    "command",
    "environment",
    "env_file",
    "volumes",
    "ports",
    "gpus",
    "runtime",
    "deploy",
    "devices",
)
SET_BY_SEATRIAL = (
    "container_name",
    "restart",
    "ipc",
    "ulimits",
    "shm_size",
    "logging",
    "healthcheck",
    "network_mode",
    "working_dir",
)
PORT = re.compile(r"(?:(?:\[?(?P<address>.*?)\]?:)?(?P<on_box>[^:]*):)?(?P<inside>\d{1,5})(/tcp)?")
BY_CDI = "nvidia.com/gpu="
LeaveOut = Callable[[str], None]


def read_container(
    label: str, service: dict[str, Any], folder: Path, variables: Variables, source: Source
) -> ProgramLaunch:
    """Return a service's launch. Its texts are expanded already, and `variables` gives what it passes through."""

    def leave_out(what: str) -> None:
        source.leave_out(label, what)

    container = Container(
        as_text(service.get("image"), "image"), workdir=as_text(service.get("working_dir"), "working_dir")
    )
    container.is_on_host_network = service.get("network_mode") == "host"
    container.has_own_entrypoint = service.get("entrypoint") is not None
    words = [word for key in ("entrypoint", "command") for word in _words(service.get(key), key)]
    env = _environment(service, folder, variables, leave_out)
    volumes = as_list(service.get("volumes"), "volumes")
    container.mounts = [mount for volume in volumes if (mount := _mount(volume, folder, leave_out))]
    container.ports = [port for entry in as_list(service.get("ports"), "ports") if (port := _port(entry, leave_out))]
    devices, others = _reserved_devices(service)
    source.leave_out_keys(label, others)
    _read_gpus(service, devices, env, container, leave_out)
    if replaced := [key for key in service if key in SET_BY_SEATRIAL]:
        leave_out(f"{', '.join(replaced)}: Seatrial sets its own")
    source.leave_out_keys(label, [key for key in service if key not in (*READ, *SET_BY_SEATRIAL)])
    return ProgramLaunch(label, words, env, folder, container)


def _words(value: Any, key: str) -> list[str]:
    return split_words(value) if isinstance(value, str) else as_texts(value, key)


def _environment(service: dict[str, Any], folder: Path, variables: Variables, leave_out: LeaveOut) -> dict[str, str]:
    env: dict[str, str] = {}
    for entry in as_list(service.get("env_file"), "env_file"):
        name = as_text(entry.get("path") if isinstance(entry, dict) else entry, "env_file")
        if (path := absolute(folder, name)).is_file():
            values = read_env_file(path, variables)
            env |= {key: value for key, value in values.items() if OF_AN_ENGINE.fullmatch(key)}
            if others := [key for key in values if not OF_AN_ENGINE.fullmatch(key) and re.fullmatch(NAME, key)]:
                leave_out(f"{', '.join(others)} of {name}: add those that the engine needs to `env` or `secrets`")
        else:
            leave_out(f"env_file {readable(name)}: it does not exist, so its variables are unknown")
    given = service.get("environment")
    if not isinstance(given, dict):
        pairs = (entry.partition("=") for entry in as_texts(given, "environment"))
        given = {name: value if equals else None for name, equals, value in pairs}
    for name, value in given.items():
        env[name] = variables.required(name) if value is None else as_text(value, f"environment.{name}")
    return env


def _mount(volume: Any, folder: Path, leave_out: LeaveOut) -> Mount | None:
    if isinstance(volume, dict):
        source, target = (as_text(volume.get(key), f"a volume's {key}") for key in ("source", "target"))
        is_of_box, read_only = volume.get("type") == "bind", is_true(volume.get("read_only"))
    else:
        parts = as_text(volume, "a volume").split(":")
        source, target, mode = ["", parts[0], ""] if len(parts) == 1 else [*parts, ""][:3]
        is_of_box, read_only = source.startswith(("/", ".", "~")), "ro" in mode.split(",")
    if unknown := PLACEHOLDER.search(source + target):
        leave_out(f"the volume at {readable(target)}: {unknown[1]} has no value")
    elif not (is_of_box and source and re.fullmatch("/.+", target)):
        leave_out(f"the volume at {target}: a lane mounts only the box's own files and folders")
    else:
        return Mount(source=str(absolute(folder, source)), target=target.rstrip("/") or "/.", read_only=read_only)
    return None


def _port(entry: Any, leave_out: LeaveOut) -> PublishedPort | None:
    if isinstance(entry, dict):
        entry = ":".join(as_text(entry.get(key), f"a port's {key}") for key in ("host_ip", "published", "target"))
    if found := PORT.fullmatch(entry := as_text(entry, "a port")):
        on_box = int(found["on_box"]) if re.fullmatch(r"\d{1,5}", found["on_box"] or "") else None
        return PublishedPort(found["address"] or "", on_box, int(found["inside"]))
    leave_out(f"the port {readable(entry)}: only the gateway's one port is published")
    return None


def _reserved_devices(service: dict[str, Any]) -> tuple[list[Any], list[str]]:
    """Return the device requests under `deploy`, and its other keys."""
    deploy = as_table(service.get("deploy"), "deploy")
    resources = as_table(deploy.get("resources"), "deploy.resources")
    reservations = as_table(resources.get("reservations"), "deploy.resources.reservations")
    others = [f"deploy.{key}" for key in deploy if key != "resources"]
    others += [f"deploy.resources.{key}" for key in resources if key != "reservations"]
    others += [f"deploy.resources.reservations.{key}" for key in reservations if key != "devices"]
    return as_list(reservations.get("devices"), "devices"), others


def _read_gpus(
    service: dict[str, Any], reserved: list[Any], env: dict[str, str], container: Container, leave_out: LeaveOut
) -> None:
    requests = [*reserved, *as_list(service.get("gpus"), "gpus")]
    devices = [device for device in as_list(service.get("devices"), "devices") if device]
    requests += [{"device_ids": [device]} for device in devices if str(device).startswith(BY_CDI)]
    if any(not str(device).startswith(BY_CDI) for device in devices):
        leave_out("devices: a lane's container gets NVIDIA GPUs, and no other device")
    container.wants_gpu = bool(requests) or service.get("runtime") == "nvidia"
    visible = env.pop("NVIDIA_VISIBLE_DEVICES", "all").split(",")
    cards = [card for request in requests for card in _cards(request)] or visible
    cards = [card.strip().removeprefix(BY_CDI) for card in cards]
    if all(re.fullmatch(r"\d\d?", card) for card in cards):
        container.gpus = [int(card) for card in cards]
    elif cards != ["all"]:
        leave_out("its choice of GPUs: set `gpus` to their numbers in nvidia-smi")


def _cards(request: Any) -> list[str]:
    """Return the cards that a device request names, and none if it takes all. Docker gives a count from the first."""
    if isinstance(request, str):  # as `docker run --gpus` has it
        fields = next(csv.reader([request.strip("'")]), [])
        devices = re.search(r"device=([^=]*?)(,\w+=|$)", ",".join(fields))
        request = (
            {"device_ids": devices[1].split(",")} if devices else {"count": "".join(fields[:1]).removeprefix("count=")}
        )
    if not isinstance(request, dict):
        raise BadInput("a request for GPUs must be a table.")
    count = as_text(request.get("count"), "count")
    by_count = [str(card) for card in range(int(count))] if re.fullmatch(r"\d\d?", count) else []
    return as_texts(request.get("device_ids"), "device_ids") or by_count
