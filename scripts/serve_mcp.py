"""Serve MCP on stdio, so that an agent can read this box and its fleet. It changes nothing without --allow-changes.

python scripts/serve_mcp.py [--target mission.target.toml] [--allow-changes]
"""

import argparse

from seatrial.base import extras, paths
from seatrial.base.errors import INTERRUPTED, SeatrialError
from seatrial.cli import command
from seatrial.fleet.targetfile import DEFAULT_FILE, load_target


def serve_mcp(target: str = "", *, allow_changes: bool = False) -> None:
    extras.require("mcp", "mcp")
    from seatrial.agents.server import make_server

    if target and not paths.expand(target).exists():
        load_target(target)  # which says so. A file with a mistake is reported by the tools, so that it can be fixed
    make_server(paths.expand(target or DEFAULT_FILE).absolute(), allow_changes=allow_changes).run("stdio")


def make_parser() -> argparse.ArgumentParser:
    parser = command.parser(__doc__, "target", json="It has no effect, since stdout carries MCP.")
    parser.add_argument("--allow-changes", action="store_true", help="Let mission_reconcile apply a plan.")
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        serve_mcp(args.target, allow_changes=args.allow_changes)
    except SeatrialError as error:
        return command.report_error(str(error), error.exit_code, as_json=False)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
