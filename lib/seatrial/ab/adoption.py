"""Writing an arm into its lane, in the shape's own file and with its comments kept."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Table

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.files import read_text, write_whole
from seatrial.base.tomlfile import MAX_MIB
from seatrial.render.shapefile import ShapeFile
from seatrial.render.validation import spelt_as_in
from seatrial.spec.experiments import MERGED_TABLES
from seatrial.spec.shape import LaneSpec

STRING_OR_COMMENT = re.compile(r"""(?s)"{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|#[^\n]*""")


@dataclass(frozen=True)
class Edit:
    path: Path
    files: dict[Path, bytes]  # the shape, and what a copy of a built-in one needs beside it
    before: dict[Path, bytes | None]
    notes: list[str]

    def write(self) -> None:
        for path, content in self.files.items():
            write_whole(path, content)

    def undo(self) -> None:
        for path, content in self.before.items():
            if content is None:
                path.unlink(missing_ok=True)
            else:
                write_whole(path, content)


def plan_edit(source: ShapeFile, arm: str, unwritten: dict[str, Any] | None = None) -> Edit:
    """Plan the edit that adopts an arm, without writing it. A lane's own name as `arm` changes no key.

    `unwritten` is the arm's table, if the shape's file does not have it.
    """
    if source.path.is_relative_to(paths.sent()):
        raise BadInput(
            f"--adopt would edit {source.path}, a copy that a fleet sent and would put back. "
            "Pass --shape with your own file, or leave out --adopt."
        )
    text, notes = read_text(source.path, MAX_MIB), list[str]()
    if unwritten or arm in source.shape.arms:
        edited, notes = _adopted(text.replace("\r\n", "\n"), arm, unwritten)
        text = edited.replace("\n", "\r\n") if "\r\n" in text else edited
    built_in, own = paths.packaged("shapes"), Path("shapes").resolve()
    path, files = source.path, {source.path.resolve(): text.encode()}
    if source.path.resolve().parent == built_in != own:
        path = own / source.path.name
        beside = {own / Path(file).relative_to(built_in): content for file, content in source.copied_files.items()}
        files = {path: text.encode()} | beside
        for file in files:
            if file.exists() and file.read_bytes() != beside.get(file):
                raise BadInput(f"--adopt would copy the built-in shape over {file}. Pass --shape {path}, or move it.")
    return Edit(path, files, {file: file.read_bytes() if file.exists() else None for file in files}, notes)


def _adopted(text: str, name: str, unwritten: dict[str, Any] | None = None) -> tuple[str, list[str]]:
    document: Any = tomlkit.parse(text)
    winner = dict(unwritten) if unwritten else document["arms"][name].unwrap()
    lane_name = winner.pop("lane")
    lane = document["lanes"][lane_name]
    arms = {key: arm for key, arm in document.get("arms", {}).items() if unwritten or key != name}
    others = {key: arm for key, arm in arms.items() if arm["lane"] == lane_name}
    notes = []
    for table, key, value in _settings(winner):
        old = _get(lane, table, key)
        if old == value:
            continue
        if old is None and table is None:
            default = LaneSpec.model_fields[key].get_default(call_default_factory=True)
            old = {} if key == "accept" else default
        _set(lane, table, key, value)
        # The other arms were laid over the old lane. They are given its value, so that they stay what they were.
        for other, arm in others.items():
            if _get(arm, table, key) is None and old is None:
                notes.append(f"Arm {other} now has {'.'.join(filter(None, (table, key)))} too, from its lane.")
            elif _get(arm, table, key) is None:
                _set(arm, table, key, old)
    edited = tomlkit.dumps(document)
    if lost := list((_comments(text) - _comments(edited)).elements()):
        notes.append("The comments of the values that were replaced are now at the end of the file.")
    return "\n".join([edited, *lost, ""]) if lost else edited, notes


def _comments(text: str) -> Counter[str]:
    return Counter(token.rstrip() for token in STRING_OR_COMMENT.findall(text) if token.startswith("#"))


def _settings(arm: dict[str, Any]) -> list[tuple[str | None, str, Any]]:
    whole: list[tuple[str | None, str, Any]] = [(None, k, value) for k, value in arm.items() if k not in MERGED_TABLES]
    return whole + [(table, key, value) for table in MERGED_TABLES for key, value in arm.get(table, {}).items()]


def _get(owner: Any, table: str | None, key: str) -> Any:
    values = owner.unwrap().get(table, {}) if table else owner.unwrap()
    return values.get(spelt_as_in(values, key) if table == "args" else key)


def _set(owner: Any, table: str | None, key: str, value: Any) -> None:
    if table:
        if table not in owner:
            owner[table] = tomlkit.inline_table()
        owner = owner[table]
        key = spelt_as_in(owner, key) if table == "args" else key
    if isinstance(value, dict) and isinstance(owner.get(key), Table):  # it holds the comments up to the next section
        for inner in owner[key].keys() - value.keys():
            del owner[key][inner]
        for inner, new in value.items():
            _set(owner[key], None, inner, new)
    elif key not in owner or owner.unwrap()[key] != value:
        owner[key] = _inline(value)


def _inline(value: Any) -> Any:
    """Return the value as inline TOML. A new [section] could land in the wrong place, or take the keys after it."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(inner) for key, inner in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return value
