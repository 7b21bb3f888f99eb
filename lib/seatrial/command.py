"""What every command does alike: its flags, its output and its exit code."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from seatrial.console import say, show
from seatrial.errors import INTERRUPTED, BadInput, CouldNotRun, SeatrialError
from seatrial.verdict import EXIT_CODES

HELP = {
    "board": "Use this board's default shape. With no --board or --shape, the board is detected.",
    "shape": "A shape's name (in ./shapes, then built in) or its path.",
    "arm": "Apply this arm of the shape.",
    "runtime": "compose or process. Default: the shape's, else the board's.",
    "url": "An OpenAI-compatible server, with or without /v1. Default: the live release.",
    "model": "Default: the server's only chat model.",
    "yes": "Do not ask before stopping live lanes.",
    "check": "Exit 1 if the plan has changes.",
    "lane": "Only this lane, or `gateway`.",
    "lines": "How many lines, from the end.",
    "follow": "Go on printing as more comes.",
    "json": "Print one JSON object on stdout.",
}
SWITCHES = ("yes", "check", "follow", "json")


@dataclasses.dataclass
class Result:
    """What a script returns. Its fields are its JSON."""

    def text(self) -> str:
        raise NotImplementedError

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def exit_status(self) -> int:
        return EXIT_CODES[getattr(self, "verdict", None) or "pass"]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(report_error(f"{message}. See --help.", BadInput.exit_code, "--json" in sys.argv))


def parser(doc: str | None, *shared_flags: str) -> argparse.ArgumentParser:
    """A script's parser, with --json and those flags of HELP that it names."""
    made = Parser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in (*shared_flags, "json"):
        if flag in SWITCHES:
            made.add_argument(f"--{flag}", action="store_true", help=HELP[flag])
        else:
            made.add_argument(f"--{flag}", default="", help=HELP[flag])
    return made


def run(job: Callable[[], Result], as_json: bool) -> int:
    """Print the job's result or its expected error, and return the exit code."""
    try:
        result = job()
    except SeatrialError as error:
        return report_error(str(error), error.exit_code, as_json)
    except OSError as error:
        return report_error(str(error), CouldNotRun.exit_code, as_json)
    except KeyboardInterrupt:
        return report_error("Interrupted.", INTERRUPTED, as_json)
    if output := json.dumps(result.as_json(), default=str) if as_json else result.text():
        show(output)
    return result.exit_status()


def report_error(message: str, code: int, as_json: bool) -> int:
    say(f"error: {message}")
    if as_json:
        verdict = {number: name for name, number in EXIT_CODES.items()}.get(code)
        show(json.dumps({"verdict": verdict, "error": message, "exit_code": code}))
    return code
