"""A lane and the gateway as plain processes."""

import functools
import zlib

from seatrial.base import paths
from seatrial.engines import ENGINES
from seatrial.runtimes.common import LaneInputs, path_on_box, render_gateway
from seatrial.spec.release import Service
from seatrial.spec.shape import GatewaySpec, Shape

PROCESS_PORTS = range(20000, 30000)  # below the ports that Linux hands to outgoing connections


def lane_service(inputs: LaneInputs) -> Service:
    name, lane, engine = inputs.name, inputs.lane, ENGINES[inputs.lane.engine]
    # From the name, not the position, so that adding a lane restarts no other.
    port = lane.port or PROCESS_PORTS[zlib.crc32(f"{paths.project()}/{name}".encode()) % len(PROCESS_PORTS)]
    on_box = functools.partial(path_on_box, inputs.mounts)  # a process has no mounts
    model = inputs.overlay.folder if inputs.overlay else inputs.model
    program, *leading = lane.command or engine.COMMAND
    program = str(inputs.shape_path.parent / paths.expand(program)) if "/" in program else program
    return Service(
        name=name,
        command=[on_box(word) for word in (program, *leading)],
        arguments=[on_box(word) for word in engine.arguments(name, lane, model, "127.0.0.1", port, inputs.adapter)],
        port=port,
        env=engine.environment(str(paths.hub())) | {key: on_box(value) for key, value in lane.env.items()},
        secrets=dict.fromkeys(lane.secrets, True),
        mounts=inputs.mounts,
        health_url=f"http://127.0.0.1:{port}/health",
        boot_timeout_s=lane.boot_timeout_s,
    )


def gateway_files(gateway: GatewaySpec) -> dict[str, str]:
    return {}


def gateway_service(shape: Shape, lanes: dict[str, Service], files_hash: str) -> Service:
    return render_gateway(
        shape,
        {name: f"http://127.0.0.1:{service.port}" for name, service in lanes.items()},
        bind=shape.gateway.bind,
        flags=[],
        command=["python3", str(paths.gateway_folder(files_hash) / "gateway.py")],
        health_url=f"{shape.gateway.url}/health",
    )
