"""Paths in a lane: what marks one, and where one under a mount is on the box."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seatrial.spec.shape import Mount

PATH_STARTS = ("/", "./", "../", "~")


def path_on_box(mounts: list[Mount], text: str) -> str:
    """Return a path under a mount's target, as the path under its source. Any other text stays as it is."""
    for mount in sorted(mounts, key=lambda mount: len(mount.target), reverse=True):
        target = mount.target.rstrip("/")
        if text == target or text.startswith(f"{target}/"):
            return mount.source + text.removeprefix(target)
    return text
