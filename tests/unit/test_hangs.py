import pytest

from seatrial.watch.back_off import BackOff
from seatrial.watch.gateway_client import parse_progress
from seatrial.watch.hangs import HangJudge, Look
from seatrial.watch.readings import tokens_between

STILL = {"running": 1, "steps": 7, "generation_tokens": 3}


def hung_after_s(look_at, seconds=10_000):
    """Look every 15 s with hung_after_s = 300, and return when the lane is called hung, if ever."""
    judge = HangJudge(300, counter_digits=6)
    return next((at for at in range(15, seconds, 15) if judge.judge(Look(15, **look_at(at)))), None)


@pytest.mark.parametrize(
    ("look_at", "expected"),
    [
        pytest.param(lambda at: {"working_s": at, "progress": STILL}, 300, id="behind a good health"),
        pytest.param(lambda at: {"working_s": at, "is_answering": False}, 300, id="frozen with work"),
        pytest.param(lambda at: {"is_answering": False}, 300, id="frozen and idle"),
        pytest.param(lambda at: {"working_s": at, "progress": STILL | {"waiting": at}}, 300, id="requests pile up"),
        pytest.param(lambda at: {"working_s": 15 * (at % 30 == 0), "progress": STILL}, 600, id="clients give up"),
        pytest.param(lambda at: {"working_s": at, "progress": {"steps": min(at, 900)}}, 1185, id="in mid-prefill"),
        pytest.param(lambda at: {"working_s": at, "progress": STILL, "cores": 1}, 3000, id="spinning on a CPU"),
        pytest.param(lambda at: {"working_s": at, "is_answering": False, "cores": at <= 600}, 885, id="in mid-batch"),
        pytest.param(lambda at: {"working_s": at, "progress": {"steps": 2e6}}, 300, id="rounded, and not running"),
    ],
)
def test_a_hang_is_found_in_time(look_at, expected):
    assert hung_after_s(look_at) == expected


@pytest.mark.parametrize(
    "look_at",
    [
        pytest.param(lambda at: {}, id="idle"),
        pytest.param(lambda at: {"working_s": at, "progress": {"cache_use": at / 1e5}}, id="vLLM's prefill"),
        pytest.param(
            lambda at: {"working_s": at, **({"is_answering": False} if at % 270 else {"progress": {"steps": at}})},
            id="llama.cpp answers only between long batches",
        ),
        pytest.param(lambda at: {"working_s": at, "progress": STILL | {"steps": 1.23457e7}}, id="a rounded counter"),
        pytest.param(lambda at: {"working_s": at, "progress": {}}, id="no metrics"),
        pytest.param(lambda at: {"working_s": at, "is_answering": False, "answered": at}, id="too busy to be asked"),
        pytest.param(lambda at: {"working_s": 0.01, "progress": STILL}, id="only requests that it rejects"),
        pytest.param(lambda at: {"is_answering": at % 240 == 0}, id="a slow health check"),
    ],
)
def test_a_sound_lane_is_left_alone(look_at):
    assert hung_after_s(look_at) is None


def test_progress_is_read_in_each_engines_words():
    vllm = b"""# HELP vllm:kv_cache_usage_perc KV-cache usage.
vllm:kv_cache_usage_perc{engine="0",model_name="a } b"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="a } b"} 0.75
vllm:generation_tokens_total{engine="0"} 2.0
vllm:generation_tokens_total{engine="1"} 3.0
vllm:generation_tokens_created{engine="0"} 1.7e9
process_cpu_seconds_total 12.5
"""
    assert parse_progress(vllm, "vllm") == {"cache_use": 0.5, "generation_tokens": 5}
    llamacpp = (
        b"llamacpp:n_decode_total 1.23457e+06\nllamacpp:prompt_tokens_seconds 56.9\nllamacpp:requests_processing 1"
    )
    assert parse_progress(llamacpp, "llamacpp") == {"steps": 1234570, "running": 1}
    assert parse_progress(b"<html>Not found</html>", "vllm") == {}


def test_tokens_are_counted_while_a_reply_is_still_being_written():
    assert tokens_between(STILL | {"running": 2}, STILL | {"steps": 37}, is_chat=True) == 60
    assert tokens_between({"generation_tokens": 5}, {"generation_tokens": 45}, is_chat=True) == 40
    assert tokens_between({"prompt_tokens": 5}, {"prompt_tokens": 9}, is_chat=False) == 4


def test_failed_tries_wait_longer_each_time_and_the_fifth_is_the_last():
    back_off, delays = BackOff(), []
    while back_off.failed(0) or not back_off.why_given_up:
        assert not back_off.is_due(back_off.retry_at - 0.1)
        delays.append(back_off.retry_at)
    assert (delays, back_off.is_due(10**6)) == ([2, 5, 15, 45], False)
    back_off.is_back()
    assert back_off.is_due(0)


@pytest.mark.parametrize(("apart_s", "gives_up"), [(10, True), (100, False)])
def test_a_lane_that_keeps_dying_after_good_boots_is_given_up_on_only_if_it_dies_often(apart_s, gives_up):
    back_off = BackOff()
    for turn in range(10):
        back_off.is_back()
        back_off.crashed(turn * apart_s)
        assert turn >= 3 or back_off.is_due(turn * apart_s)
    assert (back_off.is_given_up(9 * apart_s + 599), back_off.is_due(9 * apart_s + 600)) == (gives_up, True)
