"""What `prune` would delete. It is only what this home's dropped releases brought, and nothing else needs."""

import collections
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from seatrial.base import paths
from seatrial.base.errors import NeedsPerson
from seatrial.box.state import State
from seatrial.prune.needs import in_use, item_of, made_for, needed_by, other_homes
from seatrial.render.store import load_release, stored_releases
from seatrial.runtimes import RUNTIMES
from seatrial.spec.board import RuntimeName
from seatrial.spec.release import Release

IMAGES = "gateway images"


@dataclass
class Unneeded:
    kind: str
    name: str  # a path, or an image
    bytes: int = 0
    runtime: RuntimeName | None = None  # of an image


@dataclass
class PrunePlan:
    kept: list[str]
    dropped: list[str]
    items: list[Unneeded]  # in the order in which they go: the releases last, so that a run that is cut can be repeated
    notes: list[str] = field(default_factory=list)


def kept_releases(state: State, keep: int) -> list[str]:
    earlier = [digest for digest in state.accepted if digest != state.live]
    in_flight = [state.run.release, state.run.previous] if state.run else []
    wanted = [*(earlier[-keep:] if keep else []), *state.maybe_accepted, state.rollback_to, *in_flight, state.live]
    stored = {*stored_releases(), state.live}  # a live one that is missing is an error
    return [digest for digest in dict.fromkeys(wanted) if digest and digest in stored]


def plan_prune(state: State, keep: int) -> PrunePlan:
    kept, notes = kept_releases(state, keep), list[str]()
    needed, dropped = [load_release(digest) for digest in kept], list[Release]()
    for digest in sorted(set(stored_releases()) - set(kept)):
        try:
            dropped.append(load_release(digest))
        except NeedsPerson:
            notes.append(f"Release {digest} cannot be read, and stays.")
    theirs, unreadable = _releases_of_other_homes()
    protected = [*in_use(), *(path for release in (*needed, *theirs) for path in needed_by(release))]
    found = dict(filter(None, (item_of(path) for release in dropped for path in made_for(release))))
    for folder, _ in filter(None, map(item_of, set(protected))):
        found.pop(folder, None)
    if unreadable:
        notes.append(f"The cache stays whole: {unreadable} is another home's, and cannot be read.")
        found = {folder: kind for folder, kind in found.items() if not folder.is_relative_to(paths.cache())}
    if _is_users_hub():
        notes.append(f"Downloads stay: {paths.hub()} is your own Hugging Face cache, or a link to one.")
        found = {folder: kind for folder, kind in found.items() if folder.parent != paths.hub()}
    found = {folder: kind for folder, kind in found.items() if folder.is_dir() and not folder.is_symlink()}
    found |= {} if _is_users_hub() else dict.fromkeys(_downloads_behind(found, protected), "downloads")
    items = sorted(_with_sizes(found), key=lambda item: Path(item.name).parent == paths.home() / "releases")
    images = [] if unreadable else _images(dropped, [*needed, *theirs])
    return PrunePlan(kept, [release.hash for release in dropped], [*images, *items], notes)


def _releases_of_other_homes() -> tuple[list[Release], Path | None]:
    releases = []
    for home in sorted(other_homes()):
        try:
            for folder in (home / "releases").iterdir() if (home / "releases").exists() else ():
                if (folder / "release.json").exists():
                    releases.append(Release.model_validate_json((folder / "release.json").read_bytes()))
        except (OSError, ValidationError):
            return releases, home
    return releases, None


def _is_users_hub() -> bool:
    default = Path(os.environ.get("XDG_CACHE_HOME") or paths.expand("~/.cache"), "huggingface")
    own = [os.environ.get("HF_HUB_CACHE"), Path(os.environ.get("HF_HOME") or default, "hub"), default / "hub"]
    is_theirs = paths.hub().resolve() in {Path(folder).resolve() for folder in own if folder}
    return is_theirs or paths.hub().is_symlink() or paths.hub().is_mount()


def _downloads_behind(found: dict[Path, str], protected: list[Path]) -> Iterator[Path]:
    """Yield the downloads that a dropped GGUF file is a hard link to, in a repository that stays for another file."""
    links = collections.Counter(_identity(file.lstat()) for folder in found for file in _files_in(folder))
    named = set(protected)
    for blob in paths.hub().glob("models--*/blobs/*"):
        is_last = links[_identity(blob.lstat())] == blob.lstat().st_nlink - 1 > 0
        if is_last and blob.parents[1] not in found and not blob.parents[1].is_symlink() and blob not in named:
            yield from (link for link in blob.parents[1].glob("snapshots/**/*") if link.resolve() == blob.resolve())
            yield blob


def _with_sizes(found: dict[Path, str]) -> list[Unneeded]:
    """A file with several names counts once, and only if all of them go."""
    items, links = [], collections.Counter[tuple[int, int]]()
    for path, kind in sorted(found.items(), key=lambda pair: pair[1] != "downloads", reverse=True):
        items.append(item := Unneeded(kind, str(path)))
        for status in (file.lstat() for file in _files_in(path)):
            links[_identity(status)] += 1
            item.bytes += status.st_size if links[_identity(status)] == status.st_nlink else 0
    return items


def _files_in(path: Path) -> list[Path]:
    if path.is_symlink() or not path.is_dir():
        return [path]
    return [Path(folder, name) for folder, _, names in os.walk(path) for name in names]


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _images(dropped: Iterable[Release], needed: Iterable[Release]) -> list[Unneeded]:
    keep = {image for release in needed for image in RUNTIMES[release.runtime].built_images(release)}
    built = {image: release for release in dropped for image in RUNTIMES[release.runtime].built_images(release)}
    return [
        Unneeded(IMAGES, image, size, release.runtime)
        for image, release in built.items()
        if image not in keep and (size := RUNTIMES[release.runtime].image_bytes(release, image)) is not None
    ]
