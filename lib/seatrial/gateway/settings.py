"""The gateway's routes and keys as they are now.

The files are looked at before each request. So once a driver has written one, no later request goes by the old.
"""

import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from .keys import NamedKey, decode_keys
from .output import warn
from .routes import WATCHER_FILE, LaneRoute, Routes

Content = TypeVar("Content")
DRIVER_TIMEOUT_S = 20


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
        self.driver_heard_at = -float("inf")  # when a request last carried the token
        self.refresh()

    def refresh(self) -> None:
        if routes := self._routes_file:
            routes.refresh()
            self.routes = routes.content or self.routes
        if keys := self._keys_file:
            keys.refresh()
            self.keys = (keys.content or {}) if keys.exists else None  # a damaged file lets no stranger in

    def state_of(self, lane: LaneRoute) -> str:
        """Return the lane's state. With no driver at work nothing drains, and only a watcher brings a lane back."""
        if lane.state == "down" or (lane.state == "serving" and not lane.provisional) or self._has_driver():
            return lane.state
        if lane.url and not lane.provisional:
            return "serving"
        return "asleep" if lane.on_demand else "booting" if self.has_watcher() else "down"

    def has_watcher(self) -> bool:
        return self._is_locked(WATCHER_FILE, exclusively=True)

    def _has_driver(self) -> bool:
        return self._is_locked(".")

    def _is_locked(self, name: str, *, exclusively: bool = False) -> bool:
        """Tell whether anyone has locked this file of the routes' folder. The kernel frees it when its holder dies."""
        if self._routes_file is None:
            return False
        try:
            file = os.open(self._routes_file.path.parent / name, os.O_RDONLY)
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if exclusively else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            finally:
                os.close(file)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


class ClusterSettings(GatewaySettings):
    """A pod sees no lock of another process."""

    def has_watcher(self) -> bool:
        return True

    def _has_driver(self) -> bool:
        return bool(self.routes.token_hash) and time.monotonic() - self.driver_heard_at < DRIVER_TIMEOUT_S
