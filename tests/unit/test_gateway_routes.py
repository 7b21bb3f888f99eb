"""The gateway as a rollout runs it: reloaded routes and keys, waiting requests, its metrics and its log."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from seatrial.base import paths
from seatrial.base.errors import BadInput, NeedsPerson
from seatrial.base.files import locked_folder, write_whole
from seatrial.box.keys import add_key, named_keys, remove_key
from seatrial.client.access import key_for
from seatrial.gateway.admission import MAX_WAITING_BYTES
from seatrial.gateway.body import MAX_BODY_BYTES
from seatrial.gateway.keys import TOKEN_PREFIX, key_hash
from seatrial.gateway.routes import LaneRoute, Routes, RouteTable
from seatrial.gateway.usage import reported_tokens
from tests.support.servers import fake_engine, free_port, serving, wait_until

TOKEN = f"{TOKEN_PREFIX}of-this-run"
BOOTING = LaneRoute("chat", "", state="booting")


@pytest.fixture(scope="module")
def engines():
    with fake_engine() as old, fake_engine() as new:
        yield old, new


class Front:
    def __init__(self, url, engines, log, pool):
        self.url, self.engines, self.log, self._pool, self.key = url, engines, log, pool, ""
        self.old, self.new = (LaneRoute("chat", engine.url) for engine in engines)

    def route(self, users, candidate=None, **table):
        candidates = RouteTable({"chat": candidate} if candidate else {})
        routes = Routes(RouteTable({"chat": users} if users else {}, **table), candidates, key_hash(TOKEN))
        write_whole(paths.routes_file(), replace(routes, url=self.url).encode())

    def ask(self, key=None, **body):
        body = {"model": "chat", "messages": [{"role": "user", "content": "my private prompt"}]} | body
        return requests.post(f"{self.url}/v1/chat/completions", json=body, headers=self._headers(key), timeout=60)

    def says(self, key=None):
        reply = self.ask(key)
        return reply.json()["choices"][0]["message"]["content"] if reply.ok else reply.json()["error"]["code"]

    def queue(self, count, **body):
        """Send requests so that they wait in this order."""
        replies, before = [], self.metric("waiting_requests")
        for number in range(1, count + 1):
            replies.append(self._pool.submit(self.ask, **body))
            wait_until(lambda number=number: self.metric("waiting_requests") == before + number)
        return replies

    def metric(self, name, **labels):
        page = requests.get(f"{self.url}/metrics/gateway", headers=self._headers(None)).text
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == f"seatrial_gateway_{name}" and labels.items() <= s.labels.items()
        )

    def _headers(self, key):
        return {"Authorization": f"Bearer {self.key if key is None else key}"}


@pytest.fixture
def front(engines, tmp_path):
    for engine, greeting in zip(engines, ("old", "new"), strict=True):
        engine.script(reset=True, greeting=greeting)
    files = ["--routes", paths.routes_file(), "--keys", paths.keys_file(), "--log-requests"]
    with (
        ThreadPoolExecutor(8) as pool,
        (tmp_path / "log").open("wb") as log,
        serving(sys.executable, "-m", "seatrial.scripts.gateway", *files, stdout=log) as started,
    ):
        front = Front(started.url, engines, tmp_path / "log", pool)
        front.route(front.old)
        yield front


@pytest.fixture
def driver(front):
    """A driver at work, until it is closed."""
    with ExitStack() as held:
        held.enter_context(locked_folder(paths.routing_folder(), shared=True))
        yield held


def test_the_very_next_request_goes_by_a_new_file_and_a_damaged_one_changes_nothing(front):
    for _ in range(20):
        front.route(front.new)
        assert front.says() == "new"
        front.route(front.old)
        assert front.says() == "old"
    for damage in ("", "{", "[]", '{"version": 2}', '{"version": 1, "users": {"lanes": {"chat": {}}}}'):
        paths.routes_file().write_text(damage)
        assert front.says() == "old"
    paths.routes_file().unlink()
    assert front.says() == "old"


def test_only_this_runs_token_reaches_a_candidate_and_it_never_reaches_the_live_lane(front):
    front.route(front.old, front.new)
    assert [front.says(key) for key in ("", "any", TOKEN)] == ["old", "old", "new"]
    assert front.says(f"{TOKEN_PREFIX}of-an-earlier-run") == "invalid_token"
    assert requests.post(f"{front.url}/gateway/activity").status_code == 403
    assert front.metric("requests_total", status="200") == 2
    front.route(front.old)
    assert front.says(TOKEN) == "model_not_found"


def test_held_requests_go_to_the_lane_that_comes_up(front, driver):
    front.route(BOOTING, front.new)
    held = front.queue(2, pad="x" * 100_000)
    assert front.metric("lane_state", state="booting") == 1
    assert front.says(TOKEN) == "new"
    front.route(front.new)
    assert ["new" in reply.result().text for reply in held] == [True, True]


def test_a_held_request_ends_at_hold_s_or_with_its_lane_or_its_driver(front, driver):
    front.route(BOOTING, hold_s=0.2)
    late = front.ask()
    assert (late.status_code, late.headers["Retry-After"], late.json()["error"]["code"]) == (503, "10", "lane_booting")
    front.route(BOOTING)
    (removed,) = front.queue(1)
    front.route(None)
    assert removed.result().status_code == 404
    front.route(BOOTING)
    (orphan,) = front.queue(1)
    driver.close()
    assert orphan.result().json()["error"]["code"] == "lane_unavailable"
    front.route(replace(front.old, state="draining"))
    assert front.says() == "old"


def test_a_held_request_follows_its_alias_to_a_renamed_lane(front, driver):
    front.route(replace(BOOTING, aliases=["gpt"]))
    (held,) = front.queue(1, model="gpt")
    renamed = replace(front.new, name="renamed", aliases=["gpt"])
    write_whole(paths.routes_file(), Routes(RouteTable({"renamed": renamed})).encode())
    assert held.result().json()["choices"][0]["message"]["content"] == "new"


def test_held_requests_are_bounded_in_size(front, driver):
    front.route(BOOTING)
    pad = "x" * (MAX_BODY_BYTES - 1000)
    front.queue(MAX_WAITING_BYTES // MAX_BODY_BYTES, pad=pad)
    assert front.ask(pad="x" * 10_000).json()["error"]["code"] == "queue_full"


def test_max_active_lets_requests_in_by_order_of_arrival(front, driver):
    engine = front.engines[0]
    front.route(replace(front.old, max_active=1))
    engine.script(token_s=3600, greeting="two words")
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    with requests.post(f"{front.url}/v1/chat/completions", json=body, stream=True):
        waiting = [front.queue(1, pad="x" * size)[0] for size in (3000, 1000, 4000, 2000)]
        assert (front.metric("active_requests"), engine.seen()["counts"]["running"]) == (1, 1)
        front.route(replace(front.old, max_active=1), front.old)
        assert front.ask(TOKEN, max_tokens=1).ok
        engine.script(token_s=0)
    assert all(reply.result().ok for reply in waiting)
    assert [request["bytes"] // 1000 for request in engine.seen()["received"][-4:]] == [3, 1, 4, 2]


def test_ready_is_200_only_while_every_lane_serves_and_tells_a_stranger_no_names(front):
    assert requests.get(f"{front.url}/ready").json() == {"ready": True, "lanes": {"chat": "serving"}}
    front.route(LaneRoute("chat", f"http://127.0.0.1:{free_port()}"))
    assert front.metric("lane_state", state="down") == 1
    assert "booting" not in front.ask().text
    add_key("laptop")
    reply = requests.get(f"{front.url}/ready")
    assert (reply.status_code, reply.json()) == (503, {"ready": False})


def test_a_named_key_works_at_once_and_is_stored_only_as_a_hash(front):
    laptop, phone = add_key("laptop"), add_key("phone")
    assert [front.says(key) for key in (laptop, phone, "", laptop[:-1])] == ["old"] * 2 + ["invalid_api_key"] * 2
    assert requests.get(f"{front.url}/v1/models", headers={"X-Api-Key": phone}).ok
    assert not [path for path in paths.home().rglob("*") if path.is_file() and laptop in path.read_text()]
    remove_key("laptop")
    assert [front.says(key) for key in (laptop, phone, key_hash(phone))] == [
        "invalid_api_key",
        "old",
        "invalid_api_key",
    ]
    remove_key("phone")
    assert (named_keys(), front.says("")) == ([], "invalid_api_key")


def test_the_metrics_of_a_removed_key_are_dropped_and_the_others_kept(front):
    laptop, front.key = add_key("laptop"), add_key("phone")
    assert [front.says(key) for key in (laptop, front.key, key_for(front.url))] == ["old"] * 3
    wait_until(lambda: front.metric("requests_total") == 3)
    remove_key("laptop")
    assert "laptop" not in requests.get(f"{front.url}/metrics/gateway", headers=front._headers(None)).text
    assert [front.metric("requests_total", key=name) for name in ("phone", "seatrial")] == [1, 1]


def test_seatrials_own_key_goes_only_to_its_own_gateway(front):
    add_key("laptop")
    assert front.says(key_for(f"{front.url}/v1/models")) == "old"
    assert [key_for(url) for url in (f"{front.url}0/v1", f"{front.url}@other.test/", "http://other.test")] == [""] * 3
    assert paths.own_key_file().stat().st_mode & 0o077 == 0


def test_a_damaged_keys_file_lets_no_stranger_in_and_is_not_written_over(front):
    paths.keys_file().write_text("{")
    assert front.says("") == "invalid_api_key"
    with pytest.raises(NeedsPerson, match=r"keys\.json"):
        add_key("laptop")


@pytest.mark.parametrize("name", ["", "laptop", "probe", "Seatrial", 'a"b', "a b", "x" * 65])
def test_a_name_that_is_taken_or_odd_is_refused(name):
    add_key("laptop")
    with pytest.raises(BadInput, match="--name"):
        add_key(name)


def test_metrics_and_the_log_count_by_lane_and_key_and_hold_no_prompt(front):
    front.key = add_key("laptop")
    usages = [front.ask().json()["usage"], front.ask(add_key("phone"), max_tokens=9, ignore_eos=True).json()["usage"]]
    assert front.ask(stream=True, max_tokens=2000, ignore_eos=True).ok
    front.ask(model="my private prompt")
    requests.get(f"{front.url}/my private prompt", headers={"X-Api-Key": front.key})
    front.engines[0].script(fault="cut")
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        front.ask(stream=True)

    assert front.metric("tokens_total", lane="chat", key="laptop", kind="completion") == 1 + 2000
    assert front.metric("tokens_total", key="phone", kind="prompt") == usages[1]["prompt_tokens"]
    assert front.metric("time_to_first_byte_seconds_count", lane="chat", key="laptop") == 2
    assert [front.metric("errors_total", code=code) for code in ("model_not_found", "stream_cut")] == [1, 1]
    lines = [json.loads(line) for line in front.log.read_text().splitlines()]
    assert [(line["key"], line["status"], line["error"], line["completion_tokens"]) for line in lines] == [
        ("laptop", 200, None, 1),
        ("phone", 200, None, 9),
        ("laptop", 200, None, 2000),
        ("laptop", 404, "model_not_found", None),
        ("laptop", 404, "no_route", None),
        ("laptop", 200, "stream_cut", None),
    ]
    assert not [text for text in ("private", front.key) if text in front.log.read_text()]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"usage": {"prompt_tokens": 3, "completion_tokens": 5, "total_tokens": 8}}, {"prompt": 3, "completion": 5}),
        (
            {"usage": {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 5}},
            {"prompt": 7, "completion": 5},
        ),
        ({"timings": {"cache_n": 4, "prompt_n": 3, "predicted_n": 5}}, {"prompt": 7, "completion": 5}),
        ({"content": '{"prompt_tokens": 3}'}, {}),
    ],
)
def test_tokens_are_read_in_each_apis_form_and_never_from_the_models_text(reply, expected):
    assert reported_tokens(b"", json.dumps(reply).encode()) == expected
