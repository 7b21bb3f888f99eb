"""What the gateway does with each request: check its key, then relay it to a lane or answer it itself."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from . import cors, monitor
from .admission import Admission, LaneRemoved
from .connection import ClientConnection
from .conversation import read_conversation
from .endpoints import ACTIVITY, GENERATION, MODELS, TASK_OF, TRAFFIC
from .errors import HttpError, lane_is_down, try_again
from .exchange import Exchange
from .keys import PROBE, identify
from .lane_facts import is_healthy, model_entries, read_lanes
from .output import warn
from .replica_metrics import read_replica_metrics
from .routes import LaneRoute, RouteTable
from .settings import GatewaySettings
from .traffic import lane_traffic
from .upstream import BodySource, LanePool, LaneRequest, LaneSilent, LaneUnreachable

OPEN_PATHS = ("/health", "/ready")  # a health check has no key
POLLED_PATHS = (*OPEN_PATHS, "/metrics", "/metrics/gateway", ACTIVITY, TRAFFIC)  # logged only when they are refused
MAX_TRIES = 4
MAX_SENT = 2  # of those, the tries that reach a lane. The request itself may be what kills it
MAX_ALARM_WAIT_S = 10


class LaneLost(Exception):
    """The lane failed before any of its reply was relayed, and another replica or a restart can take it."""


class GatewayServer:
    def __init__(self, settings: GatewaySettings, *, logs_requests: bool = False) -> None:
        self.settings, self.admission = settings, Admission(settings)
        self.connections: set[ClientConnection] = set()
        self._pool, self._monitor, self._started = LanePool(), monitor.Monitor(logs_requests=logs_requests), time.time()
        self._counted_keys = settings.keys
        pages: dict[str, Callable[[Exchange], Awaitable[None]]] = {
            "/health": self._health,
            "/ready": self._ready,
            MODELS: self._models,
            "/capabilities": self._capabilities,
            "/metrics": self._lane_metrics,
            "/metrics/gateway": self._own_metrics,
            TRAFFIC: self._traffic,
        }
        self._handlers = {path: {"GET": page, "HEAD": page} for path, page in pages.items()}
        self._handlers |= {path: {"POST": self._forward} for path in TASK_OF}
        self._handlers[ACTIVITY] = {"GET": self._activity, "POST": self._activity}

    def new_connection(self) -> ClientConnection:
        return ClientConnection(self)

    def inspect(self, exchange: Exchange) -> None:
        settings = self.settings
        settings.refresh()
        if settings.keys != self._counted_keys:
            self._counted_keys = settings.keys
            self._monitor.forget_removed_keys({key.name for key in (settings.keys or {}).values()})
        exchange.added_headers = cors.cors_headers(exchange, settings.routes.users.cors_origins)
        if cors.is_preflight(exchange):
            return
        with suppress(*[HttpError] if exchange.path in OPEN_PATHS else []):
            exchange.key = identify(exchange.header, settings.api_key, settings.keys, settings.routes.token_hash)
        if exchange.key == PROBE:
            settings.driver_heard_at = time.monotonic()
        if (methods := self._handlers.get(_route_of(exchange))) is None:
            raise HttpError(404, "no_route", f"{exchange.method} {exchange.path:.200}: Not Found.")
        if exchange.method not in methods:
            message = f"{exchange.method} {exchange.path:.200}: Method Not Allowed."
            raise HttpError(405, "no_route", message, Allow=", ".join(methods))

    async def answer(self, exchange: Exchange) -> None:
        route, has_left = _route_of(exchange), True
        try:
            await self._answer_or_fail(exchange, route)
            has_left = False
        finally:
            if route not in POLLED_PATHS or exchange.error:
                self._monitor.record(exchange, route if route in self._handlers else None, has_left=has_left)

    async def _answer_or_fail(self, exchange: Exchange, route: str) -> None:
        try:
            if exchange.error:
                raise exchange.error
            if cors.is_preflight(exchange):
                cors.answer_preflight(exchange)
            else:
                self.settings.refresh()  # its body may have taken a while
                await self._handlers[route][exchange.method](exchange)
        except HttpError as error:
            exchange.fail(error.with_traceback(None))
        except Exception:
            warn(traceback.format_exc())
            exchange.fail(HttpError(500, "gateway_error", "The gateway failed. Its log has the cause."))

    def _table(self, exchange: Exchange) -> RouteTable:
        table = self.settings.routes.candidates if exchange.key == PROBE else self.settings.routes.users
        return table.only_replica(exchange.only_replica) if exchange.only_replica else table

    async def _forward(self, exchange: Exchange) -> None:
        exchange.body.finish()
        model, sent, tries = exchange.body.finder.model(), 0, 0
        while True:
            try:
                lane, tries = await self._admit(exchange, model), tries + 1
                most_tries = MAX_TRIES + len(self._table(exchange).replicas.get(lane.lane, [lane])) - 1
                may_repeat = tries < most_tries and sent + 1 < MAX_SENT and exchange.key != PROBE
                is_known = not model or model in (lane.lane, lane.model)  # the engine does not know the aliases
                body = partial(exchange.body.read, None if is_known else lane.lane)
                await self._relay(
                    exchange, lane, body, partial(self._can_retry, exchange, lane) if may_repeat else bool
                )
                return
            except LaneLost as lost:
                sent += not isinstance(lost.__cause__, LaneUnreachable)
                self.admission.hold_until_back(lane, partial(is_healthy, lane, self._pool))
            finally:
                self.admission.leave(exchange)

    def _can_retry(self, exchange: Exchange, lane: LaneRoute) -> bool:
        return self.admission.has_other_replica(lane, exchange) or self.settings.has_watcher()

    async def _admit(self, exchange: Exchange, model: str | None) -> LaneRoute:
        while True:
            table = self._table(exchange)
            lane = table.find(model, exchange.path)
            exchange.lane, replicas = lane.lane, table.replicas[lane.lane]
            if len(replicas) > 1 and exchange.path in GENERATION:
                exchange.conversation = read_conversation(exchange.body)
            if exchange.key == PROBE:
                return self.admission.route_probe(exchange, replicas)
            with suppress(LaneRemoved):
                return await self.admission.enter(exchange, lane)

    async def _lane_metrics(self, exchange: Exchange) -> None:
        table = self._table(exchange)
        lane = table.find(exchange.query.get("model"))
        if len(replicas := table.replicas[lane.lane]) > 1:
            exchange.lane = lane.lane
            exchange.reply(200, monitor.CONTENT_TYPE, *await read_replica_metrics(replicas, self._pool))
            return
        if (state := self.settings.state_of(lane)) == "asleep":
            raise try_again("lane_asleep", f"Lane {lane.name!r} is asleep, and asking for its metrics wakes nothing.")
        if state == "booting" and not lane.url:
            raise try_again("lane_booting", f"Lane {lane.name!r} is booting, or is being checked.")
        await self._relay(exchange, lane, None)

    async def _relay(
        self, exchange: Exchange, lane: LaneRoute, body: BodySource | None, can_wait: Callable[[], bool] = bool
    ) -> None:
        exchange.lane, exchange.instance, silence_s = lane.lane, lane.instance, self._table(exchange).read_timeout_s
        if not lane.url:
            raise lane_is_down(lane.name)
        request = LaneRequest("POST" if body else "GET", exchange.path, silence_s, exchange.headers, body, can_wait)
        try:
            await self._pool.send(lane.url, request, exchange)
        except LaneSilent:
            message = f"Lane {lane.name!r} was silent for read_timeout_s ({silence_s:g} s)."
            raise HttpError(504, "lane_timeout", message) from None
        except OSError as error:
            warn(f"{lane.name}: {exchange.path}: {type(error).__name__}: {error}")
            if not exchange.status and can_wait():
                raise LaneLost from error
            cut = HttpError(502, "stream_cut", f"Lane {lane.name!r} stopped before the end of its reply.")
            raise cut if exchange.status else lane_is_down(lane.name) from None
        exchange.end()

    async def _lanes(self, exchange: Exchange) -> dict[str, dict[str, Any]]:
        return await read_lanes(self._table(exchange), self.settings, self._pool)

    async def _health(self, exchange: Exchange) -> None:
        """With `routes`, tell a driver whether its last write has arrived."""
        is_current = exchange.query.get("routes", written := self.settings.routes.write_id) == written
        exchange.reply_json({"status": "ok"}, 200 if is_current else 409)

    async def _ready(self, exchange: Exchange) -> None:
        table = self._table(exchange)
        if exchange.key and (model := exchange.query.get("model")):
            table = replace(table, lanes={route.name: route for route in table.replicas[table.find(model).lane]})
        lanes = await read_lanes(table, self.settings, self._pool)
        states = {name: lane["state"] for name, lane in lanes.items()}
        is_ready = bool(lanes) and all(lane["ready"] for lane in lanes.values())
        exchange.reply_json({"ready": is_ready} | ({"lanes": states} if exchange.key else {}), 200 if is_ready else 503)

    async def _models(self, exchange: Exchange) -> None:
        name = exchange.path.removeprefix(MODELS).removeprefix("/")
        lane = self._table(exchange).find(name).lane if name else None
        entries = {entry["id"]: entry for entry in model_entries(await self._lanes(exchange))}
        listed = {"object": "list", "data": list(entries.values())}
        exchange.reply_json(entries.get(name, entries[lane]) if lane else listed)

    async def _capabilities(self, exchange: Exchange) -> None:
        lanes = await self._lanes(exchange)
        exchange.reply_json({"lanes": lanes, "read_timeout_s": self._table(exchange).read_timeout_s})

    async def _own_metrics(self, exchange: Exchange) -> None:
        states = {name: lane["state"] for name, lane in (await self._lanes(exchange)).items()}
        exchange.reply(200, monitor.CONTENT_TYPE, self._monitor.page(self.admission, states))

    async def _traffic(self, exchange: Exchange) -> None:
        """Tell of each lane's traffic. With `alarms` and `wait_s`, first wait for a request that needs the watcher."""
        with suppress(KeyError, ValueError):
            seen, wait_s = int(exchange.query["alarms"]), float(exchange.query["wait_s"])
            await self.admission.wait_for_alarm(seen, min(MAX_ALARM_WAIT_S, wait_s))
            self.settings.refresh()
        routes = self.settings.routes.users.lanes
        lanes = {name: asdict(lane_traffic(lane, self.admission, self._monitor)) for name, lane in routes.items()}
        exchange.reply_json({"alarms": self.admission.alarms, "lanes": lanes})

    async def _activity(self, exchange: Exchange) -> None:
        """Tell a driver what users are doing. A POST also holds their new requests for a moment."""
        if exchange.key != PROBE:
            raise HttpError(403, "invalid_token", f"{ACTIVITY} is for the run in progress.")
        admission, now = self.admission, time.monotonic()
        if exchange.method == "POST":
            admission.pause()
        active = [
            {"lane": request.lane, "instance": request.instance, "age_s": now - began}
            for requests in admission.active.values()
            for request, began in requests.items()
        ]
        counts = {"admitted": admission.admitted, "answered": self._monitor.answered, "probed": self._monitor.probed}
        exchange.reply_json({"started": self._started, "active": active, **counts})

    async def finish(self, within_s: float) -> None:
        """Refuse what waits, and give what is being answered a moment to end."""
        deadline = time.monotonic() + within_s
        while any(connection.is_busy for connection in self.connections) and time.monotonic() < deadline:
            self.admission.stop()
            await asyncio.sleep(0.02)
        for connection in list(self.connections):
            connection.cut()


def _route_of(exchange: Exchange) -> str:
    return MODELS if exchange.path.startswith(f"{MODELS}/") else exchange.path
