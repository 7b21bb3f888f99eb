"""The history of measurements: JSON Lines, one row for each configuration. Part of the stable API."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import MIB, locked_folder, utc_now, write_whole

SCHEMA_VERSION = 1
KEY = ("board", "model", "image", "config")
MAX_MIB = 256
# A cell with no `workload` table is keyed by all that is not named like a result: in doubt, both cells are kept.
RESULT_KEY = re.compile(
    r"date|clean|cold|ok|failed|errors?|recalled|verdict|detail|value|score|results?|spec|mean|median|p\d+"
    r"|(.*_)?(tps|rps|ms|s|ttft|tpot|latency|throughput)(_.*)?"
)

Row = dict[str, Any]

__all__ = ["SCHEMA_VERSION", "HistoryWarning", "append_record", "load_records"]


class HistoryWarning(UserWarning):
    """A line is not a row. It is never thrown away."""


def load_records(path: str | os.PathLike[str]) -> list[Row]:
    """Return every row as it was stored, oldest first. A row without `schema_version` is legacy."""
    path = Path(path).resolve()
    if not path.exists():
        return []
    with locked_folder(path.parent, shared=True):
        lines = _lines(path)
    rows = []
    for number, line in enumerate(lines, 1):
        if (row := _row(line)) is not None:
            rows.append(row)
        elif line.strip():
            what = "is torn, and the next append sets it aside" if _is_torn(line) else "is not a JSON object"
            warnings.warn(f"{path}: line {number} {what}. It was skipped.", HistoryWarning, stacklevel=2)
    return rows


def append_record(path: str | os.PathLike[str], record: Mapping[str, Any]) -> None:
    """Merge the record's `cells` into the row of the same configuration, or else add it as a new row."""
    path, row = Path(path).resolve(), dict(record)
    is_keyed = all(name in row for name in KEY) and row["config"] is not None
    if is_keyed:
        row = _stamped({"schema_version": SCHEMA_VERSION, **row})
    line = _line(row)
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked_folder(path.parent):
        _repair_last_line(path)
        if is_keyed and row["schema_version"] == SCHEMA_VERSION and _merge(path, json.loads(line)):
            return
        with path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())


def _merge(path: Path, row: Row) -> bool:
    lines, identity = _lines(path) if path.exists() else [], _identity(row)
    # Most lines can be passed over without parsing them: JSON writes plain names in only one way.
    names = [json.dumps(row[key]).encode() for key in KEY if isinstance(row[key], str)]
    names = [name for name in names if b"\\" not in name and b"/" not in name]
    for index in reversed(range(len(lines))):
        stored = _row(lines[index]) if all(name in lines[index] for name in names) else None
        if stored is None or _identity(stored) != identity:
            continue
        old, new = _stamped(stored).get("cells"), row.get("cells")
        if isinstance(old, list) and isinstance(new, list):
            rerun = {_workload(cell) for cell in new}
            cells: Any = [cell for cell in old if _workload(cell) not in rerun] + new
        elif isinstance(old, dict) and isinstance(new, dict):
            cells = old | new
        else:
            continue
        kept = {key: value for key, value in stored.items() if key not in ("date", "clean")}
        lines[index] = json.dumps(kept | row | {"cells": cells}).encode() + b"\n"
        write_whole(path, b"".join(lines))
        return True
    return False


def _identity(row: Row) -> Row:
    """Return the keys that identify a row. Any `config_*` key counts, so a changed configuration gets a new row."""
    return {
        name: value for name, value in row.items() if name in (*KEY, "schema_version") or name.startswith("config_")
    }


def _workload(cell: Any) -> str:
    if isinstance(cell, dict):
        cell = (
            cell.get("workload") or {key: value for key, value in cell.items() if not RESULT_KEY.fullmatch(key)} or cell
        )
    return json.dumps(json.loads(json.dumps(cell), parse_int=float), sort_keys=True)  # 1 is 1.0


def _stamped(row: Row) -> Row:
    """Give each cell its own date and clean flag, since a merge changes the row's."""
    own = {"date": row.get("date") or utc_now(), "clean": row.get("clean")}

    def stamp(cell: Any) -> Any:
        return cell | {key: cell.get(key, value) for key, value in own.items()} if isinstance(cell, dict) else cell

    cells = row.get("cells")
    if isinstance(cells, list):
        return row | {"cells": [stamp(cell) for cell in cells]}
    return row | {"cells": {name: stamp(cell) for name, cell in cells.items()}} if isinstance(cells, dict) else row


def _repair_last_line(path: Path) -> None:
    """Set aside the part of a line that a killed writer left, so that the next row is not joined to it."""
    if not path.exists() or path.stat().st_size == 0:
        return
    with path.open("r+b") as file:
        size = file.seek(-1, os.SEEK_END) + 1
        if file.read() == b"\n":
            return
        last = _lines(path)[-1]
        if not _is_torn(last):
            file.write(b"\n")
            return
        aside = path.with_name(f"{path.name}.torn")
        write_whole(aside, (aside.read_bytes() if aside.exists() else b"") + last + b"\n")
        file.truncate(size - len(last))
    warnings.warn(f"{path}: its last line was torn, and is kept in {aside.name}.", HistoryWarning, stacklevel=3)


def _is_torn(line: bytes) -> bool:
    return line.startswith((b"{", b"\0")) and not line.endswith((b"\n", b"\r")) and _row(line) is None


def _lines(path: Path) -> list[bytes]:
    if path.is_dir():
        raise BadInput(f"{path}: is a folder. Name a .jsonl file.")
    if path.stat().st_size > MAX_MIB * MIB:
        raise BadInput(f"{path}: larger than the limit of {MAX_MIB} MiB. Move it aside to start a new one.")
    return path.read_bytes().splitlines(keepends=True)


def _row(line: bytes) -> Row | None:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _line(row: Row) -> bytes:
    try:
        return json.dumps(row, allow_nan=False).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise BadInput(f"A history row must be plain JSON, with null for unknown: {error}.") from None
