"""What clients expect of the gateway: names, routes, CORS, encodings, and HTTP's corners."""

import asyncio
import gzip
import json
import resource
import socket
import sys
import zlib

import pytest
import requests
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from seatrial.gateway.aiohttp_app import Gateway
from seatrial.gateway.routes import LaneRoute
from tests.support.servers import fake_engine, gateway, serving

CHAT = "/v1/chat/completions"
HELLO = {"model": "qwen2.5", "messages": [{"role": "user", "content": "Hi"}]}
ORIGIN = "https://chat.example.com"


@pytest.fixture(scope="module")
def started():
    with fake_engine("qwen2.5") as chat:
        lanes = {
            "qwen2.5": {"url": chat.url, "aliases": ["gpt-4o", "org/Größe:7b"]},
            "embed": {"url": chat.url, "task": "embed"},
        }
        with gateway(lanes, "--cors-origin", ORIGIN) as front:
            yield front.url, chat


@pytest.fixture
def url(started):
    started[1].script(reset=True)
    return started[0]


@pytest.fixture
def lane(started, url):
    return started[1]


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def raw(url, request):
    """Send these bytes. Return all that comes back, and whether the connection was reset."""
    received = b""
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=30) as client:
        client.sendall(request)
        try:
            while piece := client.recv(65536):
                received += piece
        except ConnectionResetError:
            return received, True
    return received, False


def post(body, *headers, version="1.1"):
    data = json.dumps(body)
    return "\r\n".join([f"POST {CHAT} HTTP/{version}", f"Content-Length: {len(data)}", *headers, "", data]).encode()


@pytest.mark.parametrize("alias", ["gpt-4o", "org/Größe:7b"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("padding", [0, 200_000])
def test_an_alias_reaches_the_engine_as_the_lanes_name(url, lane, alias, ensure_ascii, padding):
    body = {"note": f'"model": "{alias}"' + "é" * padding, **HELLO, "model": alias}
    assert requests.post(url + CHAT, data=json.dumps(body, ensure_ascii=ensure_ascii).encode()).ok
    received = lane.seen()["received"][-1]
    sent_on = json.dumps(body | {"model": "qwen2.5"}, ensure_ascii=ensure_ascii).encode()
    assert (received["model"], received["bytes"]) == ("qwen2.5", len(sent_on))


def test_aliases_are_listed_and_can_be_looked_up(url):
    listed = {model["id"]: model.get("alias_of") for model in requests.get(f"{url}/models").json()["data"]}
    assert listed == {"qwen2.5": None, "embed": None, "gpt-4o": "qwen2.5", "org/Größe:7b": "qwen2.5"}
    assert requests.get(f"{url}/v1/models/org/Größe:7b").json()["max_model_len"] == 4096


def test_routes_work_without_v1(url):
    assert requests.post(f"{url}/chat/completions", json=HELLO).json()["choices"]
    assert requests.post(f"{url}/completions", json=HELLO).json()["choices"]
    assert requests.post(f"{url}/embeddings", json={"input": ["a"]}).json()["data"]
    assert error_of(requests.post(f"{url}/v1/v1/chat/completions", json=HELLO)) == (404, "no_route")
    assert error_of(requests.get(url + CHAT)) == (405, "no_route")


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/messages", "/v1/responses", "/infill"])
def test_chat_sent_to_an_embedder_names_the_cause_and_the_chat_lanes(url, path):
    reply = requests.post(url + path, json=HELLO | {"model": "embed"})
    assert error_of(reply) == (400, "wrong_task")
    assert "is an embedder" in reply.text
    assert "Chat lanes: qwen2.5." in reply.text


def test_only_the_listed_origins_are_let_in(url):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}
    allowed = requests.options(url + CHAT, headers={"Origin": ORIGIN, **asked})
    assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (204, ORIGIN)
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
    other = {"Origin": f"{ORIGIN}.evil.test"}
    assert error_of(requests.options(url + CHAT, headers=other | asked)) == (403, "origin_not_allowed")
    for body in (HELLO, HELLO | {"stream": True}, {"model": "unknown"}):
        assert requests.post(url + CHAT, json=body, headers={"Origin": ORIGIN}).headers["Vary"] == "Origin"
        assert "Access-Control-Allow-Origin" not in requests.post(url + CHAT, json=body, headers=other).headers


@pytest.mark.parametrize(
    ("encoding", "encode", "expected"),
    [
        ("gzip", gzip.compress, None),
        ("Deflate", zlib.compress, None),
        ("br", bytes, (415, "unsupported_encoding")),
        ("gzip", bytes, (400, "invalid_body")),
        ("gzip", lambda data: gzip.compress(data)[:-9], (400, "invalid_body")),
        ("gzip", lambda data: gzip.compress(data + b" " * 2**26, 1), (413, "body_too_large")),
    ],
)
def test_a_body_is_decoded_or_refused_in_json(url, encoding, encode, expected):
    reply = requests.post(url + CHAT, data=encode(json.dumps(HELLO).encode()), headers={"Content-Encoding": encoding})
    assert (None if reply.ok else error_of(reply)) == expected


def test_no_room_for_a_body_is_a_json_error_and_small_ones_still_pass(lane):
    lanes = json.dumps({"qwen2.5": {"url": lane.url}})
    with serving(sys.executable, "-m", "seatrial.scripts.gateway", "--lanes", lanes) as front:
        resource.prlimit(front.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        reply = requests.post(front.url + CHAT, json=HELLO | {"pad": "x" * 2**22})
        assert error_of(reply) == (507, "no_room_for_body")
        assert "TMPDIR" in reply.text
        assert requests.post(front.url + CHAT, json=HELLO).ok


def test_an_http_10_client_can_tell_a_cut_stream_from_a_whole_one(url, lane):
    request = post(HELLO | {"stream": True}, version="1.0")
    whole, is_reset = raw(url, request)
    assert (whole.endswith(b"data: [DONE]\n\n"), is_reset, b"chunked" in whole) == (True, False, False)
    lane.script(fault="cut")
    cut, is_reset = raw(url, request)
    assert is_reset
    assert b'"code": "stream_cut"' in cut


@pytest.mark.parametrize(
    ("request_bytes", "statuses"),
    [
        (post(HELLO) + post({"model": "x"}) + post(HELLO, "Connection: close"), [200, 404, 200]),
        (post(HELLO, "Expect: 100-continue", "Connection: close"), [100, 200]),
        (post(HELLO, "Connection: Upgrade, close", "Upgrade: h2c"), [200]),
        (post(HELLO, "Transfer-Encoding: chunked"), [400]),
        (post(HELLO, f"X-Long: {'x' * 70_000}", "Connection: close"), [431]),
        (b"GET /health HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-Long: " + b"x" * 2**20, [431]),
        (b"\x16\x03\x01 a TLS greeting", [400]),
    ],
    ids=["pipelined", "expect", "upgrade", "two lengths", "long header", "endless trailer", "not HTTP"],
)
def test_the_corners_of_http(url, request_bytes, statuses):
    received, _ = raw(url, request_bytes)
    assert [int(rest[:3]) for rest in received.split(b"HTTP/1.1 ")[1:]] == statuses


def test_the_released_gateway_class_can_still_be_mounted_in_aiohttp(lane):
    async def use():
        front = Gateway([LaneRoute("qwen2.5", lane.url)], 60, "sesame")
        app = web.Application(middlewares=[front.guard])
        app.cleanup_ctx.append(front.connected)
        app.add_routes([web.post(CHAT, front.forward), web.get("/v1/models", front.models)])
        async with TestClient(TestServer(app), headers={"Authorization": "Bearer sesame"}) as client:
            assert (await client.post(CHAT, json=HELLO, headers={"Authorization": ""})).status == 401
            assert "Hello there." in await (await client.post(CHAT, json=HELLO)).text()
            assert "[DONE]" in await (await client.post(CHAT, json=HELLO | {"stream": True})).text()
            assert (await (await client.get("/v1/models")).json())["data"][0]["ready"]

    asyncio.run(use())
