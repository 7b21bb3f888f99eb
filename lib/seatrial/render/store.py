"""The releases that the box keeps, each in a folder named by its hash."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from seatrial.base.cluster import attached
from seatrial.base.errors import NeedsPerson
from seatrial.base.files import make_private, write_if_different, write_whole
from seatrial.base.paths import copy_path, home, homes_folder, project, release_folder
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.common import write_plugin_files
from seatrial.runtimes.kubernetes import read_stored_release
from seatrial.spec.release import Release


def store_release(release: Release, copied_files: dict[str, bytes]) -> None:
    write_copies(copied_files)
    write_plugin_files(release)
    _make_folder(release)
    RUNTIMES[release.runtime].store(release)
    record_release(release)


def record_release(release: Release) -> None:
    """Write the release's own file, and leave word of it in the cache, so that another home's `prune` spares it."""
    with suppress(OSError):  # a cache may be read-only
        write_if_different(homes_folder() / project(), os.fsencode(home().resolve()))
    write_whole(_make_folder(release) / "release.json", release.model_dump_json(indent=2, by_alias=True))


def write_copies(copied_files: dict[str, bytes]) -> None:
    for source, content in copied_files.items():
        write_if_different(copy_path(source, content), content)
        shutil.copymode(source, copy_path(source, content))


def _make_folder(release: Release) -> Path:
    (folder := release_folder(release.hash)).mkdir(parents=True, exist_ok=True)
    make_private(folder)  # a proxy's URL may hold its password
    return folder


def load_release(release_hash: str) -> Release:
    path = release_folder(release_hash) / "release.json"
    if not path.exists() and attached() and (release := read_stored_release(release_hash)):
        record_release(release)  # another operator's
    try:
        return Release.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise NeedsPerson(
            f"{path} is missing, damaged or from a newer Seatrial. Restore it, or run `seatrial down`."
        ) from None


def stored_releases() -> list[str]:
    return sorted(path.parent.name for path in home().glob("releases/*/release.json"))
