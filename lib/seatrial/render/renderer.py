"""From a shape to a release: each lane's argv, mounts and hash, for one runtime."""

from __future__ import annotations

import functools
import json
import zlib
from pathlib import Path, PurePosixPath
from typing import get_args

from seatrial.base import paths
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import content_hash
from seatrial.base.secrets import API_KEY, api_key
from seatrial.engines import ENGINES, vllm
from seatrial.engines.common import python_health_command
from seatrial.render.shapefile import ShapeFile
from seatrial.spec.board import RuntimeName
from seatrial.spec.release import Adapter, Overlay, Release, Service
from seatrial.spec.shape import GATEWAY, Lane, Mount

CONTAINER_PORT = 8000
CONTAINER_HUB = "/models/hub"
CONTAINER_MODEL = "/models/lane"
PROCESS_PORTS = range(20000, 30000)  # below the ports that Linux hands to outgoing connections
GATEWAY_AIOHTTP = "aiohttp==3.14.5"

DOCKERFILE = """\
FROM {base_image}
RUN python3 -c "import aiohttp" 2>/dev/null || python3 -m pip install --no-cache-dir {aiohttp}
COPY gateway.py /gateway.py
"""


def render_release(source: ShapeFile, runtime: str = "", *, own_copies: bool = True) -> Release:
    """With `own_copies`, small mounts come from the box's copies, which a later edit cannot reach."""
    chosen = runtime_named(runtime or source.shape.runtime or source.board.runtime)
    lanes = {name: _lane_service(source, name, chosen, own_copies) for name in boot_order(source)}
    files = {"gateway.py": paths.packaged("scripts/gateway.py").read_text()}
    if chosen == "compose":
        base_image = source.shape.gateway.base_image
        files["Dockerfile"] = DOCKERFILE.format(base_image=base_image, aiohttp=GATEWAY_AIOHTTP)
    else:
        _refuse_port_clash(source, lanes)
    services = {**lanes, GATEWAY: _gateway_service(source, lanes, chosen, content_hash(files))}
    return Release(
        hash=content_hash([source.name, source.hash, [service.hash for service in services.values()]]),
        name=source.name,
        source=str(source.path),
        arm=source.arm,
        shape_hash=source.hash,
        runtime=chosen,
        shape=source.shape,
        board=source.board,
        services=services,
        models={name: _model(source, lane) for name, lane in source.shape.lanes.items()},
        stamps=source.stamps,
        gateway_files=files,
        overlays={name: _overlay(source, lane) for name, lane in source.shape.lanes.items() if lane.kv_scales},
        adapters={name: adapter for name, lane in source.shape.lanes.items() if (adapter := _adapter(source, lane))},
    )


def boot_order(source: ShapeFile) -> list[str]:
    """The shape's, else largest first: vLLM admits a lane only while its share of the whole board is free."""
    lanes, total_gib = source.shape.lanes, source.board.memory_gib or 1

    def share(name: str) -> float:
        if lanes[name].engine == "vllm":
            return vllm.memory_fraction(lanes[name])
        return (lanes[name].memory.resident_gib or 0) / total_gib

    return source.shape.boot_order or sorted(lanes, key=share, reverse=True)


def gguf_path(lane: Lane, stamp: str = "") -> Path:
    """Where a llama.cpp lane's model is once fetched. `stamp` tells the states of a local folder apart."""
    if lane.model.lower().endswith(".gguf"):
        return Path(lane.model)
    quantization = (lane.quantization or "default").lower()
    variant = content_hash([lane.model, lane.revision, quantization, lane.gguf_file, stamp])
    folder = paths.cache() / "gguf" / f"{lane.model_id.replace('/', '--')}-{variant}"
    return folder / (PurePosixPath(lane.gguf_file).name if lane.gguf_file else f"{quantization}.gguf")


def path_on_box(mounts: list[Mount], text: str) -> str:
    """A path under a mount's target, as the path under its source. Any other text stays as it is."""
    for mount in sorted(mounts, key=lambda each: len(each.target), reverse=True):
        target = mount.target.rstrip("/")
        if text == target or text.startswith(f"{target}/"):
            return mount.source + text.removeprefix(target)
    return text


def kept_path(source: str, content: bytes) -> Path:
    return paths.home() / "files" / content_hash(content) / Path(source).name


def gateway_folder(files_hash: str) -> Path:
    return paths.home() / "files" / files_hash


def runtime_named(name: str) -> RuntimeName:
    choices: tuple[RuntimeName, ...] = get_args(RuntimeName)
    for choice in choices:
        if choice == name:
            return choice
    raise BadInput(f"--runtime: {name!r} is not a runtime. {suggest(name, choices)}")


def _lane_service(source: ShapeFile, name: str, runtime: RuntimeName, own_copies: bool) -> Service:
    lane = source.shape.lanes[name]
    copies = [
        mount.model_copy(update={"source": str(kept_path(mount.source, source.kept[mount.source]))})
        if mount.source in source.kept
        else mount
        for mount in lane.mounts
    ]
    build = _container if runtime == "compose" else _process
    stamps = [source.stamps.get(path) for path in (lane.model, *(mount.source for mount in lane.mounts))]
    hashed = _hashed(build(source, name, copies), stamps)
    return hashed if own_copies else build(source, name, lane.mounts).model_copy(update={"hash": hashed.hash})


def _model(source: ShapeFile, lane: Lane) -> str:
    return str(gguf_path(lane, source.stamps.get(lane.model, ""))) if lane.engine == "llamacpp" else lane.model


def _overlay(source: ShapeFile, lane: Lane) -> Overlay:
    scales = kept_path(lane.kv_scales, source.kept.get(lane.kv_scales, b""))
    variant = content_hash(
        [lane.model, lane.revision, source.stamps.get(lane.model), scales.parent.name, str(paths.hub())]
    )
    return Overlay(folder=str(paths.cache() / "overlays" / variant), scales=str(scales))


def _adapter(source: ShapeFile, lane: Lane) -> Adapter | None:
    """One that is not on this machine can still be planned. Preflight refuses to roll it out."""
    if not lane.adapter:
        return None
    found = source.adapters.get(lane.adapter)
    folder = paths.home() / "adapters" / (found.hash if found else "missing")
    served = folder / f"{content_hash(_model(source, lane))}.gguf" if lane.engine == "llamacpp" else folder
    return Adapter(hash=folder.name, rank=found.rank if found else 1, folder=str(folder), served=str(served))


def _container(source: ShapeFile, name: str, mounts: list[Mount]) -> Service:
    lane = source.shape.lanes[name]
    engine, port, model = ENGINES[lane.engine], lane.port or CONTAINER_PORT, _model(source, lane)
    image = lane.image or source.board.images.get(lane.engine)
    if image is None:
        raise BadInput(f"{source.path}: lanes.{name}.image: missing, and the board has none. Name an image.")
    # Read-only, so that no container leaves root-owned lock files for a later download to trip on.
    models = [Mount(source=str(paths.hub()), target=CONTAINER_HUB)] if lane.engine == "vllm" else []
    if lane.kv_scales:  # its links are absolute, so what they lead to is mounted where the box has it
        linked, model = lane.model if lane.is_local else str(paths.hub()), _overlay(source, lane).folder
        models += [Mount(source=linked, target=linked), Mount(source=model, target=model)]
    elif lane.engine == "llamacpp" or lane.is_local:
        on_box, model = Path(model), f"{CONTAINER_MODEL}/{Path(model).name}"
        if "-00001-of-" in on_box.name:  # the other parts of a split GGUF lie beside the first
            models.append(Mount(source=str(on_box.parent), target=CONTAINER_MODEL))
        else:
            models.append(Mount(source=str(on_box), target=model))
    if adapter := _adapter(source, lane):
        models.append(Mount(source=adapter.folder, target=adapter.folder))
    health_url = f"http://127.0.0.1:{port}/health"
    return Service(
        name=name,
        image=image,
        command=lane.command or engine.CONTAINER_COMMAND,
        arguments=engine.arguments(name, lane, model, "0.0.0.0", port, adapter),
        port=port,
        env=engine.environment(CONTAINER_HUB) | lane.env,
        secrets=dict.fromkeys(lane.secrets, True),
        mounts=[*models, *mounts],
        gpu_access=source.board.gpu_access,
        health_url=health_url,
        health_command=engine.health_command(health_url),
        boot_timeout_s=lane.boot_timeout_s,
    )


def _process(source: ShapeFile, name: str, mounts: list[Mount]) -> Service:
    lane = source.shape.lanes[name]
    engine = ENGINES[lane.engine]
    # From the name, not the position, so that adding a lane restarts no other.
    port = lane.port or PROCESS_PORTS[zlib.crc32(f"{paths.project()}/{name}".encode()) % len(PROCESS_PORTS)]

    on_box = functools.partial(path_on_box, mounts)  # a process has no mounts
    model = _overlay(source, lane).folder if lane.kv_scales else _model(source, lane)
    arguments = engine.arguments(name, lane, model, "127.0.0.1", port, _adapter(source, lane))
    program, *leading = lane.command or engine.COMMAND
    program = str(source.path.parent / paths.expand(program)) if "/" in program else program
    return Service(
        name=name,
        command=[on_box(word) for word in (program, *leading)],
        arguments=[on_box(word) for word in arguments],
        port=port,
        env=engine.environment(str(paths.hub())) | {key: on_box(value) for key, value in lane.env.items()},
        secrets=dict.fromkeys(lane.secrets, True),
        mounts=mounts,
        health_url=f"http://127.0.0.1:{port}/health",
        boot_timeout_s=lane.boot_timeout_s,
    )


def _gateway_service(source: ShapeFile, lanes: dict[str, Service], runtime: RuntimeName, tag: str) -> Service:
    gateway, contained = source.shape.gateway, runtime == "compose"
    routes = {
        name: {
            "url": f"http://{name if contained else '127.0.0.1'}:{lanes[name].port}",
            "engine": lane.engine,
            "task": lane.task,
            "model": lane.model_id,
        }
        for name, lane in source.shape.lanes.items()
    }
    health_url = f"http://127.0.0.1:{gateway.port}/health" if contained else f"{gateway.url}/health"
    service = Service(
        name=GATEWAY,
        image=f"seatrial-gateway:{tag}" if contained else None,
        command=["python3", "/gateway.py" if contained else str(gateway_folder(tag) / "gateway.py")],
        arguments=[
            *("--bind", "0.0.0.0" if contained else gateway.bind, "--port", str(gateway.port)),
            *("--read-timeout-s", f"{gateway.read_timeout_s:g}", "--lanes", json.dumps(routes)),
            *(["--behind-published-port"] if contained and not gateway.is_exposed else []),
        ],
        port=gateway.port,
        secrets={API_KEY: gateway.is_exposed or bool(api_key())},  # so a plain `up` cannot drop the key
        publish_on=gateway.bind,
        health_url=health_url,
        health_command=python_health_command(health_url) if contained else [],
    )
    return _hashed(service, [])


def _hashed(service: Service, stamps: list[str | None]) -> Service:
    """The hash covers what the running service depends on, and nothing about its neighbours."""
    content = service.model_dump(exclude_defaults=True, exclude={"boot_timeout_s"})
    return service.model_copy(update={"hash": content_hash([content, stamps])})


def _refuse_port_clash(source: ShapeFile, lanes: dict[str, Service]) -> None:
    owners = {source.shape.gateway.port: GATEWAY}
    for name, service in lanes.items():
        if (owner := owners.setdefault(service.port, name)) != name:
            raise BadInput(f"{source.path}: lanes.{name}.port: {service.port} clashes with {owner}. Set another.")
