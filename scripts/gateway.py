"""One OpenAI-compatible port in front of a box's lanes. The work is in `seatrial.gateway`.

python scripts/gateway.py --port 8001 --lanes '{"chat": {"url": "http://127.0.0.1:8080"}}'
"""

from seatrial.gateway.main import main as main
from seatrial.gateway.main import run
from seatrial.gateway.routes import LaneRoute, Routes, RouteTable
from seatrial.gateway.server import GatewayServer
from seatrial.gateway.settings import GatewaySettings


def serve(lanes: list[LaneRoute], bind: str, port: int, read_timeout_s: float, api_key: str) -> None:
    table = RouteTable({lane.name: lane for lane in lanes}, read_timeout_s=read_timeout_s)
    run(GatewayServer(GatewaySettings(Routes(table), api_key)), bind, port)


if __name__ == "__main__":
    raise SystemExit(main())
