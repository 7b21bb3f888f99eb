"""What evidence says about where it came from, and what it must leave out so that it can be committed."""

from __future__ import annotations

import functools
import json
import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from seatrial import __version__
from seatrial.base import paths, runner, secrets
from seatrial.base.files import GIB
from seatrial.base.masking import Mask, masked_data, secrets_in

if TYPE_CHECKING:
    from seatrial.spec.release import Release


def provenance() -> dict[str, Any]:
    memory_gib = psutil.virtual_memory().total / GIB
    return {
        "commit": commit(),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory_gib:.1f} GiB",
        "versions": {"seatrial": __version__, "python": platform.python_version()},
    }


@functools.cache
def commit() -> str | None:
    """Return Seatrial's own commit: of the checkout that runs, or the one that pip installed from."""
    checkout = paths.packaged("tasks.py").parent
    if (checkout / ".git").exists():
        git = ["git", "--no-optional-locks", "-C", str(checkout)]
        head = runner.attempt([*git, "rev-parse", "--short=12", "HEAD"])
        edits = runner.attempt([*git, "status", "--porcelain", "--", "lib", "scripts", "tasks.py"])
        return head and head.strip() + ("+edits" if edits else "")
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(metadata.distribution("seatrial").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"][:12])
    return None


class Scrubber:
    """Masks secrets, and replaces this box's folders with names for them."""

    def __init__(self, release: Release | None = None) -> None:
        values = secrets.known_values()
        folders = {Path.cwd(): ".", Path.home(): "~"}
        if release:
            values |= {secrets.secret(name) for service in release.services.values() for name in service.secrets}
            values |= {value for service in release.services.values() for value in secrets_in(service.env)}
            folders.setdefault(Path(release.source).parent, "$SHAPE_FOLDER")
        if sys.prefix != sys.base_prefix:
            folders[Path(sys.prefix)] = "$VIRTUAL_ENV"
        folders |= {paths.home(): "$SEATRIAL_HOME", paths.cache(): "$SEATRIAL_CACHE"}
        self._mask = Mask(values)
        self._names = {str(folder): name for folder, name in folders.items() if folder != Path("/")}
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._folders = re.compile(rf"(?<![\w.-])(?<!:/)({longest_first})(?![\w-])")  # not in ssh://root@box

    def hide(self, values: Iterable[str]) -> None:
        self._mask.hide(values)

    def without_secrets(self, text: str) -> str:
        return self._mask(text)

    def text(self, text: str) -> str:
        text = self._folders.sub(lambda match: self._names[match[1]], self.without_secrets(text))
        return re.sub(r"(/\w+)?/home/[^/\s\"']+", "~", text)  # another user's, as under sudo

    def data(self, value: Any) -> Any:
        return masked_data(value, self.text)
