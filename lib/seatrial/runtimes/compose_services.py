"""A lane and the gateway as containers."""

from seatrial.base.errors import BadInput
from seatrial.engines import ENGINES
from seatrial.engines.common import CONTAINER_HUB, python_health_command
from seatrial.runtimes.common import LaneInputs, render_gateway
from seatrial.spec.release import Service
from seatrial.spec.shape import GatewaySpec, Mount, Shape

CONTAINER_PORT = 8000
GATEWAY_AIOHTTP = "aiohttp==3.14.5"
DOCKERFILE = """\
FROM {base_image}
RUN python3 -c "import aiohttp" 2>/dev/null || python3 -m pip install --no-cache-dir {aiohttp}
COPY gateway.py /gateway.py
"""


def lane_service(inputs: LaneInputs) -> Service:
    name, lane, adapter = inputs.name, inputs.lane, inputs.adapter
    engine, port = ENGINES[lane.engine], lane.port or CONTAINER_PORT
    image = lane.image or inputs.board.images.get(lane.engine)
    if image is None:
        raise BadInput(f"{inputs.shape_path}: lanes.{name}.image: missing, and the board has none. Name an image.")
    model, needed = engine.model_mounts(lane, inputs.model, inputs.overlay)
    needed += [(adapter.folder, adapter.folder)] if adapter else []
    health_url = f"http://127.0.0.1:{port}/health"
    return Service(
        name=name,
        image=image,
        command=lane.command or engine.CONTAINER_COMMAND,
        arguments=engine.arguments(name, lane, model, "0.0.0.0", port, adapter),
        port=port,
        env=engine.environment(CONTAINER_HUB) | lane.env,
        secrets=dict.fromkeys(lane.secrets, True),
        # Read-only, so that no container leaves root-owned lock files for a later download to trip on.
        mounts=[*(Mount(source=source, target=target) for source, target in needed), *inputs.mounts],
        gpu_access=inputs.board.gpu_access,
        health_url=health_url,
        health_command=engine.health_command(health_url),
        boot_timeout_s=lane.boot_timeout_s,
    )


def gateway_files(gateway: GatewaySpec) -> dict[str, str]:
    return {"Dockerfile": DOCKERFILE.format(base_image=gateway.base_image, aiohttp=GATEWAY_AIOHTTP)}


def gateway_service(shape: Shape, lanes: dict[str, Service], files_hash: str) -> Service:
    health_url = f"http://127.0.0.1:{shape.gateway.port}/health"
    return render_gateway(
        shape,
        {name: f"http://{name}:{service.port}" for name, service in lanes.items()},
        bind="0.0.0.0",
        flags=[] if shape.gateway.is_exposed else ["--behind-published-port"],
        image=f"seatrial-gateway:{files_hash}",
        command=["python3", "/gateway.py"],
        health_url=health_url,
        health_command=python_health_command(health_url),
    )
