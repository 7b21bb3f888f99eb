"""Replicas: their keys, the gateway's choice among them, their metrics, and the order in which they are replaced."""

import json
import random
from collections import Counter
from contextlib import ExitStack

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from seatrial.ab import measurement
from seatrial.ab.trial import Workload
from seatrial.base.errors import BadInput
from seatrial.gate import CleanWindow
from seatrial.gateway.balancer import MAX_MARKS, Balancer
from seatrial.gateway.body import RequestBody
from seatrial.gateway.conversation import LEAST_CHARS, READ_BYTES, Conversation, read_conversation
from seatrial.gateway.replica_metrics import merge_pages
from seatrial.gateway.routes import LaneRoute
from seatrial.probes.target import Target
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.spec.release import Release
from tests.support.servers import fake_engine, free_port, gateway

FOUR = [LaneRoute(f"r{number}", f"http://r{number}", replica_of="chat", replica=number) for number in range(1, 5)]
PADDING = "." * LEAST_CHARS
SYSTEM = {"role": "system", "content": "Be brief. " * 500}


def user(text):
    return {"role": "user", "content": text + PADDING}


def talk(**body):
    kept = RequestBody()
    kept.write(json.dumps(body).encode())
    return read_conversation(kept)


def chosen(balancer, loads=None, **body):
    return balancer.choose(FOUR, talk(**body), lambda route: (loads or {}).get(route.name, 0)).name


def test_new_conversations_spread_despite_one_system_prompt_and_each_stays_where_it_began():
    balancer, order = Balancer(), random.Random(0)
    chats = [[SYSTEM, {"role": "assistant", "content": "Welcome"}, user(f"I am {number}")] for number in range(12)]
    homes = [chosen(balancer, messages=chat) for chat in chats]
    assert set(Counter(homes).values()) == {3}
    for turn in range(60):
        at = order.randrange(len(chats))
        chats[at] += [{"role": "assistant", "content": "Hi"}, user(f"turn {turn}")]
        assert chosen(balancer, temperature=order.random(), messages=chats[at]) == homes[at]


ANSWER = {"role": "assistant", "content": "Hi"}
MARKED = {
    "role": "user",
    "content": [{"type": "text", "text": f"one{PADDING}", "cache_control": {"type": "ephemeral"}}],
}
HUGE = user("word " * READ_BYTES)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"messages": [MARKED]}, {"messages": [user("one"), ANSWER, MARKED]}),
        ({"messages": [HUGE]}, {"model": "a longer name", "messages": [HUGE, ANSWER, user("b")]}),
        ({"tools": [{"prompt": "x"}], "messages": [user("é")]}, {"messages": [user("é"), ANSWER]}),
        ({"input": [user("a")]}, {"input": [user("a"), {"type": "function_call_output", "output": "1"}]}),
        ({"prompt": 'say "it" ' * 100}, {"prompt": 'say "it" ' * 150}),
    ],
)
def test_a_conversation_is_recognized_as_clients_really_send_it(first, then):
    balancer = Balancer()
    assert chosen(balancer, **first) == chosen(balancer, **then) != chosen(balancer, messages=[user("another")])


@pytest.mark.parametrize(
    "text", [b"", b'{"messages": [', b'{"messages": [1, {', b'{"messages":' + b"[" * 10**5, b"\xff"]
)
def test_a_body_that_is_not_valid_is_left_for_the_engine_to_refuse(text):
    (body := RequestBody()).write(text)
    assert len(read_conversation(body).prefixes) <= 1


def test_a_conversation_leaves_a_much_busier_replica_and_then_stays_on_the_new_one():
    balancer, messages = Balancer(), [user("a")]
    home = chosen(balancer, messages=messages)
    assert chosen(balancer, {home: 2}, messages=messages) == home
    assert chosen(balancer, {"r1": 30, "r2": 20, "r3": 21, "r4": 22}, messages=messages) == home == "r1"
    assert chosen(balancer, {"r1": 33, "r2": 21, "r3": 20, "r4": 22}, messages=messages) == "r3"
    assert chosen(balancer, messages=messages) == "r3"


def test_a_tiny_request_that_is_sent_again_and_again_spreads():
    balancer = Balancer()
    assert len({chosen(balancer, messages=[{"role": "user", "content": "ping"}]) for _ in FOUR}) == len(FOUR)


def test_the_balancer_forgets_the_oldest_conversations():
    balancer = Balancer()
    for mark in range(MAX_MARKS + 1):
        balancer.choose(FOUR[:1], Conversation((mark,)), lambda _: 0)
    found = [balancer.choose(FOUR, Conversation((mark,)), lambda _: 0).name for mark in (1, 0)]
    assert found == ["r1", "r2"]


@pytest.fixture(params=["llamacpp", "vllm"])
def pair(request):
    """A gateway with no watcher, before two replicas and a third that is dead."""
    with ExitStack() as stack:
        engines = [stack.enter_context(fake_engine(engine=request.param, greeting=name)) for name in ("one", "two")]
        lanes = {"chat": {"url": engines[0].url, "engine": request.param, "aliases": ["gpt"]}}
        lanes["chat.R2"] = lanes["chat"] | {"url": engines[1].url, "replica_of": "chat", "replica": 2}
        lanes["chat.R3"] = lanes["chat.R2"] | {"url": f"http://127.0.0.1:{free_port()}", "replica": 3}
        yield stack.enter_context(gateway(lanes, "--hold-s=0")).url, engines


def ask(url, text, **body):
    return requests.post(f"{url}/v1/chat/completions", json={"model": "gpt", "messages": [user(text)], **body})


def said(url, text):
    return ask(url, text).json()["choices"][0]["message"]["content"]


def test_a_round_of_an_ab_warms_up_each_replica_at_its_own_address(monkeypatch):
    warmed = []
    monkeypatch.setattr(measurement, "warm_up", lambda target, work: warmed.append(said(target.server.root, "Hello")))
    with fake_engine(greeting="one", token_s=0.01) as one, fake_engine(greeting="two", token_s=0.01) as two:
        lanes = {"chat": {"url": one.url, "engine": "vllm", "aliases": ["gpt"]}}
        lanes["chat.R2"] = lanes["chat"] | {"url": two.url, "replica_of": "chat", "replica": 2}
        with gateway(lanes) as front:
            measurement.measure_arm(Target.at(front.url, "chat"), Workload.within(65536, 300, 16, 1, 0), "a", 1, [])
    assert warmed == ["one", "two"]


def test_another_replica_is_tried_only_before_the_first_byte_and_a_clean_window_covers_all(pair):
    url, engines = pair
    assert {said(url, f"number {number}") for number in range(6)} == {"one", "two"}
    assert [said(f"{url}/replicas/{number}", "Hello") for number in (1, 2, 2)] == ["one", "two", "two"]
    assert [ask(f"{url}/replicas/{number}", "Hello").status_code for number in (3, 4)] == [503, 404]
    listed = requests.get(f"{url}/v1/models").json()["data"]
    assert [(entry["id"], entry["replicas"], entry["ready_replicas"]) for entry in listed] == [
        ("chat", 3, 2),
        ("gpt", 3, 2),
    ]

    for stranger in (None, 1, 2):
        with CleanWindow(f"{url}/metrics?model=chat", wait=False) as window:
            for text in ("first", "second"):
                usage = ask(url, f"{text} {stranger}").json()["usage"]
                window.sent(usage["prompt_tokens"], usage["completion_tokens"])
            if stranger:
                ask(f"{url}/replicas/{stranger}", f"another client {stranger}")
        assert window.clean is (stranger is None)

    for engine in engines:
        engine.script(fault="cut")
    sent = sum(len(engine.seen()["received"]) for engine in engines)
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        ask(url, "cut", stream=True)
    assert sum(len(engine.seen()["received"]) for engine in engines) == sent + 1
    engines[0].script(die_on_decode=True)
    assert {said(url, f"again {number}") for number in range(4)} == {"two"}


def test_merged_metrics_are_a_valid_page_with_each_family_once():
    page = b'# HELP a:b Text.\n# TYPE a:b histogram\na:b_bucket{le="+Inf"} 2\na:b_count 2\n# TYPE c gauge\nc 1\n'
    families = list(text_string_to_metric_families(merge_pages({1: page, 3: page}).decode()))
    assert [(family.name, len(family.samples)) for family in families] == [("a:b", 4), ("c", 2)]
    assert families[0].samples[2].labels == {"le": "+Inf", "replica": "3"}


def test_replicas_take_their_own_cards_and_the_first_keeps_its_hash(box):
    def release(**keys):
        return render_release(load_shape(box.shape({"chat": box.fake_lane(**keys)}, board="cuda")))

    one, two = release(gpus=[2, 0]), release(gpus=[2, 0, 1, 3], replicas=2)
    assert [two.services[name].env["CUDA_VISIBLE_DEVICES"] for name in two.lanes] == ["2,0", "1,3"]
    assert one.services["chat"].hash == two.services["chat"].hash
    assert one.configuration("chat")["config_hash"] != two.configuration("chat")["config_hash"]
    stored = two.model_dump_json(by_alias=True)
    assert json.loads(stored)["shape"]["lanes"]["chat"]["gpus"] == [2, 0, 1, 3]
    assert Release.model_validate_json(stored) == two
    for keys, named in (({"gpus": [0]}, "gpus"), ({"port": 9000}, "port"), ({"on_demand": True}, "on_demand")):
        with pytest.raises(BadInput, match=rf"lanes\.chat\.{named}: "):
            release(replicas=2, **keys)
