"""One OpenAI-compatible port in front of a box's lanes.

    python scripts/gateway.py --port 8001 --lanes '{"chat": {"url": "http://127.0.0.1:8080"}}'

A lane may also give `task` (chat, embed or rerank), `model` and `engine`. With SEATRIAL_API_KEY set, all
but /health needs that key. This file is copied into the gateway's image alone: it imports only aiohttp.
"""

from __future__ import annotations

import argparse
import asyncio
import hmac
import ipaddress
import json
import os
import resource
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO, Any

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

MAX_BODY_BYTES = 64 * 2**20
IN_MEMORY_BYTES = 2**18  # a larger body waits on disk: the box may have little memory to spare
MAX_NAME_BYTES = 1024
RETRY_AFTER_S = 10

ENDPOINTS = {
    "chat": [
        *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
        *("/tokenize", "/detokenize", "/apply-template"),
    ],
    "embed": ["/v1/embeddings", "/pooling"],
    "rerank": ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score", "/classify"],
}
TASK_OF = {path: task for task, each in ENDPOINTS.items() for path in each}

# These describe one connection, or hold the gateway's own key.
NOT_RELAYED = {
    *("connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding", "upgrade"),
    *(
        "host",
        "expect",
        "content-length",
        "content-encoding",
        "accept-encoding",
        "authorization",
        "x-api-key",
    ),
}


@dataclass(frozen=True)
class Lane:
    name: str
    url: str
    task: str = "chat"
    model: str | None = None
    engine: str | None = None


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, **headers: str) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        error = {"message": message, "type": kind, "param": None, "code": code}
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        self.response = web.json_response({"error": error}, status=status, headers=named)


class ModelFinder:
    """Finds the top-level "model" of a JSON object as it streams past, without holding or parsing the rest."""

    def __init__(self) -> None:
        self.found: bytes | None = None
        self._depth = 0
        self._in_string = False
        self._carry = self._string = self._last_string = self._gap = b""

    def feed(self, chunk: bytes) -> None:
        if self.found is not None:
            return
        # Once no quote is escaped, the pieces between quotes are in turn outside a string and inside one.
        text = (self._carry + chunk).replace(b"\\\\", rb"\u005c").replace(b'\\"', rb"\u0022")
        self._carry = b"\\" if text.endswith(b"\\") else b""
        for index, piece in enumerate(text.removesuffix(self._carry).split(b'"')):
            if index:
                self._quote()
                if self.found is not None:
                    return
            if self._in_string:
                self._string += piece[: MAX_NAME_BYTES - len(self._string)]
            else:
                self._depth += piece.count(b"{") + piece.count(b"[") - piece.count(b"}") - piece.count(b"]")
                self._gap = (self._gap + piece.strip())[:2]

    def model(self) -> str | None:
        try:
            return None if self.found is None else str(json.loads(b'"%s"' % self.found))
        except ValueError:
            raise Refusal(400, "invalid_model", "`model` is not a valid name.") from None

    def _quote(self) -> None:
        if self._in_string:
            if self._depth == 1 and self._last_string == b"model" and self._gap == b":":
                self.found = self._string
            self._last_string, self._string, self._gap = self._string, b"", b""
        self._in_string = not self._in_string


class Gateway:
    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession

    def __init__(self, lanes: list[Lane], read_timeout_s: float, api_key: str) -> None:
        self.lanes, self.read_timeout_s, self.api_key = lanes, read_timeout_s, api_key

    async def connected(self, _: web.Application) -> AsyncIterator[None]:
        # Both engines close a connection after five idle seconds, so let go of it well before.
        async with self._session(keepalive_timeout=2) as self.pooled, self._session(force_close=True) as self.fresh:
            yield

    def _session(self, **reuse: Any) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # No DNS cache: a restarted container's old address may now be another lane's.
            connector=aiohttp.TCPConnector(limit=0, use_dns_cache=False, **reuse),
            timeout=aiohttp.ClientTimeout(connect=10, sock_read=self.read_timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self.api_key and request.path != "/health":
                self._authorize(request)
            return await handler(request)
        except Refusal as refusal:
            return refusal.response
        except web.RequestPayloadError:
            return Refusal(400, "invalid_body", "The body is not what its headers say.").response
        except web.HTTPClientError as error:
            return Refusal(error.status, "no_route", f"{request.method} {request.path}: {error.reason}.").response

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def models(self, request: web.Request) -> web.Response:
        data = [
            {"id": name, "object": "model", "created": 0, "owned_by": lane["engine"] or "seatrial"}
            | {"root": lane["model"], "max_model_len": lane["context"], **lane}
            for name, lane in (await self._read_lanes()).items()
        ]
        if name := request.match_info.get("model"):
            return web.json_response(data[self.lanes.index(self._route(name, "chat"))])
        return web.json_response({"object": "list", "data": data})

    async def capabilities(self, _: web.Request) -> web.Response:
        return web.json_response({"lanes": await self._read_lanes(), "read_timeout_s": self.read_timeout_s})

    async def metrics(self, request: web.Request) -> web.StreamResponse:
        return await self._relay(request, self._route(request.query.get("model"), "chat"), None)

    async def forward(self, request: web.Request) -> web.StreamResponse:
        finder = ModelFinder()
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as body:
            async for chunk in request.content.iter_any():
                if max(body.tell() + len(chunk), request.content_length or 0) > MAX_BODY_BYTES:
                    raise Refusal(413, "body_too_large", f"The limit is {MAX_BODY_BYTES // 2**20} MiB.")
                body.write(chunk)
                finder.feed(chunk)
            return await self._relay(request, self._route(finder.model(), TASK_OF[request.path]), body)

    def _authorize(self, request: web.Request) -> None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        offered = token.strip() if scheme.lower() == "bearer" else request.headers.get("X-Api-Key", "")
        if not hmac.compare_digest(offered.encode(errors="replace"), self.api_key.encode()):
            message = "Send the gateway's key as `Authorization: Bearer KEY`."
            raise Refusal(401, "invalid_api_key", message, WWW_Authenticate="Bearer")

    def _route(self, model: str | None, task: str) -> Lane:
        names = ", ".join(lane.name for lane in self.lanes)
        if not model:
            able = [lane for lane in self.lanes if lane.task == task] or self.lanes
            if len(able) != 1:
                raise Refusal(400, "model_required", f"Name a lane in `model`. The lanes are: {names}.")
            return able[0]
        matches = [lane for lane in self.lanes if model in (lane.name, lane.model)]
        if not matches:
            raise Refusal(404, "model_not_found", f"No lane serves {model!r}. The lanes are: {names}.")
        return min(matches, key=lambda lane: (lane.name != model, lane.task != task))

    async def _relay(self, request: web.Request, lane: Lane, body: IO[bytes] | None) -> web.StreamResponse:
        response = web.StreamResponse()
        try:
            try:
                upstream = await _send(self.pooled, request, lane, body)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
                upstream = await _send(self.fresh, request, lane, body)  # the lane had closed the kept connection
            # When the client leaves, aiohttp cancels this handler, which closes the lane's connection.
            async with upstream:
                response.set_status(upstream.status)
                response.headers.extend((k, v) for k, v in upstream.headers.items() if k.lower() not in NOT_RELAYED)
                if upstream.status == 503:  # llama.cpp, while it loads
                    response.headers.setdefault("Retry-After", str(RETRY_AFTER_S))
                await response.prepare(request)
                async for chunk in upstream.content.iter_any():
                    await response.write(chunk)
        except (aiohttp.ClientError, asyncio.TimeoutError, ConnectionError) as error:
            print(f"{lane.name}: {request.path}: {type(error).__name__}: {error}", file=sys.stderr)
            if not response.prepared:
                raise self._unavailable(lane, error) from None
            if request.transport:  # a stream that broke must not look whole, so it gets no last chunk
                request.transport.close()
        return response

    def _unavailable(self, lane: Lane, error: Exception) -> Refusal:
        if isinstance(error, aiohttp.SocketTimeoutError):
            message = f"Lane {lane.name!r} was silent for read_timeout_s ({self.read_timeout_s:g} s)."
            return Refusal(504, "lane_timeout", message)
        message = f"Lane {lane.name!r} is not answering. It may be booting."
        return Refusal(503, "lane_unavailable", message, Retry_After=str(RETRY_AFTER_S))

    async def _read_lanes(self) -> dict[str, dict[str, Any]]:
        facts = await asyncio.gather(*map(self._read_lane, self.lanes))
        return {lane.name: each for lane, each in zip(self.lanes, facts, strict=True)}

    async def _read_lane(self, lane: Lane) -> dict[str, Any]:
        """The context is the lane's own answer, never the shape's: the two have differed on real boxes."""
        facts = {
            "engine": lane.engine,
            "task": lane.task,
            "model": lane.model,
            "ready": False,
            "context": None,
        }
        brief = aiohttp.ClientTimeout(total=5)
        try:
            async with self.fresh.get(f"{lane.url}/health", timeout=brief, raise_for_status=True):
                pass
            async with self.fresh.get(f"{lane.url}/v1/models", timeout=brief, raise_for_status=True) as reply:
                entry = (await reply.json(content_type=None))["data"][0]
            context = entry.get("max_model_len") or (entry.get("meta") or {}).get("n_ctx")
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError, LookupError, TypeError):
            return facts
        return facts | {"ready": True, "context": context}


async def _send(
    session: aiohttp.ClientSession, request: web.Request, lane: Lane, body: IO[bytes] | None
) -> aiohttp.ClientResponse:
    headers = [(name, value) for name, value in request.headers.items() if name.lower() not in NOT_RELAYED]
    data: bytes | AsyncIterator[bytes] | None = None
    if body is not None:
        size = body.seek(0, os.SEEK_END)
        body.seek(0)
        data = body.read() if size <= IN_MEMORY_BYTES else _chunks(body)
        headers.append(("Content-Length", str(size)))
    return await session.request(request.method, lane.url + request.path, data=data, headers=headers)


async def _chunks(body: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := body.read(IN_MEMORY_BYTES):
        yield chunk


def serve(lanes: list[Lane], bind: str, port: int, read_timeout_s: float, api_key: str) -> None:
    gateway = Gateway(lanes, read_timeout_s, api_key)
    app = web.Application(middlewares=[gateway.guard])
    app.cleanup_ctx.append(gateway.connected)
    app.router.add_get("/health", gateway.health)
    app.router.add_get("/v1/models", gateway.models)
    app.router.add_get("/v1/models/{model:.+}", gateway.models)
    app.router.add_get("/capabilities", gateway.capabilities)
    app.router.add_get("/metrics", gateway.metrics)
    app.add_routes(web.post(path, gateway.forward) for path in TASK_OF)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each stream takes two
    print(f"Routing {bind} port {port} to {', '.join(lane.name for lane in lanes)}.", file=sys.stderr)
    web.run_app(
        app,
        host=bind,
        port=port,
        backlog=4096,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=2,
        print=None,
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lanes", required=True, help="A JSON object of lanes by name.")
    parser.add_argument("--bind", type=ipaddress.ip_address, default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8001)
    parser.add_argument("--read-timeout-s", type=float, default=7200, help="How long a lane may stay silent.")
    parser.add_argument(
        "--behind-published-port",
        action="store_true",
        help="This is a container whose port is published on loopback only, so any bind may go without a key.",
    )
    args = parser.parse_args(argv)
    api_key = os.environ.get("SEATRIAL_API_KEY", "").strip()
    if not (api_key or args.bind.is_loopback or args.behind_published_port):
        parser.error(f"--bind {args.bind} reaches beyond this box. Set SEATRIAL_API_KEY first.")
    try:
        lanes = [Lane(name, **lane) for name, lane in json.loads(args.lanes).items()]
    except (ValueError, TypeError, AttributeError) as error:
        parser.error(f'--lanes: {error}. Write it like {{"chat": {{"url": "http://127.0.0.1:8080"}}}}.')
    try:
        serve(lanes, str(args.bind), args.port, args.read_timeout_s, api_key)
    except OSError as error:
        print(f"error: {error.strerror}. Free the port, or choose another.", file=sys.stderr)
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main())
