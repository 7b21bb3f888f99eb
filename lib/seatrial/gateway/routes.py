"""The routes file: which instance is behind each lane, for users and for a driver's probes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal
from urllib.parse import urlsplit

from .endpoints import GENERATION, SOCKET_URL, TASK_OF
from .errors import HttpError

ROUTES_VERSION = 1
HOLD_S = 60.0
READ_TIMEOUT_S = 7200.0
WATCHER_FILE = "watcher.lock"  # beside the routes. The watcher locks it for as long as it lives
# Requests go to a lane that is serving, are refused by one that is down, and else wait.
RouteState = Literal["serving", "draining", "booting", "asleep", "down"]


@dataclass(frozen=True)
class LaneRoute:
    name: str
    url: str  # empty while the lane has no instance that users may reach
    task: str = "chat"
    model: str | None = None
    engine: str | None = None
    aliases: Sequence[str] = ()
    max_active: int | None = None
    state: RouteState = "serving"
    instance: str = ""
    provisional: bool = False  # the instance is still being checked, so it serves only while that run lives
    on_demand: bool = False
    has_failed: bool = False  # it sleeps, and its last wake failed
    context: int | None = None  # to report while it sleeps
    replica_of: str = ""  # the lane whose requests it shares, unless it is that lane's first replica
    replica: int = 0  # its number, from 2

    @property
    def lane(self) -> str:
        """The name that clients know it by."""
        return self.replica_of or self.name

    def is_replica(self, number: int) -> bool:
        """Tell whether it has that number. Each is replica 0."""
        return number in (0, self.replica or 1)

    def __post_init__(self) -> None:
        address = urlsplit(self.url)
        is_valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
        if not (is_valid or self.url.startswith(f"{SOCKET_URL}/")) and (self.url or self.state == "serving"):
            raise ValueError(f"the url of {self.name!r} must start with http:// or https://")
        if isinstance(self.aliases, str) or not all(isinstance(alias, str) for alias in self.aliases):
            raise ValueError(f"the aliases of {self.name!r} must be a list of names")
        if self.max_active is not None and self.max_active < 1:
            raise ValueError(f"the max_active of {self.name!r} must be at least 1")


@dataclass(frozen=True)
class RouteTable:
    lanes: Mapping[str, LaneRoute] = field(default_factory=dict)
    hold_s: float = HOLD_S
    read_timeout_s: float = READ_TIMEOUT_S
    cors_origins: Sequence[str] = ()
    release: str = ""

    @cached_property
    def replicas(self) -> dict[str, list[LaneRoute]]:
        """The routes of each lane, by the name that clients know."""
        found: dict[str, list[LaneRoute]] = {}
        for route in self.lanes.values():
            found.setdefault(route.lane, []).append(route)
        return found

    def only_replica(self, number: int) -> RouteTable:
        if not (lanes := {name: route for name, route in self.lanes.items() if route.is_replica(number)}):
            raise HttpError(404, "model_not_found", f"No lane has a replica number {number}.")
        return replace(self, lanes=lanes)

    def find(self, model: str | None, path: str = "") -> LaneRoute:
        """Return the lane that a request for this model and path goes to. Of replicas, the first stands for all."""
        task, lanes = TASK_OF.get(path, "chat"), [routes[0] for routes in self.replicas.values()]
        if model:
            matches = [lane for lane in lanes if model in (lane.lane, lane.model, *lane.aliases)]
        else:
            matches = [lane for lane in lanes if lane.task == task] or lanes
        if not model and len(matches) != 1:
            raise HttpError(400, "model_required", f"Name a lane in `model`. The lanes are: {self._names()}.")
        if not matches:
            raise HttpError(404, "model_not_found", f"No lane serves {model!r}. The lanes are: {self._names()}.")
        lane = min(matches, key=lambda lane: (model not in (lane.lane, *lane.aliases), lane.task != task))
        if path in GENERATION and lane.task in ("embed", "rerank"):
            what = "an embedder" if lane.task == "embed" else "a reranker"
            message = f"Lane {lane.lane!r} is {what}, and cannot answer {path}. Chat lanes: {self._names(task)}."
            raise HttpError(400, "wrong_task", message)
        return lane

    def _names(self, task: str | None = None) -> str:
        return ", ".join(name for name, routes in self.replicas.items() if task in (None, routes[0].task)) or "none"


@dataclass(frozen=True)
class Routes:
    users: RouteTable = field(default_factory=RouteTable)
    candidates: RouteTable = field(default_factory=RouteTable)  # for requests that carry the token
    token_hash: str = ""
    committed_by: str = ""  # the run that last switched the users to a release
    url: str = ""  # the gateway's own, as the box reaches it
    version: int = ROUTES_VERSION
    write_id: str = ""  # in a cluster, where a write takes a moment to reach the gateway

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode()

    @classmethod
    def decode(cls, data: bytes) -> Routes:
        """Read the file, or raise ValueError. Unknown keys are left out: a newer driver may write to this gateway."""
        try:
            stored = json.loads(data)
            if stored["version"] != ROUTES_VERSION:
                raise ValueError(f"its version is {stored['version']}, and this gateway reads {ROUTES_VERSION}")
            return cls(**_known(cls, stored | {key: _table(stored[key]) for key in ("users", "candidates")}))
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not a routes file ({type(error).__name__}: {error})") from None


def _table(stored: dict[str, Any]) -> RouteTable:
    lanes = {name: LaneRoute(**_known(LaneRoute, lane)) for name, lane in stored["lanes"].items()}
    return RouteTable(**_known(RouteTable, stored | {"lanes": lanes}))


def _known(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    return {key.name: stored[key.name] for key in fields(kind) if key.name in stored}
