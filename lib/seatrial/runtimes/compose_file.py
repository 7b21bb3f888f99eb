"""Writing a release as one flat Compose file, and one of its instances as a file of its own."""

import io
import itertools
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.files import content_hash, write_whole
from seatrial.engines import ENGINES
from seatrial.runtimes.common import route_table, write_gateway_files
from seatrial.spec.release import ROUTES_FLAG, Release, Service
from seatrial.spec.shape import GATEWAY

HASH_LABEL = "seatrial.hash"
STOP_GRACE_S = 30
STACK_BYTES = 64 * 2**20
GPU_ULIMITS = {"memlock": -1, "stack": STACK_BYTES}
GATEWAY_MOUNT = Path("/etc/seatrial")
RDMA_DEVICES = Path("/dev/infiniband")
COMPOSE_FILE = "compose.yaml"
# A new volume takes the mode of the image's folder, and this is one that every user may write to.
COMPILE_CACHE = "/var/tmp"


def compose_yaml(release: Release, project: str) -> str:
    text = as_yaml(compose_document(release, project))
    return f"# Release {release.hash}, rendered by Seatrial. Edit the shape, not this file.\n{text}"


def instance_yaml(release: Release, service: Service) -> str:
    """Return a Compose file of one instance, as a rollout starts it."""
    return as_yaml(_document(release, paths.project(), [service]))


def compose_document(release: Release, project: str) -> dict[str, Any]:
    """Return the whole release, for a plain `docker compose up`."""
    services = [*(release.services[name] for name in release.lanes), _gateway_with_own_routes(release)]
    document = _document(release, project, services)
    # A chain, so that each boots alone, and a plain `up` boots as a rollout does.
    for before, name in itertools.pairwise([*release.always_on, GATEWAY]):
        document["services"][name]["depends_on"] = {before: {"condition": "service_healthy"}}
    for name in release.on_demand:  # no watcher makes room for them here, so they start only when they are named
        document["services"][name]["profiles"] = ["on-demand"]
    document["services"][GATEWAY]["build"] = {"context": f"./{GATEWAY}"}
    return document


def lane_url(service: Service) -> str:
    if service.is_node:
        return f"unix:{GATEWAY_MOUNT / paths.sockets_folder().name / socket_name(service)}"
    return f"http://{_host(service.instance)}:{service.port}"


def socket_name(service: Service) -> str:
    return f"{service.name}.sock"


def _host(instance: str) -> str:
    """Return the instance's host name. A dotted one could be looked up outside, and digits are an address."""
    is_plain = "." not in instance and not re.fullmatch(r"\d+|0x[\da-f]+", instance)
    return instance if is_plain else f"{instance.lower().replace('.', '-')}-{content_hash(instance)[:6]}"


def _gateway_with_own_routes(release: Release) -> Service:
    """Put the routes in the gateway's argv: the box's routes file may be of another release, or of none."""
    gateway = release.services[GATEWAY]
    if not release.has_routes_file:
        return gateway
    table = route_table(release, {name: (name, lane_url(release.services[name])) for name in release.lanes})
    lanes = {
        name: {key: value for key, value in asdict(lane).items() if value and key not in ("name", "state")}
        for name, lane in table.lanes.items()
    }
    flags = ["--lanes", json.dumps(lanes), f"--hold-s={table.hold_s:g}", f"--read-timeout-s={table.read_timeout_s:g}"]
    flags += [f"--cors-origin={origin}" for origin in table.cors_origins]
    at = gateway.arguments.index(ROUTES_FLAG)
    return gateway.model_copy(update={"arguments": [*gateway.arguments[:at], *flags, *gateway.arguments[at + 2 :]]})


def _document(release: Release, project: str, instances: list[Service]) -> dict[str, Any]:
    services: dict[str, Any] = {}
    volumes: dict[str, Any] = {}
    for service in instances:
        entry = services[service.instance] = _service(service)
        if caches := _compile_caches(release, service):
            volume = f"{service.name}-compiled"
            volumes[volume] = {}
            entry["environment"] = caches | entry["environment"]
            entry["volumes"].insert(0, {"type": "volume", "source": volume, "target": COMPILE_CACHE})
    return {"name": project, "services": services} | ({"volumes": volumes} if volumes else {})


def as_yaml(document: dict[str, Any]) -> str:
    from ruamel.yaml import YAML

    yaml, text = YAML(), io.StringIO()
    yaml.width = 2**31  # never fold a value across lines
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_quoted(document), text)
    return text.getvalue()


def _compile_caches(release: Release, service: Service) -> dict[str, str]:
    """Return the variables that keep what a lane compiles. They change no answer, so its hash leaves them out."""
    lane = release.shape.lanes.get(service.name)
    if lane is None or any(mount.target.rstrip("/") in ("/var", COMPILE_CACHE) for mount in service.mounts):
        return {}
    writable = [mount.target for mount in service.mounts if not mount.read_only]
    return {
        variable: f"{COMPILE_CACHE}/{Path(folder).name.lstrip('.')}"
        for variable, folder in ENGINES[lane.engine].COMPILE_CACHES.items()
        if not any(map(Path("/root", folder).is_relative_to, writable))  # the lane's own mount keeps that one
    }


def _service(service: Service) -> dict[str, Any]:
    secrets = {
        name: f"${{{name}:?set {name}}}" if required else f"${{{name}:-}}" for name, required in service.secrets.items()
    }
    entry: dict[str, Any] = {
        "image": _literal(service.image or ""),
        "entrypoint": [_literal(word) for word in service.command],
        "command": [_literal(word) for word in service.arguments],
        "environment": {name: _literal(value) for name, value in sorted(service.env.items())} | secrets,
        "volumes": [
            {
                "type": "bind",
                "source": _literal(mount.source),
                "target": _literal(mount.target),
                "read_only": mount.read_only,
            }
            for mount in service.mounts
        ],
        "labels": {HASH_LABEL: service.hash},
        "restart": "unless-stopped",
        "stop_grace_period": f"{STOP_GRACE_S}s",
        "healthcheck": {
            "test": ["CMD", *service.health_command],
            "interval": "5s",
            "timeout": "10s",
            "retries": 6,
            "start_period": f"{service.boot_timeout_s}s",
        },
        "logging": {"driver": "json-file", "options": {"max-size": "20m", "max-file": "3"}},
    }
    if not service.health_command:  # a worker's node serves nothing
        entry["healthcheck"] = {"disable": True}
    if service.is_node:
        entry |= {"network_mode": "host", "restart": "no"}
        entry |= {"devices": [str(RDMA_DEVICES)], "cap_add": ["IPC_LOCK"]} if RDMA_DEVICES.exists() else {}
    elif (host := _host(service.instance)) != service.instance:
        entry["networks"] = {"default": {"aliases": [host]}}
    if service.publish_on:
        entry["ports"] = [{"host_ip": service.publish_on, "published": str(service.port), "target": service.port}]
    if service.gpu_access != "none":
        entry |= {"ipc": "host", "ulimits": dict(GPU_ULIMITS)}
    if service.gpu_access == "runtime":
        entry["runtime"] = "nvidia"
        entry["environment"] |= {"NVIDIA_VISIBLE_DEVICES": ",".join(map(str, service.gpus))} if service.gpus else {}
    if service.gpu_access == "reservation":
        which = {"device_ids": [str(gpu) for gpu in service.gpus]} if service.gpus else {"count": "all"}
        gpus = {"driver": "nvidia", **which, "capabilities": ["gpu"]}
        entry["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    return {key: value for key, value in entry.items() if value}


def _literal(text: str) -> str:
    """Escape `$`, which Compose would expand."""
    return text.replace("$", "$$")


def _quoted(value: Any) -> Any:
    """Quote every string, and each key that YAML 1.1 might read as a number or a truth value."""
    from ruamel.yaml.scalarstring import DoubleQuotedScalarString

    if isinstance(value, dict):
        retyped = re.compile(r"[^a-z].*|y|n|yes|no|on|off|true|false|null", re.IGNORECASE)
        return {_quoted(key) if retyped.fullmatch(key) else key: _quoted(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_quoted(inner) for inner in value]
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value


def write_compose_folder(release: Release, folder: Path) -> None:
    """Write all that a plain `docker compose up` needs in that folder."""
    write_gateway_files(release, folder / GATEWAY)
    write_whole(folder / COMPOSE_FILE, compose_yaml(release, paths.project()))
