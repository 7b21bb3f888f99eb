import json
import socket
import subprocess
import sys

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from seatrial.scripts.gateway import MAX_BODY_BYTES, ModelFinder
from tests.support.servers import fake_engine, free_port, gateway, wait_until

CHAT = "/v1/chat/completions"
HELLO = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def engines():
    with fake_engine("chat", "vllm", 777) as chat, fake_engine("embed", "llamacpp", 256) as embed:
        lanes = {
            "chat": {"url": chat.url, "model": "org/talker", "engine": "vllm"},
            "embed": {"url": embed.url, "task": "embed"},
            "dead": {"url": f"http://127.0.0.1:{free_port()}", "task": "rerank"},
        }
        with gateway(lanes) as front:
            yield front.url, chat


@pytest.fixture
def url(engines):
    engines[1].script(ttft_s=0, token_s=0, fault=None)
    return engines[0]


@pytest.fixture
def lane(engines, url):
    return engines[1]


@pytest.mark.parametrize(
    ("model", "expected"), [("chat", "chat"), ("org/talker", "chat"), ("embed", "embed"), (None, "chat")]
)
def test_it_routes_by_lane_or_model_id(url, model, expected):
    assert requests.post(f"{url}/tokenize", json={"model": model}).json()["lane"] == expected
    assert f'name="{expected}"' in requests.get(f"{url}/metrics", params={"model": model}).text


def test_context_and_readiness_come_from_the_lanes(url):
    lanes = requests.get(f"{url}/capabilities").json()["lanes"]
    expected = {"chat": (True, 777), "embed": (True, 256), "dead": (False, None)}
    assert {name: (lane["ready"], lane["context"]) for name, lane in lanes.items()} == expected
    models = requests.get(f"{url}/v1/models").json()["data"]
    assert {model["id"]: (model["ready"], model["max_model_len"]) for model in models} == expected


def test_an_unknown_model_lists_the_lanes_and_a_dead_lane_says_retry(url):
    unknown = requests.post(url + CHAT, json=HELLO | {"model": "gpt"})
    assert unknown.status_code == 404
    assert "chat, embed, dead" in unknown.json()["error"]["message"]
    dead = requests.post(f"{url}/v1/rerank", json={"model": "dead"})
    assert (dead.status_code, dead.headers["Retry-After"]) == (503, "10")


def test_a_stream_is_relayed_as_it_comes_and_leaving_cancels_it(url, lane):
    lane.script(token_s=3600)
    with requests.post(url + CHAT, json=HELLO | {"stream": True}, stream=True, timeout=30) as reply:
        lines = reply.iter_lines(chunk_size=None)
        assert any(b"Hello" in line for line in lines)
        assert lane.seen()["counts"]["running"] == 1
    wait_until(lambda: lane.seen()["counts"]["running"] == 0)


def test_leaving_during_a_silent_prefill_cancels_it(url, lane):
    lane.script(ttft_s=3600)
    body = json.dumps(HELLO)
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: lane.seen()["counts"].get("running") == 1)
    wait_until(lambda: lane.seen()["counts"]["running"] == 0)


def test_a_stream_that_the_lane_cuts_is_cut_for_the_client(url, lane):
    lane.script(fault="cut")
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        requests.post(url + CHAT, json=HELLO | {"stream": True})


def test_a_kept_connection_that_the_lane_closes_costs_no_request(url, lane):
    lane.script(fault="stale")
    assert [requests.post(url + CHAT, json=HELLO).status_code for _ in range(3)] == [200] * 3


def test_the_read_timeout_counts_silence(lane):
    with gateway({"chat": {"url": lane.url}}, "--read-timeout-s", "2") as front:
        lane.script(ttft_s=0.2)
        assert requests.post(front.url + CHAT, json=HELLO).status_code == 200
        lane.script(ttft_s=3600)
        assert requests.post(front.url + CHAT, json=HELLO).status_code == 504


def test_it_takes_64_mib_and_no_more(url, lane):
    head, tail = b'{"messages": [{"role": "user", "content": "Hi"}], "pad": "', b'", "model": "org/talker"}'
    body = head + b"x" * (MAX_BODY_BYTES - len(head + tail)) + tail
    assert requests.post(url + CHAT, data=body).status_code == 200
    assert lane.seen()["received"][-1]["bytes"] == 64 * 2**20
    assert requests.post(url + CHAT, data=iter([body, b" "])).status_code == 413


def test_with_a_key_all_but_health_needs_it(lane):
    with gateway({"chat": {"url": lane.url}}, key="sesame") as front:
        assert requests.get(f"{front.url}/health").status_code == 200
        for route in ("GET /v1/models", "GET /capabilities", "GET /metrics", "POST /tokenize", f"POST {CHAT}"):
            method, path = route.split()
            for key, status in (("", 401), ("Bearer sesam", 401), ("Bearer sésame", 401), ("Bearer sesame", 200)):
                reply = requests.request(method, front.url + path, json=HELLO, headers={"Authorization": key})
                assert reply.status_code == status
        assert "Authorization" not in lane.seen()["received"][-1]["headers"]


def test_it_will_not_listen_beyond_the_box_without_a_key():
    argv = [sys.executable, "-m", "seatrial.scripts.gateway", "--lanes", "{}", "--bind", "0.0.0.0"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "SEATRIAL_API_KEY" in done.stderr


TEXT = st.sampled_from(["model", '"model":"x"', "\\", '\\"', "{[", ":"]) | st.text(max_size=5)
JSON = st.recursive(
    TEXT | st.none() | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6
)


@given(st.dictionaries(TEXT, JSON, max_size=4), st.integers(1, 9), st.sampled_from([None, 1]))
def test_the_model_is_found_as_a_json_parser_would_however_the_body_is_split(body, size, indent):
    data, finder = json.dumps(body, indent=indent).encode(), ModelFinder()
    for start in range(0, len(data), size):
        finder.feed(data[start : start + size])
    assert finder.model() == (body["model"] if isinstance(body.get("model"), str) else None)
