"""The gateway as aiohttp handlers, for programs that mount the released `Gateway` class in an application of their own.

The handlers pass each request to a gateway in the same process. Seatrial does not use this, or copy it into the image.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from .endpoints import NOT_RELAYED
from .errors import HttpError
from .keys import identify
from .routes import LaneRoute, Routes, RouteTable
from .server import GatewayServer
from .settings import GatewaySettings

GATEWAY_AIOHTTP = "aiohttp==3.14.5"  # for an image that runs these handlers


class Refusal(HttpError):
    @property
    def response(self) -> web.Response:
        return _as_response(self)


class Gateway:
    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession

    def __init__(self, lanes: list[LaneRoute], read_timeout_s: float, api_key: str) -> None:
        self.lanes, self.read_timeout_s, self.api_key = lanes, read_timeout_s, api_key

    async def connected(self, _: web.Application) -> AsyncIterator[None]:
        server, unlimited = GatewayServer(GatewaySettings(Routes())), aiohttp.ClientTimeout()
        self._settings = server.settings
        with tempfile.TemporaryDirectory() as folder:
            listener = await asyncio.get_running_loop().create_unix_server(server.new_connection, f"{folder}/socket")
            async with (
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(f"{folder}/socket", limit=0)) as self._inner,
                aiohttp.ClientSession(timeout=unlimited) as self.pooled,
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as self.fresh,
            ):
                yield
            listener.close()

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != "/health":
                identify({name.lower(): value for name, value in request.headers.items()}, self.api_key, None, "")
            return await handler(request)
        except HttpError as error:
            return _as_response(error)
        except web.HTTPClientError as error:
            return Refusal(error.status, "no_route", f"{request.method} {request.path}: {error.reason}.").response

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def models(self, request: web.Request) -> web.StreamResponse:
        return await self._pass_on(request, f"/v1/models/{request.match_info.get('model', '')}".rstrip("/"))

    async def capabilities(self, _: web.Request) -> web.StreamResponse:
        return await self._pass_on(_, "/capabilities")

    async def metrics(self, request: web.Request) -> web.StreamResponse:
        return await self._pass_on(request, f"/metrics?{request.rel_url.raw_query_string}")

    async def forward(self, request: web.Request) -> web.StreamResponse:
        return await self._pass_on(request, request.path)

    async def _pass_on(self, request: web.Request, path: str) -> web.StreamResponse:
        lanes = {lane.name: lane for lane in self.lanes}
        self._settings.routes = Routes(RouteTable(lanes, read_timeout_s=self.read_timeout_s))
        async with self._inner.request(
            request.method,
            f"http://gateway{path}",
            headers=[(name, value) for name, value in request.headers.items() if name.lower() not in NOT_RELAYED],
            data=request.content if request.can_read_body else None,
            timeout=aiohttp.ClientTimeout(),
        ) as reply:
            headers = [(name, value) for name, value in reply.headers.items() if name.lower() not in NOT_RELAYED]
            if reply.content_length is not None:
                return web.Response(status=reply.status, headers=headers, body=await reply.read())
            response = web.StreamResponse(status=reply.status, headers=headers)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():  # an error here cuts the client's connection
                await response.write(chunk)
            return response


def _as_response(error: HttpError) -> web.Response:
    return web.json_response(error.as_json(), status=error.status, headers=error.headers)
