"""The gateway's routes and keys as they are now.

The files are looked at before each request. So once a driver has written one, no later request goes by the old.
"""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from .keys import NamedKey, decode_keys
from .output import warn
from .routes import LaneRoute, Routes

Content = TypeVar("Content")


class WatchedFile(Generic[Content]):
    def __init__(self, path: Path, decode: Callable[[bytes], Content]) -> None:
        self.path, self._decode = path, decode
        self.exists = True
        self.content: Content | None = None  # the last that could be read
        self._seen: object = None

    def refresh(self) -> None:
        seen: object
        try:
            status = self.path.stat()
            seen = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError as error:
            seen = type(error)
        if seen == self._seen:
            return
        self.exists = seen is not FileNotFoundError
        try:
            self.content = self._decode(self.path.read_bytes()) if self.exists else self.content
        except ValueError as error:
            warn(f"{self.path} was not loaded: {error}")
        except OSError as error:  # such as too many open files, which may pass
            warn(f"{self.path} was not loaded: {error.strerror}")
            return
        self._seen = seen


class GatewaySettings:
    def __init__(
        self, routes: Routes, api_key: str = "", routes_file: Path | None = None, keys_file: Path | None = None
    ) -> None:
        self.routes, self.api_key = routes, api_key
        self.keys: dict[str, NamedKey] | None = None
        self._routes_file = WatchedFile(routes_file, Routes.decode) if routes_file else None
        self._keys_file = WatchedFile(keys_file, decode_keys) if keys_file else None
        self.refresh()

    def refresh(self) -> None:
        if routes := self._routes_file:
            routes.refresh()
            self.routes = routes.content or self.routes
        if keys := self._keys_file:
            keys.refresh()
            self.keys = (keys.content or {}) if keys.exists else None  # a damaged file lets no stranger in

    def state_of(self, lane: LaneRoute) -> str:
        """Return serving, draining, booting or down. With no driver at work, nothing drains or boots."""
        if (lane.state == "serving" and not lane.provisional) or self._has_driver():
            return lane.state
        return "serving" if lane.url and not lane.provisional else "down"

    def _has_driver(self) -> bool:
        """Tell whether a driver holds its lock on the routes' folder. The kernel frees it when the driver dies."""
        if self._routes_file is None:
            return False
        try:
            folder = os.open(self._routes_file.path.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            finally:
                os.close(folder)
        except OSError:
            return True
        return False
