"""The releases that the box keeps, each in a folder named by its hash."""

from __future__ import annotations

import shutil
from pathlib import Path

from pydantic import ValidationError

from seatrial.base import paths
from seatrial.base.errors import NeedsPerson
from seatrial.base.files import content_hash, write_whole
from seatrial.render.renderer import gateway_folder, kept_path
from seatrial.runtimes.compose_file import compose_yaml
from seatrial.spec.release import Release
from seatrial.spec.shape import GATEWAY

COMPOSE_FILE = "compose.yaml"


def release_folder(release_hash: str) -> Path:
    return paths.home() / "releases" / release_hash


def store_release(release: Release, kept: dict[str, bytes]) -> None:
    for source, content in kept.items():
        _write_if_different(kept_path(source, content), content)
        shutil.copymode(source, kept_path(source, content))
    folder = release_folder(release.hash)
    if release.runtime == "compose":
        write_compose_folder(release, folder)
    else:
        for name, text in release.gateway_files.items():
            _write_if_different(gateway_folder(content_hash(release.gateway_files)) / name, text.encode())
    write_whole(folder / "release.json", release.model_dump_json(indent=2, by_alias=True))


def write_compose_folder(release: Release, folder: Path) -> None:
    """All that a plain `docker compose up` needs there."""
    for name, text in release.gateway_files.items():
        write_whole(folder / GATEWAY / name, text)
    write_whole(folder / COMPOSE_FILE, compose_yaml(release, paths.project()))


def load_release(release_hash: str) -> Release:
    path = release_folder(release_hash) / "release.json"
    try:
        return Release.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise NeedsPerson(
            f"{path} is missing, damaged or from a newer Seatrial. Restore it, or run `seatrial down`."
        ) from None


def _write_if_different(path: Path, content: bytes) -> None:
    if not (path.exists() and path.read_bytes() == content):
        write_whole(path, content)
