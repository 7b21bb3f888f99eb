"""A shape with the files that it names by relative path, as they travel to a host. Other paths are the host's own."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.files import MIB, content_hash, file_hash, write_if_different
from seatrial.render.shapefile import ShapeFile, scales_file
from seatrial.render.validation import load_as_written, load_variations
from seatrial.spec.shape import Shape

MAX_MIB = 512
EXPERIMENTS_FILE = ".experiments"  # in a bundle's folder on the host


@dataclass(frozen=True)
class Bundle:
    source: ShapeFile
    hash: str  # comments and layout do not count
    root: Path
    files: list[Path]  # the shape first
    # Of the files that only `ab` and `tune` read. They are not in `hash`, which is in the path of a lane's model.
    experiments_hash: str = ""

    @classmethod
    def of(cls, source: ShapeFile) -> Bundle:
        written, files, size = load_as_written(source.path, source.arm or ""), [], 0
        for file in _relative_files(written, source.path):
            files.append(file)
            if (size := size + file.stat().st_size) > MAX_MIB * MIB:
                raise BadInput(f"{file}: over {MAX_MIB} MiB would be sent. Put it on the host, under an absolute path.")
        shape = Path(os.path.normpath(source.path))
        root = Path(os.path.commonpath([path.parent for path in (shape, *files)]))
        identity = [source.name, source.arm, written.written(), list(written.lanes), _hashes(files, root)]
        more = _files_of_experiments(source.path, files, root)
        experiments_hash = content_hash(_hashes(more, root)) if more else ""
        return cls(source, content_hash(identity), root, [shape, *files, *more], experiments_hash)

    def is_live(self, live: dict[str, Any]) -> bool:
        """Tell whether the host serves this shape, as it was sent or as it was rolled out there by hand."""
        is_all_hashed = not any(
            file.is_relative_to(path) for file in self.files for path in self.source.file_fingerprints
        )
        is_same = (live["shape"], live["shape_hash"]) == (self.source.name, self.source.hash)
        return self.hash in Path(live["source"]).parts or (is_all_hashed and is_same)

    def has_newer_experiments(self, live: dict[str, Any]) -> bool:
        """Tell whether the host was sent this shape without these files for `ab` and `tune`."""
        return self.hash in Path(live["source"]).parts and self.experiments_hash not in ("", live.get("experiments"))

    def packed(self) -> dict[str, Any]:
        files = [
            [str(file.relative_to(self.root)), os.access(file, os.X_OK), base64.b64encode(file.read_bytes()).decode()]
            for file in self.files
        ]
        return {"hash": self.hash, "files": files, "experiments": self.experiments_hash}


def unpack(packed: dict[str, Any]) -> Path:
    """Write the files, and return the shape's path. An equal file is left alone: a live lane may be running on it."""
    folder = paths.sent() / packed["hash"]
    for name, is_program, text in packed["files"]:
        write_if_different(folder / name, base64.b64decode(text))
        (folder / name).chmod(0o755 if is_program else 0o644)  # the hash leaves modes out, so one may have changed
    if experiments_hash := packed.get("experiments"):
        write_if_different(folder / EXPERIMENTS_FILE, experiments_hash.encode())
    return Path(folder / packed["files"][0][0])


def unpacked_experiments(shape: Path) -> str:
    """Return the hash of the files for `ab` and `tune` that came with this shape, if it was sent with any."""
    with suppress(OSError, ValueError):
        return (paths.sent() / shape.relative_to(paths.sent()).parts[0] / EXPERIMENTS_FILE).read_text()
    return ""


def _hashes(files: list[Path], root: Path) -> dict[str, str]:
    return {str(file.relative_to(root)): file_hash(file) for file in files}


def _relative_files(shape: Shape, path: Path) -> Iterator[Path]:
    for name, lane in shape.lanes.items():
        if any(_is_relative(mount.source) and not mount.read_only for mount in lane.mounts):
            raise BadInput(f"{path}: lanes.{name}.mounts: give a writable mount an absolute path on the host.")
        if lane.workers and lane.is_local and _is_relative(lane.model):
            problem = "a fleet would send it to the host, and not to the lane's `workers`"
            raise BadInput(f"{path}: lanes.{name}.model: {problem}. Put it on each box, under one absolute path.")
    for text in _relative_paths(shape, path):
        if not Path(os.path.normpath(path.parent / text)).exists():
            raise BadInput(f"{path}: {text} does not exist here. A file on the host needs an absolute path.")
        yield from _files_at(path.parent / text)


def _files_of_experiments(path: Path, sent: list[Path], root: Path) -> list[Path]:
    """Return the further files that `ab` and `tune` read. A rollout needs none, so what does not fit is left out."""
    shapes, files = load_variations(path), {file: file.stat().st_size for file in sent}
    named = [*filter(_is_relative, (shapes[0].ab.questions, shapes[0].ab.traffic))]
    for text in dict.fromkeys(named + [text for shape in shapes for text in _relative_paths(shape, path)]):
        found = [file for file in _files_at(path.parent / text) if file.is_relative_to(root) and file.exists()]
        more = files | {file: file.stat().st_size for file in found}
        files = more if sum(more.values()) <= MAX_MIB * MIB else files
    return sorted(files.keys() - sent)


def _relative_paths(shape: Shape, path: Path) -> list[str]:
    named = [shape.board] if "/" in shape.board or shape.board.lower().endswith(".toml") else []
    for lane in shape.lanes.values():
        named += [lane.model if lane.is_local else "", lane.kv_scales and scales_file(lane.kv_scales), lane.adapter]
        named += [lane.local_mmproj, lane.accept.questions, *(mount.source for mount in lane.mounts if mount.read_only)]
        named += [word for word in (lane.command or [])[:1] if "/" in word and (path.parent / word).is_file()]
    return list(dict.fromkeys(filter(_is_relative, named)))


def _files_at(path: Path) -> list[Path]:
    found = Path(os.path.normpath(path))
    return sorted(filter(Path.is_file, found.rglob("*"))) if found.is_dir() else [found]


def _is_relative(text: str) -> bool:
    return bool(text) and not text.startswith(("/", "~"))
