"""A release as it travels to another machine, whose home and cache are elsewhere."""

import base64
import re
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.files import write_if_different
from seatrial.spec.release import Release


def pack_release(release: Release) -> dict[str, Any]:
    """Return the release with the home's copies of its small files. Models do not travel."""
    named = [mount.source for service in release.services.values() for mount in service.mounts]
    files = {
        str(path.relative_to(paths.copies())): [
            path.stat().st_mode & 0o777,
            base64.b64encode(path.read_bytes()).decode(),
        ]
        for path in (paths.home() / name for name in (*named, *release.questions.values()))
        if path.is_relative_to(paths.copies()) and path.is_file()
    }
    return {"folders": _folders(), "release": release.model_dump(mode="json", by_alias=True), "files": files}


def unpack_release(packed: dict[str, Any]) -> Release:
    """Write the files into this home, and return the release with this machine's paths. Its hashes stay."""
    for name, (mode, content) in packed["files"].items():
        folder, file = Path(name).parts[-2:]
        write_if_different(path := paths.copies() / folder / file, base64.b64decode(content))
        path.chmod(mode)
    here = dict(zip(packed["folders"], _folders(), strict=True))
    there = re.compile("(?:" + "|".join(map(re.escape, here)) + ")(?=/|$)")

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [*map(moved, value)]
        return there.sub(lambda found: here[found[0]], value) if isinstance(value, str) else value

    return Release.model_validate(moved(packed["release"]))


def _folders() -> list[str]:
    return [str(folder) for folder in (paths.copies(), paths.hub(), paths.cache() / "gguf")]
