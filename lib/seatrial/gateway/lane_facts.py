"""What the gateway says of each lane. It asks the lane, never the shape: the two have differed on real boxes."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .exchange import Headers
from .routes import LaneRoute, RouteTable
from .settings import GatewaySettings
from .upstream import LanePool, LaneRequest

TIMEOUT_S = 5
MAX_PAGE_BYTES = 2**20


class SmallPage:
    """Receives a lane's reply into memory."""

    def __init__(self) -> None:
        self.source: asyncio.ReadTransport | None = None
        self.status, self.headers, self.body = 0, Headers(), b""

    def start(self, status: int, headers: Headers, length: int | None) -> None:
        self.status, self.headers = status, headers

    def write(self, data: bytes) -> None:
        self.body += data[: MAX_PAGE_BYTES - len(self.body)]


async def read_lanes(table: RouteTable, settings: GatewaySettings, pool: LanePool) -> dict[str, dict[str, Any]]:
    facts = await asyncio.gather(*(_read_lane(lane, settings, pool) for lane in table.lanes.values()))
    by_route = dict(zip(table.lanes, facts, strict=True))
    return {name: _of_replicas([by_route[route.name] for route in routes]) for name, routes in table.replicas.items()}


def _of_replicas(replicas: list[dict[str, Any]]) -> dict[str, Any]:
    """A lane serves while any replica does, and any request that fits its shortest context can go to each."""
    if len(replicas) == 1:
        return replicas[0]
    best = min(replicas, key=lambda facts: (not facts["ready"], facts["state"] == "down", facts["context"] or 0))
    return best | {"replicas": len(replicas), "ready_replicas": sum(facts["ready"] for facts in replicas)}


def model_entries(lanes: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """List the lanes as OpenAI lists models, then their aliases: some clients ask only for a name that is listed."""
    entries: list[dict[str, Any]] = [
        {"id": name, "object": "model", "created": 0, "owned_by": lane["engine"] or "seatrial"}
        | {"root": lane["model"], "max_model_len": lane["context"], **lane}
        for name, lane in lanes.items()
    ]
    return entries + [lane | {"id": alias, "alias_of": lane["id"]} for lane in entries for alias in lane["aliases"]]


async def is_healthy(lane: LaneRoute, pool: LanePool) -> bool:
    with suppress(OSError, asyncio.TimeoutError):
        await _get(pool, lane.url, "/health")
        return True
    return False


async def _read_lane(lane: LaneRoute, settings: GatewaySettings, pool: LanePool) -> dict[str, Any]:
    state = settings.state_of(lane)
    facts = {"engine": lane.engine, "task": lane.task, "model": lane.model, "aliases": list(lane.aliases)}
    if state == "serving":
        with suppress(OSError, asyncio.TimeoutError, ValueError, LookupError, TypeError, AttributeError):
            await _get(pool, lane.url, "/health")
            entry = json.loads(await _get(pool, lane.url, "/v1/models"))["data"][0]
            context = entry.get("max_model_len") or (entry.get("meta") or {}).get("n_ctx")
            return facts | {"ready": True, "state": "serving", "context": context}
    elif (
        lane.on_demand and state != "down" and not lane.has_failed
    ):  # it is not asked, so listing the models wakes none
        shown = "asleep" if state == "asleep" else "booting"
        return facts | {"ready": settings.has_watcher(), "state": shown, "context": lane.context}
    return facts | {"ready": False, "state": "booting" if state in ("draining", "booting") else "down", "context": None}


async def _get(pool: LanePool, url: str, path: str) -> bytes:
    page = SmallPage()
    await asyncio.wait_for(pool.send(url, LaneRequest("GET", path, TIMEOUT_S), page), TIMEOUT_S)
    if page.status != 200:
        raise ConnectionError(f"{path} answered {page.status}")
    return page.body
