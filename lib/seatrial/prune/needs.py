"""What a release needs on the disk, and which other homes share this one's cache."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil

from seatrial.base import paths
from seatrial.base.files import content_hash
from seatrial.engines import ENGINES
from seatrial.models import hub
from seatrial.spec.release import Release

KINDS = {
    "releases": "releases",
    "files": "releases",
    "adapters": "adapters",
    "gguf": "converted models",
    "overlays": "converted models",
    "hub": "downloads",
}


def item_of(path: Path) -> tuple[Path, str] | None:
    """Return the folder that would be deleted with this path, and its kind. None if Seatrial did not make it."""
    for root, names in (
        (paths.home(), ("releases", "files", "adapters")),
        (paths.cache(), ("gguf", "overlays", "hub")),
    ):
        for name in names:
            if path.is_relative_to(root / name) and (parts := path.relative_to(root / name).parts):
                return (root / name / parts[0], KINDS[name]) if ".." not in parts else None
    return None


def made_for(release: Release) -> Iterator[Path]:
    """Yield what Seatrial has stored, converted or downloaded for the release."""
    yield paths.release_folder(release.hash)
    yield paths.gateway_folder(content_hash(release.gateway_files))
    yield from (Path(adapter.folder) for adapter in release.adapters.values())
    yield from map(Path, release.questions.values())
    yield from (Path(path) for overlay in release.overlays.values() for path in (overlay.folder, overlay.scales))
    yield from (Path(path) for plugin in release.plugins.values() for path in (plugin.folder, plugin.scales))
    for name, lane in release.shape.lanes.items():
        own = {lane.model, lane.mmproj, *(mount.source for mount in lane.mounts)}  # the user's, wherever they lie
        own |= {str(value) for value in lane.args.values()}
        copies = (mount.source for mount in release.services[name].mounts)
        made = [release.models[name], *(path for path in copies if Path(path).is_relative_to(paths.home()))]
        made += [word for word in release.services[name].arguments if lane.mmproj and word.endswith(".gguf")]
        yield from (Path(path) for path in made if path.startswith("/") and path not in own)
        repositories = [*([] if lane.is_local else [lane.model]), *dict(ENGINES[lane.engine].companions(lane))]
        yield from (hub.snapshot_folder(repo, "") for repo in repositories if not repo.startswith(("/", ".", "~")))


def needed_by(release: Release) -> Iterator[Path]:
    """Yield all that, and every other path that the release names: a shape may point into the cache."""
    yield from made_for(release)
    words = [word for service in release.services.values() for word in (*service.argv, *service.env.values())]
    words += [mount.source for service in release.services.values() for mount in service.mounts]
    words += [path for lane in release.shape.lanes.values() for path in (lane.model, lane.adapter, lane.mmproj)]
    yield from _paths_among(words)


def in_use() -> Iterator[Path]:
    """Yield the paths that any process of this user was started with, or has mapped."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            yield from _paths_among(process.cmdline())
            mapped = {line.partition("/")[2] for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines()}
            yield from (Path("/", path) for path in mapped if path)


def other_homes() -> set[Path]:
    """Return the homes that have stored a release on this cache, and the default one."""
    listed = {Path(file.read_text()) for file in paths.homes_folder().glob("seatrial-*")}
    return {home.resolve() for home in (*listed, platformdirs.user_state_path("seatrial"))} - {paths.home().resolve()}


def _paths_among(words: list[str]) -> Iterator[Path]:
    for word in words:
        for path in (
            Path(part) for part in word.replace("=", ",").replace('"', ",").split(",") if part.startswith("/")
        ):
            with suppress(OSError, RuntimeError, ValueError):
                yield from (path, path.resolve(), *(file.resolve() for file in _links_in(path)))
        yield Path(word)


def _links_in(path: Path) -> list[Path]:
    return [file for file in path.iterdir() if file.is_symlink()] if path.is_dir() else []
