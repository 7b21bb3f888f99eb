"""What the runtimes share: the inputs that a lane is rendered from, and the gateway's service."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.secrets import API_KEY, api_key
from seatrial.spec.board import Board
from seatrial.spec.release import Adapter, Overlay, Service
from seatrial.spec.shape import GATEWAY, LaneSpec, Mount, Shape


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


@dataclass(frozen=True)
class ImageNeeds:
    cuda_major: int | None
    pull_gib: float | None  # of disk. 0 if it is on the box, and None if that is unknown
    folder: Path  # where it is pulled to


def render_gateway(shape: Shape, lane_urls: dict[str, str], bind: str, flags: list[str], **fields: Any) -> Service:
    """Return the gateway's service. `flags` and `fields` are the parts that differ by runtime."""
    gateway = shape.gateway
    routes = {
        name: {"url": lane_urls[name], "engine": lane.engine, "task": lane.task, "model": lane.model_id}
        for name, lane in shape.lanes.items()
    }
    return Service(
        name=GATEWAY,
        arguments=[
            *("--bind", bind, "--port", str(gateway.port), "--read-timeout-s", f"{gateway.read_timeout_s:g}"),
            *("--lanes", json.dumps(routes), *flags),
        ],
        port=gateway.port,
        secrets={API_KEY: gateway.is_exposed or bool(api_key())},  # so a plain `up` cannot drop the key
        publish_on=gateway.bind,
        **fields,
    )
