import pytest

from seatrial.base.errors import BadInput
from seatrial.base.verdict import worst
from seatrial.checks import lane_checks
from seatrial.client.api import Server, root_url
from seatrial.spec.shape import KnownAnswer
from tests.support.servers import fake_engine


@pytest.mark.parametrize(
    ("reply", "expect", "found"),
    [
        ("17 + 25 = 42.", "42", True),
        ("**42**", "42", True),
        ("答案是42。", "42", True),
        ("it is  new\nYORK", "New York", True),
        ("142", "42", False),
        ("42.5", "42", False),
        ("1,042", "42", False),
        ("0.42", "42", False),
        ("= -42", "42", False),
        ("Parisian", "Paris", False),
        ("anything", ".*", False),
    ],
)
def test_an_answer_must_be_stated_whole(reply, expect, found):
    assert lane_checks.states(reply, expect) is found


@pytest.mark.parametrize("content", ["<think>42?</think>41", "42?</think>41", "41<think>42"])
def test_thinking_is_not_an_answer(content):
    assert lane_checks.answer_text({"content": content}) == "41"


@pytest.mark.parametrize("check", [lane_checks.embedding, lane_checks.reranking, lane_checks.tool_call])
def test_each_check_can_pass_and_can_fail(check):
    with fake_engine() as engine:
        server = Server(engine.url)
        assert check(server, server.chat_model()).verdict == "pass"
        engine.script(fault="flat", tools=False)
        assert check(server, server.chat_model()).verdict == "fail"


@pytest.mark.parametrize(
    ("verdicts", "verdict"),
    [
        ([], "inconclusive"),
        (["pass"], "pass"),
        (["pass", "inconclusive"], "inconclusive"),
        (["inconclusive", "fail"], "fail"),
    ],
)
def test_a_pass_needs_checks_and_only_passes(verdicts, verdict):
    assert worst(verdicts) == verdict


@pytest.mark.parametrize("url", ["http://box:1", "http://box:1/", "http://box:1/v1", "box:1/v1/"])
def test_a_url_works_with_or_without_v1(url):
    assert root_url(url) == "http://box:1"


@pytest.mark.parametrize("url", ["", "ftp://box", "http://box:port", "http://me:pw@box", "http://:pw@box"])
def test_a_bad_url_is_bad_input(url):
    with pytest.raises(BadInput):
        root_url(url)


def test_a_reply_that_was_cut_off_is_no_answer():
    with fake_engine(answer="It could be Paris or Lyon, let me", finish="length") as engine:
        server, known = Server(engine.url), KnownAnswer(prompt="Which?", expect="Paris")
        assert lane_checks.known_answer(server, server.chat_model(), known).verdict == "inconclusive"
