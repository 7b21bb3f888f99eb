"""Finding a shape, applying an arm, and reading the files that it names."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import MIB, content_hash, file_fingerprint
from seatrial.base.tomlfile import read_toml
from seatrial.engines.vllm_six_bit import context_mistake
from seatrial.models import scales as kv_scales
from seatrial.models.adapter_folder import AdapterFolder
from seatrial.models.questions import read_questions
from seatrial.render.validation import load_as_written, load_varied
from seatrial.spec.board import Board, detect_board, load_board, read_machine
from seatrial.spec.release import Release
from seatrial.spec.shape import LaneSpec, Shape

MAX_COPIED_BYTES = MIB


@dataclass(frozen=True)
class ShapeFile:
    name: str
    path: Path
    arm: str | None
    hash: str  # of the shape, its board and its copied files: the same on every machine
    shape: Shape  # with the arm applied, and its paths made absolute
    board: Board
    copied_files: dict[str, bytes]  # scales, questions and small read-only mounts by path: a release keeps copies
    file_fingerprints: dict[str, str]  # local models and large mounted files by path: they change when the file does
    adapters: dict[str, AdapterFolder] = field(default_factory=dict)  # by path, those that exist


def known_shapes(folder: Path = Path("shapes"), *, built_in: bool = True) -> dict[str, Path]:
    folders = (paths.packaged("shapes"), folder) if built_in else (folder,)
    return {path.stem: path for place in folders for path in sorted(place.glob("*.toml"))}


def choose_shape(board: str = "", shape: str = "", arm: str = "") -> ShapeFile:
    """Return the shape that a command's --board, --shape and --arm stand for."""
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
    """Choose a shape, by default the live release's file. Also return the runtime that it is live in."""
    source = load_shape(live.source, arm) if live and not (board or shape) else choose_shape(board, shape, arm)
    return source, live.runtime if live and live.name == source.name else ""


def load_shape(name_or_path: str | Path, arm: str = "", beside: Path = Path()) -> ShapeFile:
    path = _find(str(name_or_path), beside)
    return _with_files(load_as_written(path, arm), path, arm)


def vary_shape(source: ShapeFile, name: str, arm: dict[str, Any]) -> ShapeFile:
    """Return the shape with an arm applied that is not in its file."""
    return _with_files(load_varied(source.path, arm), source.path, name)


def scales_file(written: str) -> str:
    """Return the file that `kv_scales` means. It may name the file's folder."""
    return written if written.lower().endswith(".json") else str(Path(written) / kv_scales.FILE)


def _with_files(shape: Shape, path: Path, arm: str) -> ShapeFile:
    board = load_board(shape.board, path.parent)
    lanes = {name: _with_absolute_paths(lane, path.parent) for name, lane in shape.lanes.items()}
    copied_files, file_fingerprints = _read_inputs(lanes, path)
    folders = [Path(lane.adapter) for lane in lanes.values() if lane.adapter]
    adapters = {str(folder): AdapterFolder.read(folder) for folder in folders if folder.exists()}
    identity = [
        shape.written(),
        list(shape.lanes),  # their order breaks ties in the boot order
        board.identity(shape.board),
        [content_hash(content) for content in copied_files.values()] + [adapter.hash for adapter in adapters.values()],
    ]
    resolved = shape.model_copy(update={"lanes": lanes})
    return ShapeFile(
        path.stem, path, arm or None, content_hash(identity), resolved, board, copied_files, file_fingerprints, adapters
    )


def _find(name_or_path: str, beside: Path) -> Path:
    if name_or_path.lower().endswith((".yml", ".yaml", ".sh")) and not _is_toml(beside / paths.expand(name_or_path)):
        command = shlex.join(["seatrial", "init", "--source", name_or_path])
        raise BadInput(f"{name_or_path}: a shape is a TOML file. To make one from this file, run `{command}`.")
    if "/" in name_or_path or name_or_path.lower().endswith(".toml"):
        return (beside / paths.expand(name_or_path)).absolute()
    shapes = known_shapes() | known_shapes(beside / "shapes", built_in=False)
    if name_or_path not in shapes:
        raise BadInput(f"No shape is named {name_or_path!r}. {suggest(name_or_path, shapes)}")
    return shapes[name_or_path].absolute()


def _is_toml(path: Path) -> bool:
    with suppress(BadInput):
        return bool(read_toml(path))
    return False


def _with_absolute_paths(lane: LaneSpec, folder: Path) -> LaneSpec:
    def absolute(text: str) -> str:
        path = folder / paths.expand(text)
        return str(path.parent.resolve() / path.name)  # the last part may be a link, and names the model

    mounts = [mount.model_copy(update={"source": absolute(mount.source)}) for mount in lane.mounts]
    model = absolute(lane.model) if lane.is_local else lane.model
    scales = lane.kv_scales and scales_file(absolute(lane.kv_scales))
    adapter = lane.adapter and absolute(lane.adapter)
    mmproj = absolute(lane.mmproj) if lane.local_mmproj else lane.mmproj
    files = {"mounts": mounts, "model": model, "kv_scales": scales, "adapter": adapter, "mmproj": mmproj}
    accept = lane.accept.model_copy(update={"questions": lane.accept.questions and absolute(lane.accept.questions)})
    return lane.model_copy(update=files | {"accept": accept})


def _read_inputs(lanes: dict[str, LaneSpec], path: Path) -> tuple[dict[str, bytes], dict[str, str]]:
    copied_files, file_fingerprints = {}, {}
    for name, lane in lanes.items():
        if lane.is_local:
            file_fingerprints[lane.model] = file_fingerprint(Path(lane.model))
        if lane.local_mmproj:
            file_fingerprints[lane.mmproj] = file_fingerprint(Path(lane.mmproj))
        if lane.kv_scales and Path(lane.kv_scales).is_file():
            if mistake := context_mistake(lane, kv_scales.read_scales(Path(lane.kv_scales))):
                raise BadInput(f"{path}: lanes.{name}.context: {mistake}")
            copied_files[lane.kv_scales] = Path(lane.kv_scales).read_bytes()
        if (questions := Path(lane.accept.questions)).is_file():
            read_questions(questions)
            copied_files[lane.accept.questions] = questions.read_bytes()
        for mount in lane.mounts:
            source = Path(mount.source)
            if not (mount.read_only and source.is_file()):
                continue
            if source.stat().st_size <= MAX_COPIED_BYTES:
                copied_files[mount.source] = source.read_bytes()
            else:
                file_fingerprints[mount.source] = file_fingerprint(source)
    return copied_files, file_fingerprints
