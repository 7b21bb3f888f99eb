"""What the probe scripts share: their flags, and the row that they leave in the history."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from seatrial.base import paths
from seatrial.base.cluster import attached
from seatrial.base.errors import BadInput, SeatrialError
from seatrial.base.files import content_hash, utc_now
from seatrial.cli import command
from seatrial.evidence.provenance import Scrubber
from seatrial.history import SCHEMA_VERSION, append_record, load_records
from seatrial.probes.stream import DEFAULT_SILENCE_S
from seatrial.probes.target import Target

MAX_CELLS = 1000
A = TypeVar("A")
B = TypeVar("B")


def parser(doc: str | None) -> argparse.ArgumentParser:
    made = command.parser(doc, "url", "model")
    made.add_argument("--no-wait", action="store_true", help="Do not wait for an idle server first.")
    made.add_argument("--config", default="", help="A name for a server that is not the live release, for the history.")
    made.add_argument("--history", type=Path, help="Default: history.jsonl in the evidence folder.")
    made.add_argument(
        "--timeout-s",
        type=command.number(float, 0.001),
        default=DEFAULT_SILENCE_S,
        help="How long a request may stay silent.",
    )
    return made


def grid(rows: Sequence[A], columns: Sequence[B]) -> list[tuple[A, B]]:
    if len(rows) * len(columns) > MAX_CELLS:
        raise BadInput(f"That is {len(rows) * len(columns)} cells, and the limit is {MAX_CELLS}. Ask for fewer.")
    return [(row, column) for row in rows for column in columns]


def connect(args: argparse.Namespace) -> Target:
    if args.history:  # a bad path is found now, and not after the first cell
        load_records(args.history)
    return Target.at(args.url or live_url(), args.model, args.timeout_s)


def live_url() -> str:
    from seatrial.box.live import read_box

    return read_box().require_live().url


def record(target: Target, cells: Sequence[dict[str, Any]], config: str = "", history: Path | None = None) -> None:
    row = {"schema_version": SCHEMA_VERSION, "date": utc_now(), **configuration(target, config), "cells": cells}
    append_record(history or paths.evidence() / "history.jsonl", Scrubber().data(row))


def configuration(target: Target, name: str = "") -> dict[str, Any]:
    """Return what to file results under: the live release's lane if it is the target, else what the server reports."""
    model = target.model
    if (paths.state_file().exists() or attached()) and (lane := _live_lane(target)):
        return lane | {"config": name or lane["config"]}
    reported = content_hash([target.server.root, model.engine, model.context])
    named = {"board": None, "model": model.root or model.id, "image": model.engine}
    return named | {"config": name or None, "config_hash": reported}


def _live_lane(target: Target) -> dict[str, Any] | None:
    # Imported here: they load pydantic, a third of the start-up of a probe that has no box.
    from seatrial.box.changes import drift
    from seatrial.box.live import read_box

    name = target.model.id
    with suppress(SeatrialError):
        box = read_box()
        live = box.require_live()
        is_ours = live.url == target.server.root.replace("localhost", "127.0.0.1") and name in live.lanes
        if is_ours and not any(drift(live.services[own], box.instances.get(own)) for own in live.replicas_of(name)):
            return live.configuration(name)
    return None
