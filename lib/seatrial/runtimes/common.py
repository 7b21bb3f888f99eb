"""What the runtimes share: the inputs that a lane is rendered from, and the gateway's service and routes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.files import content_hash, write_if_different
from seatrial.base.secrets import API_KEY, api_key
from seatrial.engines import ENGINES
from seatrial.engines.common import known_image
from seatrial.gateway.routes import LaneRoute, RouteState, RouteTable
from seatrial.spec.board import Board
from seatrial.spec.release import ROUTES_FLAG, Adapter, Overlay, Plugin, Release, Service
from seatrial.spec.replicas import lane_name, split_replica_name
from seatrial.spec.shape import GATEWAY, GatewaySpec, LaneSpec, Mount


@dataclass(frozen=True)
class LaneInputs:
    name: str
    lane: LaneSpec
    board: Board
    shape_path: Path
    model: str  # as the engine's `model_path` gives it
    overlay: Overlay | None
    adapter: Adapter | None
    mounts: list[Mount]
    plugin: Plugin | None = None
    model_fingerprint: str = ""  # of a local model

    @property
    def image(self) -> str:
        if image := self.lane.image or self.board.images.get(self.lane.engine):
            return image
        key = f"lanes.{lane_name(self.name)}.image"
        raise BadInput(f"{self.shape_path}: {key}: missing, and the board has none. Name an image.")

    @property
    def command_in_image(self) -> list[str]:
        engine = ENGINES[self.lane.engine]
        return self.lane.command or known_image(self.image, engine.KNOWN_IMAGES).command or engine.CONTAINER_COMMAND


@dataclass(frozen=True)
class ImageNeeds:
    cuda_major: int | None
    pull_gib: float | None  # of disk. 0 if it is on the box, and None if that is unknown
    folder: Path  # where it is pulled to


def render_gateway(gateway: GatewaySpec, bind: str, folder: Path, flags: list[str], **fields: Any) -> Service:
    """Return the gateway's service. It holds nothing about the lanes, so changing them does not restart it.

    `folder` is where it finds the routes and the keys. `flags` and `fields` are the parts that differ by runtime.
    """
    return Service(
        name=GATEWAY,
        arguments=[
            *("--bind", bind, "--port", str(gateway.port), ROUTES_FLAG, str(folder / paths.routes_file().name)),
            *("--keys", str(folder / paths.keys_file().name), "--log-requests", *flags),
        ],
        port=gateway.port,
        secrets={API_KEY: gateway.is_exposed or bool(api_key())},  # so a plain `up` cannot drop the key
        publish_on=gateway.bind,
        **fields,
    )


def route_table(release: Release, addresses: Mapping[str, tuple[str, str]]) -> RouteTable:
    """Return the release's routes to these instances, each a name and a URL, by lane. Others boot or sleep."""
    gateway, lanes = release.shape.gateway, {}
    for name, lane in release.shape.lanes.items():
        instance, url = addresses.get(name, ("", ""))
        state: RouteState = "serving" if url else "asleep" if lane.on_demand else "booting"
        route = LaneRoute(
            name, url, lane.task, lane.model_id, lane.engine, lane.aliases, lane.max_active, state, instance
        )
        if name != lane_name(name):
            route = replace(route, replica_of=lane_name(name), replica=split_replica_name(name)[1])
        lanes[name] = replace(route, on_demand=True, context=lane.context) if lane.on_demand else route
    return RouteTable(lanes, gateway.hold_s, gateway.read_timeout_s, gateway.cors_origins, release.hash)


def write_gateway_files(release: Release, folder: Path | None = None) -> Path:
    """Write the gateway's source, by default into a folder that its hash names. Return the folder."""
    folder = folder or paths.gateway_folder(content_hash(release.gateway_files))
    for name, text in release.gateway_files.items():
        write_if_different(folder / name, text.encode())
    paths.routing_folder().mkdir(parents=True, exist_ok=True)  # a container mounts it
    return folder


def write_plugin_files(release: Release) -> None:
    for plugin in release.plugins.values():
        for name, text in release.plugin_files.items():
            write_if_different(Path(plugin.folder, name), text.encode())
