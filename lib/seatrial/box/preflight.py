"""Preflight: finding what would make a rollout fail, before anything is fetched or stopped."""

import errno
import socket
from collections.abc import Iterator
from pathlib import Path

from seatrial.base import paths
from seatrial.base.errors import BadInput, CheckFailed
from seatrial.base.secrets import API_KEY, api_key, secret, secrets_file
from seatrial.box.changes import changed_files
from seatrial.box.live import Box
from seatrial.engines import ENGINES
from seatrial.models.checkpoint import missing_shard
from seatrial.models.hub import gguf_parts
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.board import can_act_as, read_machine
from seatrial.spec.lane_paths import path_on_box
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY

RELATIVE_HINT = (
    " A flag's text reaches the engine unchanged, so give a file beside the shape in `mounts`, and name its target."
)


def require_all(release: Release, copied_files: dict[str, bytes], box: Box) -> None:
    require_board(release)
    require_files(release, copied_files)
    require_secrets(release, box.observed, may_drop_key=API_KEY in box.secrets_to_undo())
    if box.live:  # a restore takes its other secrets from what runs
        require_key_if_exposed(box.live)


def require_board(release: Release) -> None:
    if release.board.gpu_access == "none" or release.cluster:
        return
    machine = read_machine()
    if not can_act_as(machine, release.board):
        raise BadInput(
            f"{release.name} is for the board {release.shape.board!r}, and this machine is not one "
            f"({machine.describe()}).\nTo see what it would do there, run `seatrial plan` with the same flags."
        )


def require_key_if_exposed(release: Release) -> None:
    gateway, cluster = release.shape.gateway, release.cluster
    if cluster and cluster.service_type != "ClusterIP" and not api_key():
        problem = f"a {cluster.service_type} reaches beyond the cluster"
        raise BadInput(f"{release.source}: kubernetes.service_type: {problem}. Set {API_KEY}, or remove this key.")
    if gateway.is_exposed and not api_key():
        raise BadInput(
            f"{release.source}: gateway.bind: {gateway.bind} reaches beyond this box, and published ports "
            f"bypass its firewall.\nSet {API_KEY}, or bind to 127.0.0.1."
        )


def require_secrets(release: Release, observed: list[Observed], *, may_drop_key: bool = False) -> None:
    require_key_if_exposed(release)
    where = f"Export it, or put it in {secrets_file()}."
    for name, service in release.services.items():
        if missing := [variable for variable, required in service.secrets.items() if required and not secret(variable)]:
            raise BadInput(f"{release.source}: {name} needs the secret {missing[0]}, which is not set. {where}")
    if not (api_key() or may_drop_key) and any(seen.name == GATEWAY and seen.env.get(API_KEY) for seen in observed):
        raise BadInput(f"The live gateway has a key, and {API_KEY} is not set. {where}\n`down` drops the key.")


def require_files(release: Release, copied_files: dict[str, bytes]) -> None:
    for name, lane in release.shape.lanes.items():
        # The release's own mounts end with the lane's, pointing at the box's copies where it keeps them.
        mounts = release.services[name].mounts[-len(lane.mounts) :] if lane.mounts else []
        needed = [("model", lane.model)] if lane.is_local and not release.cluster else []  # its volume may have it
        needed += [
            ("mounts", mount.source)
            for mount, copy in zip(lane.mounts, mounts, strict=True)
            if mount.source not in copied_files and not (paths.home() / copy.source).exists()
        ]
        scaled = release.overlays.get(name) or release.plugins.get(name)
        if scaled and lane.kv_scales not in copied_files and not Path(scaled.scales).exists():
            raise BadInput(f"{release.source}: lanes.{name}.kv_scales: {lane.kv_scales} does not exist. Fix the path.")
        asked = lane.accept.questions
        if asked and asked not in copied_files and not Path(release.questions[name]).exists():
            raise BadInput(f"{release.source}: lanes.{name}.accept.questions: {asked} is not a file. Fix the path.")
        if lane.adapter and not any(Path(folder).exists() for folder in (lane.adapter, release.adapters[name].folder)):
            needed.append(("adapter", lane.adapter))
        needed += [("mmproj", lane.mmproj)] if lane.local_mmproj else []
        needed += [(f"args.{key}", path) for key, path in _files_on_box(release, name)]
        for key, path in needed:
            for file in [*gguf_parts(Path(path)), *(missing_shard(Path(path)) if key == "model" else [])]:
                if not file.exists():
                    hint = RELATIVE_HINT if key.startswith("args.") and file.is_relative_to(paths.home()) else ""
                    raise BadInput(f"{release.source}: lanes.{name}.{key}: {file} does not exist. Fix the path.{hint}")
        if lane.is_local and (first := gguf_parts(Path(lane.model))[0]) != Path(lane.model):
            raise BadInput(f"{release.source}: lanes.{name}.model: name the first part of a split model, {first.name}.")
        if lane.quantization and lane.is_local and Path(lane.model).is_file():
            raise BadInput(
                f"{release.source}: lanes.{name}.quantization: a GGUF file is served as it is. Remove this key."
            )
    if changed := changed_files(release):
        raise BadInput(f"{changed[0]}. Roll out its shape instead.")


def files_in_image(release: Release, name: str) -> list[tuple[str, str]]:
    """Return the keys of `args` that name a file outside the container's mounts, each with its path."""
    service = release.services[name]
    named = ENGINES[release.shape.lanes[name].engine].named_files(release.shape.lanes[name])
    return [(key, path) for key, path in named if service.image and not _is_mounted(service, path)]


def _files_on_box(release: Release, name: str) -> Iterator[tuple[str, str]]:
    """Yield the keys of `args` that name a file of the box, each with its path there."""
    lane, service = release.shape.lanes[name], release.services[name]
    engine = ENGINES[lane.engine]
    drafters = [model for model, _ in engine.companions(lane)]  # no image holds one
    for key, path in engine.named_files(lane):
        on_box = paths.home() / path_on_box(service.mounts, path)  # a process starts in the home
        is_still_to_come = any(map(on_box.is_relative_to, (paths.cache(), paths.copies())))
        if not is_still_to_come and (path in drafters or not service.image or _is_mounted(service, path)):
            yield key, str(on_box)


def _is_mounted(service: Service, path: str) -> bool:
    return any(Path(path).is_relative_to(mount.target) for mount in service.mounts)


def require_ports(release: Release, observed: list[Observed]) -> None:
    """Require free ports. Otherwise another server could answer a lane's health check, and be accepted in its place."""
    ours = {port for seen in observed if seen.running for port in seen.ports}
    for service in release.services.values():
        if service.port not in ours and has_fixed_port(release, service.name):
            require_port(release, service)


def has_fixed_port(release: Release, name: str) -> bool:
    """Tell whether the service must have its first slot's port. Any other lane moves on to a port that is free."""
    return name == GATEWAY or release.shape.lanes[name].port is not None or bool(release.shape.lanes[name].workers)


def require_port(release: Release, service: Service) -> None:
    runtime = RUNTIMES[release.runtime]
    if (address := runtime.listen_address(service)) is None:
        return
    key = GATEWAY if service.name == GATEWAY else f"lanes.{service.name}"
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((address, service.port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                problem = f"port {service.port} is taken by another program. Stop it, or set another port."
                raise CheckFailed(f"{release.source}: {key}.port: {problem}") from None
            if error.errno != errno.EACCES or not runtime.BINDS_AS_ROOT:
                problem = f"cannot listen on {address} port {service.port}: {error.strerror}."
                raise BadInput(f"{release.source}: {key}: {problem} Change the bind or the port.") from None
