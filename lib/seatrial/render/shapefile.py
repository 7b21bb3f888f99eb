"""Finding a shape, applying an arm, and reading the files that it names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.errors import BadInput, BadKey, suggest
from seatrial.base.files import MIB, content_hash
from seatrial.base.tomlfile import read_toml, validate
from seatrial.engines import ENGINES
from seatrial.engines.common import flag_name
from seatrial.models import scales as kv_scales
from seatrial.models.adapter_folder import AdapterFolder
from seatrial.spec.board import Board, detect_board, load_board, read_machine
from seatrial.spec.release import Release
from seatrial.spec.shape import Lane, Shape

MAX_KEPT_BYTES = MIB
MERGED_TABLES = ("args", "env", "memory")  # an arm changes these key by key


@dataclass(frozen=True)
class ShapeFile:
    name: str
    path: Path
    arm: str | None
    hash: str  # of the shape, its board and its kept files: the same on every machine
    shape: Shape  # with the arm applied, and its paths made absolute
    board: Board
    kept: dict[str, bytes]  # scales and small read-only mounts by path: a release keeps its own copy of each
    stamps: dict[str, str]  # local models and large mounted files by path: they change when the file does
    adapters: dict[str, AdapterFolder] = field(default_factory=dict)  # by path, those that exist


def known_shapes(folder: Path = Path("shapes"), *, built_in: bool = True) -> dict[str, Path]:
    folders = (paths.packaged("shapes"), folder) if built_in else (folder,)
    return {path.stem: path for each in folders for path in sorted(each.glob("*.toml"))}


def choose_shape(board: str = "", shape: str = "", arm: str = "") -> ShapeFile:
    """The shape that a command's --board, --shape and --arm stand for."""
    if shape:
        chosen = load_shape(shape, arm)
        if board and load_board(board) != chosen.board:
            raise BadInput(f"{chosen.path}: board: is {chosen.shape.board!r}, not {board!r}. Drop --board.")
        return chosen
    board = board or detect_board(read_machine())
    default = load_board(board).default_shape
    if default is None:
        raise BadInput(f"{board}: default_shape: missing. Add it, or pass --shape.")
    return load_shape(default, arm)


def live_or_chosen_shape(live: Release | None, board: str, shape: str, arm: str = "") -> tuple[ShapeFile, str]:
    """As `choose_shape`, but the default is the live release's file. Also gives the runtime that it is live in."""
    source = load_shape(live.source, arm) if live and not (board or shape) else choose_shape(board, shape, arm)
    return source, live.runtime if live and live.name == source.name else ""


def load_shape(name_or_path: str | Path, arm: str = "", beside: Path = Path()) -> ShapeFile:
    path = _find(str(name_or_path), beside)
    shape = load_as_written(path, arm)
    try:
        board = load_board(shape.board, path.parent)
    except BadInput as error:
        raise BadInput(f"{path}: board: {error}") from None

    lanes = {name: _with_absolute_paths(lane, path.parent) for name, lane in shape.lanes.items()}
    kept, stamps = _read_inputs(list(lanes.values()))
    folders = [Path(lane.adapter) for lane in lanes.values() if lane.adapter]
    adapters = {str(folder): AdapterFolder.read(folder) for folder in folders if folder.exists()}
    identity = [
        shape.written(),
        list(shape.lanes),  # their order breaks ties in the boot order
        board.model_dump(exclude_defaults=True),
        [content_hash(content) for content in kept.values()] + [each.hash for each in adapters.values()],
    ]
    resolved = shape.model_copy(update={"lanes": lanes})
    return ShapeFile(path.stem, path, arm or None, content_hash(identity), resolved, board, kept, stamps, adapters)


def load_as_written(path: Path, arm: str = "") -> Shape:
    shape = _validated(read_toml(path), path)
    variations = {name: _with_arm(shape, name, path) for name in shape.arms}
    if arm and arm not in variations:
        raise BadInput(f"{path}: arms: there is no arm {arm!r}. {suggest(arm, variations)}")
    return variations.get(arm, shape)


def spelt_as_in(args: Iterable[str], flag: str) -> str:
    """An arm's `max_num_seqs` replaces the lane's `max-num-seqs`."""
    return next((each for each in args if flag_name(each) == flag_name(flag)), flag)


def _find(name_or_path: str, beside: Path) -> Path:
    if "/" in name_or_path or name_or_path.lower().endswith(".toml"):
        return (beside / paths.expand(name_or_path)).absolute()
    shapes = known_shapes() | known_shapes(beside / "shapes", built_in=False)
    if name_or_path not in shapes:
        raise BadInput(f"No shape is named {name_or_path!r}. {suggest(name_or_path, shapes)}")
    return shapes[name_or_path].absolute()


def _validated(data: dict[str, Any], path: Path) -> Shape:
    shape = validate(Shape, data, path)
    for name, lane in shape.lanes.items():
        try:
            ENGINES[lane.engine].validate(lane)
        except BadKey as error:
            raise BadInput(f"{path}: lanes.{name}.{error.key}: {error}") from None
    return shape


def _with_arm(shape: Shape, name: str, path: Path) -> Shape:
    arm, data = shape.arms[name], shape.written()
    lane = data["lanes"][arm.lane]
    for key, value in (arm.model_extra or {}).items():
        if key in MERGED_TABLES and isinstance(value, dict):
            old = lane.get(key, {})
            value = old | {spelt_as_in(old, k) if key == "args" else k: new for k, new in value.items()}
        lane[key] = value
    try:
        return _validated(data, path)
    except BadInput as error:
        raise BadInput(str(error).replace(f": lanes.{arm.lane}.", f": arms.{name}.", 1)) from None


def _with_absolute_paths(lane: Lane, folder: Path) -> Lane:
    def absolute(text: str) -> str:
        path = folder / paths.expand(text)
        return str(path.parent.resolve() / path.name)  # the last part may be a link, and names the model

    mounts = [mount.model_copy(update={"source": absolute(mount.source)}) for mount in lane.mounts]
    model = absolute(lane.model) if lane.is_local else lane.model
    scales = lane.kv_scales and absolute(lane.kv_scales)
    scales = str(Path(scales) / kv_scales.FILE) if scales and not scales.lower().endswith(".json") else scales
    adapter = lane.adapter and absolute(lane.adapter)
    return lane.model_copy(update={"mounts": mounts, "model": model, "kv_scales": scales, "adapter": adapter})


def _read_inputs(lanes: list[Lane]) -> tuple[dict[str, bytes], dict[str, str]]:
    kept, stamps = {}, {}
    for lane in lanes:
        if lane.is_local:
            stamps[lane.model] = stamp(Path(lane.model))
        if lane.kv_scales and Path(lane.kv_scales).is_file():
            kv_scales.read_scales(Path(lane.kv_scales))
            kept[lane.kv_scales] = Path(lane.kv_scales).read_bytes()
        for mount in lane.mounts:
            source = Path(mount.source)
            if not (mount.read_only and source.is_file()):
                continue
            if source.stat().st_size <= MAX_KEPT_BYTES:
                kept[mount.source] = source.read_bytes()
            else:
                stamps[mount.source] = stamp(source)
    return kept, stamps


def stamp(path: Path) -> str:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return content_hash([(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()])
