"""Writing a release as one flat Compose file."""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from seatrial.base import paths
from seatrial.base.files import write_whole
from seatrial.engines import ENGINES
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY

HASH_LABEL = "seatrial.hash"
STOP_GRACE_S = 30
STACK_BYTES = 64 * 2**20
GPU_ULIMITS = {"memlock": -1, "stack": STACK_BYTES}
COMPOSE_FILE = "compose.yaml"
# A new volume takes the mode of the image's folder, and this is one that every user may write to.
COMPILE_CACHE = "/var/tmp"


def compose_yaml(release: Release, project: str) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 2**31  # never fold a value across lines
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_quoted(compose_document(release, project)), text)
    return f"# Release {release.hash}, rendered by Seatrial. Edit the shape, not this file.\n{text.getvalue()}"


def compose_document(release: Release, project: str) -> dict[str, Any]:
    services: dict[str, Any] = {}
    volumes: dict[str, Any] = {}
    before = None
    for name, service in release.services.items():
        services[name] = _service(service)
        if caches := _compile_caches(release, service):
            volumes[f"{name}-compiled"] = {}
            services[name]["environment"] = caches | services[name]["environment"]
            services[name]["volumes"].insert(
                0, {"type": "volume", "source": f"{name}-compiled", "target": COMPILE_CACHE}
            )
        if before:  # a chain, so that each boots alone, and a plain `up` boots as a rollout does
            services[name]["depends_on"] = {before: {"condition": "service_healthy"}}
        before = name
    return {"name": project, "services": services} | ({"volumes": volumes} if volumes else {})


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
    if service.name == GATEWAY:
        entry["build"] = {"context": f"./{GATEWAY}"}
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
    if isinstance(value, dict):
        retyped = re.compile(r"[^a-z].*|y|n|yes|no|on|off|true|false|null", re.IGNORECASE)
        return {_quoted(key) if retyped.fullmatch(key) else key: _quoted(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_quoted(inner) for inner in value]
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value


def write_compose_folder(release: Release, folder: Path) -> None:
    """Write all that a plain `docker compose up` needs in that folder."""
    for name, text in release.gateway_files.items():
        write_whole(folder / GATEWAY / name, text)
    write_whole(folder / COMPOSE_FILE, compose_yaml(release, paths.project()))
