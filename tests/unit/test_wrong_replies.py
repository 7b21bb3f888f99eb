"""Replies that a check must reject, beside the sound ones that look like them."""

import json
import math
import random
from contextlib import contextmanager

import pytest

from seatrial.checks import lane_checks
from seatrial.probes.needle_cell import NeedleWork, probe_cell
from seatrial.probes.target import Target
from seatrial.scripts import agentic_probe
from seatrial.scripts.accept_lanes import accept_lanes
from tests.support.box import ScratchBox
from tests.support.threaded_http import QuietHandler, serving_in_thread

THINKING = [
    ("<think>", "</think>"),
    ("", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("Here is my thought process:", "Here is my response:"),
    ("◁think▷", "◁/think▷"),
]


@pytest.fixture
def accept(tmp_path):
    """Run a lane's checks on a server, and return each one by its name without the lane's."""

    def run(url, **keys):
        box = ScratchBox(tmp_path)
        result = accept_lanes(url, shape=str(box.shape({"chat": box.fake_lane(context=65536, **keys)})))
        return {check.name.removeprefix("chat."): check for check in result.checks}

    return run


@contextmanager
def replying(body):
    """A server that lists one model, and answers every POST with this."""

    class Handler(QuietHandler):
        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": "chat", "max_model_len": 65536}]}).encode())

        def do_POST(self):
            self.body()
            self.reply(200, json.dumps(body).encode())

    with serving_in_thread(Handler) as server:
        yield server.url


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ({"answer": "Paris " + "!!!! " * 50}, "repeats"),
        ({"answer": "Paris " * 300}, "repeats"),
        ({"answer": "The capital is Paris. " * 300}, "repeats"),
        ({"answer": "Paris.<|im_end|> <|im_start|>user Thanks"}, "template token"),
        ({"answer": "Paris.</s>"}, "template token"),
        ({"answer": "Paris. User: And of Spain? Assistant: Madrid."}, "invents a turn"),
        ({"answer": "Paris " + "**** " * 50}, "repeats"),
        ({"answer": "Paris. " + f"{' '.join(f'word{number}' for number in range(40))}. " * 20}, "repeats"),
        ({"answer": "Paris. **User:** And of Spain?"}, "invents a turn"),
        ({"answer": "Paris. Q: And of Spain? A: Madrid."}, "invents a turn"),
        ({"answer": "Paris" + "\ufffd" * 8}, "not valid text"),
        ({"finish": "abort"}, "abort"),
        ({"finish": "error"}, "error"),
        ({"model": "another/model"}, "another/model"),
    ],
)
def test_the_right_word_in_junk_fails(engine, accept, script, cause):
    engine.script(**script)
    check = accept(engine.url)["known_answer.1"]
    assert (check.verdict, cause in check.detail) == ("fail", True)


@pytest.mark.parametrize(
    "answer",
    [
        "Paris!!!",
        "Q: What is the capital of France? A: Paris",
        "Paris " + "=" * 80,
        "| Country | Capital | |" + "-" * 60 + "|" + "-" * 60 + "| | France | Paris |",
        "Paris, which is very, very, very large. The user asked: so there it is.",
        "<|begin_of_box|>Paris<|end_of_box|>",
        "<b>Paris</b>, with 2,100,000 people",
    ],
)
def test_a_sound_answer_that_looks_like_junk_passes(engine, accept, answer):
    engine.script(answer=answer)
    assert accept(engine.url)["known_answer.1"].verdict == "pass"


def test_a_forced_reply_may_ramble_but_must_say_something(engine, accept):
    needles = {"accept": {"needle_tokens": [500], "reply_tokens": 400}}
    assert {check.verdict for check in accept(engine.url, **needles).values()} == {"pass"}
    engine.script(junk_above=300)
    assert "garbled" in accept(engine.url, **needles)["needle.500.plain"].detail


@pytest.mark.parametrize(("filler", "verdict"), [("more", "pass"), ("67118", "pass"), ("...", "pass"), ("!", "fail")])
def test_after_the_code_a_forced_reply_may_loop_but_not_get_stuck(engine, accept, filler, verdict):
    engine.script(filler=filler)
    assert accept(engine.url, accept={"needle_tokens": [500]})["needle.500.streamed"].verdict == verdict


@pytest.mark.parametrize(("thinking", "verdict"), [(0, "fail"), (2, "fail"), (31, "pass"), (99, "pass")])
def test_a_repeat_that_gets_to_its_answer_must_recall_too(engine, thinking, verdict):
    engine.script(thinking=thinking, forgets_when_warm=True)
    assert probe_cell(Target.at(engine.url), NeedleWork(300, gen_tokens=32, repeats=1)).verdict == verdict


def test_a_dated_name_of_the_same_model_is_no_other_model(engine, accept):
    engine.script(model="chat-2026-08-06")
    assert accept(engine.url)["known_answer.1"].verdict == "pass"


@pytest.mark.parametrize(("opens", "closes"), THINKING)
def test_a_guess_in_the_thinking_is_no_answer_and_hides_none(engine, accept, opens, closes):
    engine.script(answer=f"{opens} Perhaps Paris? No. {closes} It is Lyon.")
    assert accept(engine.url)["known_answer.1"].verdict == "fail"
    engine.script(answer=f"{opens} Perhaps Lyon? No. {closes} It is Paris.")
    assert accept(engine.url)["known_answer.1"].verdict == "pass"


@pytest.mark.parametrize(("opens", "closes"), [pair for pair in THINKING if pair[0]])
def test_a_needle_after_long_thinking_is_recalled(engine, accept, opens, closes):
    engine.script(preamble=f"{opens} {' '.join(f'step{number}' for number in range(100))} {closes}")
    assert accept(engine.url, accept={"needle_tokens": [500]})["needle.500.streamed"].verdict == "pass"


def test_an_agent_sends_its_reasoning_back_under_the_servers_own_key(engine):
    engine.script(thinking=5)
    before = engine.seen()["counts"].get("replayed_thoughts", 0)
    assert agentic_probe.run_sessions(Target.at(engine.url), 1).finding().verdict == "pass"
    assert engine.seen()["counts"]["replayed_thoughts"] - before == sum(range(13))


@pytest.mark.parametrize("task", ["embed", "rerank"])
@pytest.mark.parametrize("scores", ["words", "random", "position", "length", "huge"])
def test_only_scores_that_follow_the_meaning_pass(engine, accept, task, scores):
    engine.script(scores=scores)
    verdicts = {accept(engine.url, task=task)[task].verdict for _ in range(3)}
    assert verdicts == {"pass" if scores == "words" else "fail"}


def test_guessing_passes_under_once_in_ten_thousand_and_no_bias_helps():
    from seatrial.checks.ranking import ANSWERS, CHOICES, LEAST_RIGHT, judge_ranking, ranking_questions

    count, odds = len(ANSWERS), 1 / CHOICES
    ways = (math.comb(count, right) * odds**right * (1 - odds) ** (count - right) for right in range(LEAST_RIGHT, 17))
    assert sum(ways) < 1e-5
    for seed in range(50):
        rng = random.Random(seed)
        questions, liking = ranking_questions(rng), {text: rng.random() for text in ANSWERS.values()}
        by_text = [[liking[text] for text in question.texts] for question in questions]
        by_position = [rng.sample(range(CHOICES), CHOICES)] * count
        assert [judge_ranking(questions, scores).figures["right"] for scores in (by_text, by_position)] == [4, 4]


@pytest.mark.parametrize("bug", [TypeError, ValueError, AttributeError, KeyError])
def test_a_bug_in_a_check_is_not_blamed_on_the_lane(engine, accept, monkeypatch, bug):
    def states(reply, expect):
        raise bug

    monkeypatch.setattr(lane_checks, "states", states)
    with pytest.raises(bug):
        accept(engine.url)


@pytest.mark.parametrize(
    "body",
    [
        [],
        None,
        {"choices": []},
        {"choices": [{"message": "Paris", "finish_reason": "stop"}]},
        {"choices": [{"message": {"content": ["Paris"]}, "finish_reason": "stop"}]},
        {"choices": [{"message": {"content": "Paris", "tool_calls": [{"function": 1}]}, "finish_reason": "stop"}]},
        {"data": [{"index": 0, "embedding": "AAAA"}], "results": [{"index": 0, "relevance_score": "1"}]},
        {"data": [{"index": 0, "embedding": [1]}], "results": [{"index": 9, "relevance_score": 1}]},
    ],
)
@pytest.mark.parametrize(("task", "check"), [("chat", "known_answer.1"), ("embed", "embed"), ("rerank", "rerank")])
def test_a_malformed_reply_fails_where_it_is_read(accept, body, task, check):
    with replying(body) as url:
        found = accept(url, task=task)[check]
    assert (found.verdict, "not in the OpenAI form" in found.detail) == ("fail", True)


def test_a_lane_that_never_answers_fails_within_a_timeout_that_fits_the_prompt(engine, accept, monkeypatch):
    import requests

    timeouts, request = [], requests.Session.request

    def impatient(self, method, url, **options):
        timeouts.extend([options["timeout"][1]] if "chat" in url else [])
        return request(self, method, url, **options | {"timeout": (10, 0.2 if "chat" in url else 30)})

    engine.script(hangs=True)
    monkeypatch.setattr(requests.Session, "request", impatient)
    check = accept(engine.url)["known_answer.1"]
    assert (check.verdict, timeouts) == ("fail", [120])
    assert "answer_timeout_s" in check.detail


def test_the_timeout_is_the_lanes_own_and_ends_streamed_checks_too(engine, accept):
    engine.script(hangs=True)
    checks = accept(engine.url, answer_timeout_s=1, accept={"needle_tokens": [200], "known_answers": []})
    assert all("did not answer in 1 s" in checks[name].detail for name in ("decode", "needle.200.streamed"))
