"""A shape as `init` builds it, and its text: the keys, the reason for each choice, and all that was left out."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from seatrial.base.console import plain
from seatrial.engines.lane_draft import LaneDraft
from seatrial.spec.shape import LaneSpec

WIDTH = 120
TABLES = ("args", "env", "accept")
ON_THE_BOX = ("model", "mmproj", "source")


@dataclass
class ShapeDraft:
    name: str  # for its file
    origin: str
    keys: dict[str, Any]  # of the top level, with the gateway's in a table
    reasons: dict[str, str]
    lanes: dict[str, LaneDraft]
    not_carried: list[str] = field(default_factory=list)
    to_supply: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def data(self) -> dict[str, Any]:
        return {"schema": 1, **self.keys, "lanes": {name: lane.keys for name, lane in self.lanes.items()}}

    def sections(self) -> dict[str, list[str]]:
        """Return what the user should read, under its headings."""
        found = {"You must supply": self.to_supply, "Not carried over": self.not_carried, "Notes": self.notes}
        return {heading: lines for heading, lines in found.items() if lines}

    def text(self, folder: Path) -> str:
        """Return the file. Paths inside `folder` are written from there, so that the two can move together."""
        lines = _comment(f"Written by `seatrial init` from {self.origin}.")
        for heading, items in self.sections().items():
            lines += ["#", f"# {heading}:", *(line for item in items for line in _comment(item, "  - "))]
        lines += ["", "schema = 1", *_entries(self.keys, self.reasons, "", ["gateway"])]
        for name, lane in self.lanes.items():
            keys = {key: _relative(key, lane.keys[key], folder) for key in LaneSpec.model_fields if key in lane.keys}
            lines += ["", f"[lanes.{_key(name)}]"]
            lines += [] if "context" in keys else ["# context = 8192  # set it to one request's window, in tokens"]
            lines += _entries(keys, lane.reasons, f"lanes.{_key(name)}.", list(TABLES))
        return "\n".join([*lines, ""])


def _entries(keys: Mapping[str, Any], reasons: Mapping[str, str], owner: str, tables: list[str]) -> Iterator[str]:
    for key, value in keys.items():
        yield from () if key in tables else _entry(key, value, reasons.get(key, ""))
    for table in filter(keys.get, tables):
        yield from ["", f"[{owner}{table}]"]
        for key, value in keys[table].items():
            yield from _entry(key, value, reasons.get(f"{table}.{key}", ""))


def _entry(key: str, value: Any, reason: str) -> list[str]:
    line, reason = f"{_key(key)} = {_value(value)}", _one_line(reason)
    if isinstance(value, list) and len(line) > WIDTH:
        return [*_comment(reason), f"{_key(key)} = [", *(f"    {_value(item)}," for item in value), "]"]
    if reason and len(line) + len(reason) + 4 <= WIDTH:
        return [f"{line}  # {reason}"]
    return [*_comment(reason), line]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{_key(key)} = {_value(inner)}" for key, inner in value.items()) + " }" if value else "{}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    is_literal = isinstance(value, str) and '"' in value and "'" not in value and value.isprintable()
    return tomlkit.string(value, literal=True).as_string() if is_literal else tomlkit.item(value).as_string()


def _comment(text: str, bullet: str = "") -> list[str]:
    indents = {"initial_indent": f"# {bullet}", "subsequent_indent": "# " + " " * len(bullet)}
    return textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False, **indents).wrap(_one_line(text))  # type: ignore[arg-type]


def _one_line(text: str) -> str:
    """Keep a source's text inside its comment."""
    return " ".join(plain(text).split())


def _relative(key: str, value: Any, folder: Path) -> Any:
    if key == "mounts":
        return [{inner: _relative(inner, item, folder) for inner, item in mount.items()} for mount in value]
    is_inside = (
        key in ON_THE_BOX and value.startswith("/") and folder != Path("/") and Path(value).is_relative_to(folder)
    )
    return f"./{Path(value).relative_to(folder)}" if is_inside else value
