"""Which shapes the evidence validates: those with a passing record of their exact hash."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from seatrial.base import paths
from seatrial.base.errors import BadInput, SeatrialError, suggest
from seatrial.base.verdict import Verdict, passes_if
from seatrial.cli import command
from seatrial.evidence.reader import order_of
from seatrial.render.shapefile import ShapeFile, known_shapes, load_shape
from seatrial.render.store import load_release

VALIDATING_KINDS = ("rollout", "rollback", "accept")


@dataclass
class Validation:
    state: Literal["validated", "waived", "unvalidated"]
    shape_hash: str
    record: str | None = None
    failed_since: str | None = None  # the newest record of that hash that passed or failed, if it failed

    @property
    def note(self) -> str:
        return f"{self.record}, but {self.failed_since} failed since" if self.failed_since else self.record or ""


@dataclass
class Audit(command.Result):
    verdict: Verdict
    records: int
    unfinished: list[str]
    problems: list[str]
    shapes: dict[str, Validation]  # an arm is SHAPE:ARM

    def text(self) -> str:
        width = max(map(len, self.shapes), default=0)
        lines = [f"{name:<{width}}  {found.state:<11}  {found.note}".rstrip() for name, found in self.shapes.items()]
        lines += [f"unfinished  {name}" for name in self.unfinished] + [f"FAIL  {problem}" for problem in self.problems]
        return "\n".join([*lines, f"{self.verdict}: {self.records} records checked."])


def audit(folder: Path, records: dict[str, dict[str, Any]], problems: list[str], require: Sequence[str] = ()) -> Audit:
    files = known_shapes(folder.parent / "shapes") | known_shapes(built_in=False)
    files |= {name: Path(name) for name in require if name.endswith(".toml")}
    shapes = {}
    for name, path in files.items():
        try:
            source = load_shape(path)
            shapes[name] = validation(source.hash, records)
            shapes |= {f"{name}:{arm}": validation(load_shape(path, arm).hash, records) for arm in source.shape.arms}
        except BadInput as error:
            problems.append(str(error))
    for name in require:
        if name not in shapes and name not in files:
            raise BadInput(f"--require: no shape is named {name!r}. {suggest(name, shapes)} A path works too.")
        if name in shapes and shapes[name].state != "validated":
            problems.append(f"{name} is {shapes[name].state}. Roll it out, and keep the evidence.")
    unfinished = [name for name, record in records.items() if record["verdict"] is None]
    return Audit(passes_if(not problems), len(records), unfinished, problems, shapes)


def own_shapes_first(shapes: dict[str, Validation], records: dict[str, dict[str, Any]]) -> dict[str, Validation]:
    """Add the shapes that were rolled out by their path, and put all of the user's before the built-in ones."""
    packaged = paths.packaged("shapes")
    files = known_shapes() | known_shapes(paths.evidence().parent / "shapes", built_in=False)
    built_in = {name for name, path in files.items() if path.resolve().parent == packaged}
    newest = {
        ":".join(filter(None, (record["shape"], record["arm"]))): record
        for record in sorted(records.values(), key=order_of)
        if record["kind"] in VALIDATING_KINDS and record["shape_hash"]
    }
    own = {}
    for name, record in newest.items():
        source = _shape_file_of(record)
        found = validation(source.hash if source else record["shape_hash"], records)
        if name not in shapes:
            own[name] = found
        elif source and record["shape"] in files and source.path.resolve() != files[record["shape"]].resolve():
            own[f"{name} in {source.path.parent.name}/"] = found
    return own | dict(sorted(shapes.items(), key=lambda item: item[0].partition(":")[0] in built_in))


def _shape_file_of(record: dict[str, Any]) -> ShapeFile | None:
    """Return the record's shape as its file is now, if this box knows the file."""
    with suppress(SeatrialError):
        return load_shape(load_release(str(record.get("release"))).source, record["arm"] or "")
    return None


def validation(shape_hash: str, records: dict[str, dict[str, Any]]) -> Validation:
    ours = sorted(
        (order_of(record), name, record)
        for name, record in records.items()
        if record["shape_hash"] == shape_hash and record["kind"] in VALIDATING_KINDS
    )
    passing = [
        (all(check["verdict"] == "pass" for check in record["checks"]), started, name)
        for started, name, record in ours
        if record["verdict"] == "pass"
    ]
    if not passing:
        return Validation("unvalidated", shape_hash)
    is_whole, _, name = max(passing)
    _, newest, record = [entry for entry in ours if entry[2]["verdict"] in ("pass", "fail")][-1]
    failed_since = newest if record["verdict"] == "fail" else None
    return Validation("validated" if is_whole else "waived", shape_hash, name, failed_since)
