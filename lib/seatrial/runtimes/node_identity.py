"""What a node runs: its engine and its weights. All nodes of a lane must agree on them, at every boot."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base import paths
from seatrial.base.console import plain
from seatrial.base.errors import CouldNotRun
from seatrial.base.files import content_hash, file_hash, write_json
from seatrial.engines import ENGINES
from seatrial.engines.vllm_nodes import version_command
from seatrial.runtimes.compose_images import image_layers
from seatrial.spec.release import Release, Service

if TYPE_CHECKING:
    from seatrial.runtimes import Runtime

TIMEOUT_S = 180
FIXES = {"image": "Pin `image`, or install the same version", "weights": "Pin `revision`, or copy the files"}


def identity_differences(head: dict[str, str], worker: dict[str, str]) -> dict[str, str]:
    differing = [key for key in worker if worker[key] != head[key]]
    return {key: f"it has {worker[key]}, and this box has {head[key]}. {FIXES[key]}" for key in differing}


def node_identity(runtime: Runtime, release: Release, name: str) -> dict[str, str]:
    """Name the lane's engine and its weights, in words that are the same on two boxes only if those are."""
    lane, service = release.shape.lanes[name], release.services[name]
    origins = ENGINES[lane.engine].fetch_model(lane, release.models[name])
    weights = [
        f"{Path(origin).name} {_files_hash(Path(origin))}" if origin.startswith("/") else origin for origin in origins
    ]
    image = (
        f"{service.image} with layers {image_layers(service.image)}" if service.image else _version(runtime, service)
    )
    return {"image": image, "weights": ", ".join(weights)}


def _version(runtime: Runtime, service: Service) -> str:
    done = runtime.run_once(service, version_command(service.command), TIMEOUT_S)
    versions = [
        line.strip() for line in plain(done.stdout).splitlines() if line[:1].isdigit() and " " not in line.strip()
    ]
    if done.returncode or not versions:
        raise CouldNotRun(f"{service.name}: its engine did not print its version, so its nodes cannot be compared.")
    return f"version {versions[-1]}"


def _files_hash(model: Path) -> str:
    """Hash every byte, once for each state of the files: two fine-tunes may differ in one layer alone."""
    found = [path for path in sorted(model.rglob("*")) if path.is_file()] if model.is_dir() else [model]
    files = {str(path.relative_to(model)): path for path in found if "/." not in f"/{path.relative_to(model)}"[:-1]}
    state: list[Any] = [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in files.values()]
    stored = paths.cache() / "hashes" / f"{content_hash(state)}.json"
    with suppress(OSError, ValueError):
        return str(json.loads(stored.read_text()))
    digest = content_hash({name: file_hash(path) for name, path in files.items()})
    with suppress(OSError):
        write_json(stored, digest)
    return digest
