"""What every command does alike: its flags, its output and its exit code."""

import argparse
import dataclasses
import json
import math
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NoReturn, TypeVar

from seatrial.base.console import say, show, stdout_diverted
from seatrial.base.errors import INTERRUPTED, BadInput, CouldNotRun, SeatrialError
from seatrial.base.verdict import EXIT_CODES

Number = TypeVar("Number", int, float)
Options = TypeVar("Options")

HELP = {
    "board": "Use this board's default shape. With no --board or --shape, the board is detected.",
    "shape": "A shape's name (in ./shapes, then built in) or its path.",
    "arm": "Apply this arm of the shape.",
    "runtime": "compose, process or kubernetes. Default: the shape's, else the board's.",
    "url": "An OpenAI-compatible server, with or without /v1. Default: the live release.",
    "model": "The model to ask. Default: the server's only chat model.",
    "yes": "Do not ask before stopping live lanes.",
    "detach": "Run in the background. `seatrial follow` shows it.",
    "release": "A hash from `seatrial status`. Default: the release before the live one.",
    "waive": "A check that may fail, or its first parts, such as chat.needle. May be repeated.",
    "reason": "Why the check is waived.",
    "approver": "Who approved the waiver. Default: you.",
    "arms": "The incumbent, then each challenger, such as nvfp4,w4a16.",
    "depth": "The context at which decoding is timed, in tokens. Default: the shape's.",
    "rounds": "The maximum number of rounds. Default: the shape's, or 8.",
    "max-hours": "The maximum downtime, in hours. Default: the shape's, or 4.",
    "adopt": "If a challenger wins, write it into the shape and roll that out.",
    "check": "Write nothing, and exit 1 if something would change.",
    "lane": "Only this lane, or `gateway`.",
    "name": "The key's name, such as laptop. It labels that key's requests in the metrics and the log.",
    "once": "Print one view, and exit.",
    "keep": "How many accepted releases to keep, besides the live one.",
    "lines": "How many lines, from the end.",
    "follow": "Keep printing new lines.",
    "tag": "The research run's name. Default: for a new one the date and the board, else the branch's.",
    "hypothesis": "What the change should do, and why. Default: the commit's subject.",
    "author": "Who or what had the idea. Default: the commit's author.",
    "source": "A paper, page or file that the idea came from. May be repeated.",
    "commits": "Parked commits to apply together, such as 1a2b3c4,5d6e7f8.",
    "agent": "The coding agent's command. Default: `agent` in research/research.toml.",
    "device": "The torch device, such as cpu or cuda:1. Default: the GPU, if there is one.",
    "trust-remote-code": "Run the Python that comes with the model.",
    "corpus": "Packs or chat data: JSON, JSON Lines, CSV, Parquet or a folder. May be repeated.",
    "prompt-column": "The column that holds the prompt, in a table with names of its own, such as text.",
    "answer-column": "The column that holds the answer, such as category.",
    "base": "The model to train, as a repository or a folder. Default: the lane's.",
    "rank": "The rank of each LoRA matrix.",
    "lr": "The highest learning rate.",
    "epochs": "Passes over the rows.",
    "margin": "How far the loss on general chats may rise, in nats a token.",
    "batch-size": "Rows in a training step.",
    "max-tokens": "A longer row is split into windows.",
    "seed": "The seed for the first weights and the rows' order.",
    "mix": "General chats to train on as well, so that the model keeps its other skills.",
    "host": "Do it on this box, over ssh, such as ops@bench.",
    "target": "The target file. Default: mission.target.toml.",
    "plan": "Apply this saved plan, unless the fleet has changed since.",
    "run": "The id that `fleet.apply --detach` printed. Default: the last.",
    "address": "Run the trials on this Ray cluster, such as head:6379. Default: in processes here.",
    "of": "shape, board or target. Default: shape.",
    "forget": "A host, or an ACCOUNT/SERVICE, that has left the target and is gone for good. Nothing is stopped.",
    "qlora": "Load the base in four bits (NF4), in about a third of the memory.",
    "probes": "Questions to score base and adapter on, in the form that `quality` takes.",
    "regression": "General chats that must not get worse. Default: a small set that comes with Seatrial.",
    "command": "A `vllm serve`, `llama-server` or `docker run` line, or - to paste it on stdin.",
    "context": "The cluster, as `kubectl config get-contexts` names it. Default: the shape's.",
    "namespace": "The namespace. Default: the shape's.",
    "off": "Act on this box again.",
    "json": "Print one JSON object on stdout.",
}
REPEATED = ("waive", "source", "corpus")
SWITCHES = ("yes", "detach", "adopt", "check", "follow", "once", "trust-remote-code", "qlora", "off", "json")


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


def parser(doc: str | None, *shared_flags: str, **own_help: str) -> argparse.ArgumentParser:
    """Build a script's parser: --json, the flags of HELP that it names, and those with help of its own."""
    if doc and sys.modules["__main__"].__spec__:  # run with -m, and perhaps with no clone at hand
        doc = re.sub(r"python scripts/(\w+)\.py", r"python -m seatrial.scripts.\1", doc)
    made = Parser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    helps = HELP | own_help
    for flag in dict.fromkeys((*shared_flags, *own_help, "json")):
        if flag in SWITCHES:
            made.add_argument(f"--{flag}", action="store_true", help=helps[flag])
        elif flag in REPEATED:
            made.add_argument(f"--{flag}", action="append", default=[], help=helps[flag])
        else:
            made.add_argument(f"--{flag}", default="", help=helps[flag])
    return made


def number(kind: type[Number], least: float, most: float = math.inf) -> Callable[[str], Number]:
    def read(text: str) -> Number:
        with suppress(ValueError):
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        span = f"from {least:g} to {most:.10g}" if math.isfinite(most) else f"of {least:g} or more"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' if kind is int else ''}number {span}")

    return read


def option(parser: argparse.ArgumentParser, of: type, name: str, read: Callable[[str], Any], text: str) -> None:
    """Add the flag for a field of a dataclass, with that field's default."""
    parser.add_argument(
        f"--{name.replace('_', '-')}", type=read, default=getattr(of, name), help=f"{text} Default: %(default)s."
    )


def options(kind: type[Options], args: argparse.Namespace) -> Options:
    """Build a dataclass from the flags that are named after its fields."""
    return kind(**{name: getattr(args, name) for name in vars(kind())})


def listed(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(read(part.strip()) for part in text.split(",")))


def run(job: Callable[[], Result], as_json: bool) -> int:
    """Print the job's result or its expected error, and return the exit code."""
    try:
        with stdout_diverted() if as_json else nullcontext():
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


def run_with_flags(job: Callable[..., Result], args: argparse.Namespace) -> int:
    """Run a job whose parameters are named after the script's flags."""
    return run(lambda: job(**{name: value for name, value in vars(args).items() if name != "json"}), args.json)


def report_error(message: str, code: int, as_json: bool) -> int:
    say(f"error: {message}")
    if as_json:
        verdict = {number: name for name, number in EXIT_CODES.items()}.get(code)
        show(json.dumps({"verdict": verdict, "error": message, "exit_code": code}))
    return code
