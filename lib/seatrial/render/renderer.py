"""From a shape to a release: each lane's argv, mounts and hash, for one runtime."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

from seatrial.base import paths
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import content_hash
from seatrial.engines import ENGINES
from seatrial.engines.vllm_six_bit import plugin_files
from seatrial.render.placement import cluster_of
from seatrial.render.shapefile import ShapeFile
from seatrial.runtimes import RUNTIMES, Runtime, default_runtime
from seatrial.runtimes.common import LaneInputs
from seatrial.spec.board import RuntimeName
from seatrial.spec.kubernetes import KubernetesSpec
from seatrial.spec.release import Adapter, Overlay, Plugin, Release, Service
from seatrial.spec.replicas import lane_name, split_lanes
from seatrial.spec.shape import GATEWAY, GatewaySpec, LaneSpec

GATEWAY_LAUNCHER = "from seatrial_gateway.main import main\n\nraise SystemExit(main())\n"


def render_release(source: ShapeFile, runtime: str = "", *, own_copies: bool = True) -> Release:
    """Render a shape. With `own_copies`, small mounts come from the box's copies, which a later edit cannot reach."""
    chosen = runtime_named(runtime or default_runtime(source.shape, source.board))
    renderer, cluster = RUNTIMES[chosen], cluster_of(source, chosen)
    inputs = {name: _lane_inputs(source, name, lane) for name, lane in split_lanes(source.shape.lanes).items()}
    in_order = [name for lane in boot_order(source) for name in inputs if lane_name(name) == lane]
    lanes = {name: _lane_service(source, inputs[name], renderer, own_copies, cluster) for name in in_order}
    gateway, files = _gateway(source.shape.gateway, renderer)
    services = {**lanes, GATEWAY: _hashed(_placed(gateway, cluster), [])}
    _refuse_port_clash(source, [service for service in lanes.values() if renderer.listen_address(service)])
    return Release(
        hash=content_hash([source.name, source.hash, [service.hash for service in services.values()]]),
        name=source.name,
        source=str(source.path),
        arm=source.arm,
        shape_hash=source.hash,
        runtime=chosen,
        shape=source.shape.model_copy(update={"kubernetes": cluster}),
        board=source.board,
        services=services,
        models={name: lane.model for name, lane in inputs.items()},
        file_fingerprints={} if cluster else source.file_fingerprints,  # a cluster's volume has its own copies
        gateway_files=files,
        overlays={name: lane.overlay for name, lane in inputs.items() if lane.overlay},
        adapters={name: lane.adapter for name, lane in inputs.items() if lane.adapter},
        plugins={name: lane.plugin for name, lane in inputs.items() if lane.plugin},
        plugin_files=plugin_files() if any(lane.plugin for lane in inputs.values()) else {},
        questions={
            name: str(paths.copy_path(file, source.copied_files.get(file, b"")))
            for name in inputs
            if (file := inputs[name].lane.accept.questions)
        },
    )


def with_routes_file(release: Release) -> Release:
    """Give today's gateway to a release that an earlier Seatrial stored. It keeps its lanes and its hash."""
    if release.has_routes_file:
        return release
    gateway, files = _gateway(release.shape.gateway, RUNTIMES[release.runtime])
    gateway = _hashed(gateway.model_copy(update={"secrets": release.services[GATEWAY].secrets}), [])
    return release.model_copy(update={"services": release.services | {GATEWAY: gateway}, "gateway_files": files})


def boot_order(source: ShapeFile) -> list[str]:
    """Return the shape's order, else largest first: vLLM admits a lane only while its share of the board is free.

    Lanes on demand come last either way, since they boot while the others run.
    """
    lanes, total_gib = source.shape.lanes, source.board.memory_gib or 1

    def share(name: str) -> float:
        lane = lanes[name]
        return ENGINES[lane.engine].cache(lane, True).fraction or (lane.memory.resident_gib or 0) / total_gib

    order = source.shape.boot_order or sorted(lanes, key=share, reverse=True)
    return sorted(order, key=lambda name: lanes[name].on_demand)


def runtime_named(name: str) -> RuntimeName:
    choices: tuple[RuntimeName, ...] = get_args(RuntimeName)
    for choice in choices:
        if choice == name:
            return choice
    raise BadInput(f"--runtime: {name!r} is not a runtime. {suggest(name, choices)}")


def _gateway(spec: GatewaySpec, runtime: Runtime) -> tuple[Service, dict[str, str]]:
    """Return the gateway's service, without its hash, and its files."""
    modules = sorted(path for path in paths.packaged("gateway").glob("*.py") if path.name != "aiohttp_app.py")
    files = {"gateway.py": GATEWAY_LAUNCHER, **{f"seatrial_gateway/{path.name}": path.read_text() for path in modules}}
    files |= runtime.gateway_files(spec)
    return runtime.gateway_service(spec, content_hash(files)), files


def _lane_inputs(source: ShapeFile, name: str, lane: LaneSpec) -> LaneInputs:
    fingerprint = source.file_fingerprints.get(lane.model, "")
    model = ENGINES[lane.engine].model_path(lane, fingerprint)
    overlay = _overlay(source, lane) if lane.kv_scales and not lane.kv_cache else None
    plugin = _plugin(source, lane) if lane.kv_cache else None
    adapter = _adapter(source, lane, model) if lane.adapter else None
    return LaneInputs(name, lane, source.board, source.path, model, overlay, adapter, lane.mounts, plugin, fingerprint)


def _lane_service(
    source: ShapeFile, inputs: LaneInputs, runtime: Runtime, own_copies: bool, cluster: KubernetesSpec | None
) -> Service:
    copies = [
        mount.model_copy(update={"source": str(paths.copy_path(mount.source, source.copied_files[mount.source]))})
        if mount.source in source.copied_files
        else mount
        for mount in inputs.mounts
    ]
    files = [inputs.lane.model, *(mount.source for mount in inputs.mounts), *filter(None, [inputs.lane.mmproj])]
    fingerprints = [source.file_fingerprints.get(file) for file in files]
    hashed = _hashed(_placed(runtime.lane_service(replace(inputs, mounts=copies)), cluster), fingerprints)
    return hashed if own_copies else runtime.lane_service(inputs).model_copy(update={"hash": hashed.hash})


def _placed(service: Service, cluster: KubernetesSpec | None) -> Service:
    if cluster is None:
        return service
    own = {"service_type": cluster.service_type} if service.name == GATEWAY else {}
    return service.model_copy(update={"placement": service.placement | cluster.for_pods() | own})


def _scales_copy(source: ShapeFile, lane: LaneSpec) -> Path:
    return paths.copy_path(lane.kv_scales, source.copied_files.get(lane.kv_scales, b""))


def _plugin(source: ShapeFile, lane: LaneSpec) -> Plugin:
    folder = paths.copies() / content_hash(plugin_files())
    return Plugin(folder=str(folder), scales=str(_scales_copy(source, lane)))


def _overlay(source: ShapeFile, lane: LaneSpec) -> Overlay:
    scales = _scales_copy(source, lane)
    fingerprint = source.file_fingerprints.get(lane.model)
    variant = content_hash([lane.model, lane.revision, fingerprint, scales.parent.name, str(paths.hub())])
    return Overlay(folder=str(paths.cache() / "overlays" / variant), scales=str(scales))


def _adapter(source: ShapeFile, lane: LaneSpec, model: str) -> Adapter:
    """Describe the lane's adapter. A missing one can still be planned, and preflight rejects it."""
    found = source.adapters.get(lane.adapter)
    folder = paths.home() / "adapters" / (found.hash if found else "missing")
    served = ENGINES[lane.engine].adapter_path(folder, model)
    return Adapter(hash=folder.name, rank=found.rank if found else 1, folder=str(folder), served=str(served))


def _hashed(service: Service, file_fingerprints: list[str | None]) -> Service:
    """Add the hash, which covers what the running service depends on and nothing about its neighbours."""
    content = service.model_dump(exclude_defaults=True, exclude={"boot_timeout_s"})
    return service.model_copy(update={"hash": content_hash([content, file_fingerprints])})


def _refuse_port_clash(source: ShapeFile, lanes: list[Service]) -> None:
    owners = {source.shape.gateway.port: GATEWAY}
    for lane in lanes:
        if (owner := owners.setdefault(lane.port, lane.name)) != lane.name:
            raise BadInput(f"{source.path}: lanes.{lane.name}.port: {lane.port} clashes with {owner}. Set another.")
