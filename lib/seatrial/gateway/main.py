"""One OpenAI-compatible port in front of a box's lanes.

    python scripts/gateway.py --port 8001 --lanes '{"chat": {"url": "http://127.0.0.1:8080"}}'

A lane may also give `task` (chat, embed or rerank), `model`, `engine`, `aliases` and `max_active`. A rollout passes
--routes instead. With SEATRIAL_API_KEY set, all but /health and /ready needs that key.
"""

import argparse
import asyncio
import ipaddress
import json
import os
import resource
import signal
import sys
from pathlib import Path

import prometheus_client
import uvloop

from .output import warn
from .routes import HOLD_S, READ_TIMEOUT_S, LaneRoute, Routes, RouteTable
from .server import GatewayServer
from .settings import ClusterSettings, GatewaySettings

BACKLOG = 4096
SHUTDOWN_S = 2  # a driver drains the gateway before it stops it
SWEEP_S = 60


def run(server: GatewayServer, bind: str, port: int) -> None:
    """Serve until SIGTERM or SIGINT."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each stream takes two
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    uvloop.run(_listen(server, bind, port))


async def _listen(server: GatewayServer, bind: str, port: int) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    listener = await loop.create_server(server.new_connection, bind, port, backlog=BACKLOG)
    warn(f"Listening on {bind} port {port}.")
    stopped = asyncio.ensure_future(stopping.wait())
    while not stopped.done():
        await asyncio.wait([stopped], timeout=SWEEP_S)
        for connection in list(server.connections):
            connection.close_if_idle()
    listener.close()
    await server.finish(SHUTDOWN_S)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--lanes", help="A JSON object of lanes by name.")
    source.add_argument("--routes", type=Path, metavar="FILE", help="A routes file, which is reloaded as it changes.")
    parser.add_argument("--keys", type=Path, metavar="FILE", help="The file of `seatrial keys.add`, reloaded too.")
    parser.add_argument("--bind", type=ipaddress.ip_address, default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8001)
    parser.add_argument("--log-requests", action="store_true", help="Print one JSON line for each request.")
    parser.add_argument(
        "--behind-published-port",
        action="store_true",
        help="This is a container whose port is published on loopback only, so any bind may go without a key.",
    )
    parser.add_argument(
        "--in-cluster",
        action="store_true",
        help="This is a pod: Kubernetes restarts its lanes, a driver is known by its requests, and a key is optional.",
    )
    fixed = parser.add_argument_group("with --lanes")
    fixed.add_argument("--read-timeout-s", type=float, default=READ_TIMEOUT_S, help="How long a lane may stay silent.")
    fixed.add_argument("--hold-s", type=float, default=HOLD_S, help="How long a request waits under max_active.")
    fixed.add_argument("--cors-origin", action="append", default=[], help="A browser origin to allow, or *.")
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    api_key = os.environ.get("SEATRIAL_API_KEY", "").strip()
    if not (api_key or args.bind.is_loopback or args.behind_published_port or args.in_cluster):
        parser.error(f"--bind {args.bind} reaches beyond this box. Set SEATRIAL_API_KEY first.")
    try:
        lanes = {
            name: LaneRoute(name, **lane) for name, lane in json.loads("{}" if args.routes else args.lanes).items()
        }
    except (ValueError, TypeError, AttributeError) as error:
        parser.error(f'--lanes: {error}. Write it like {{"chat": {{"url": "http://127.0.0.1:8080"}}}}.')
    routes = Routes(RouteTable(lanes, args.hold_s, args.read_timeout_s, args.cors_origin))
    settings = (ClusterSettings if args.in_cluster else GatewaySettings)(routes, api_key, args.routes, args.keys)
    server = GatewayServer(settings, logs_requests=args.log_requests)
    try:
        run(server, str(args.bind), args.port)
    except OSError as error:
        print(f"error: {error.strerror}. Free the port, or choose another.", file=sys.stderr)
        return 3
    return 0
