import time
from pathlib import Path

import pytest

from seatrial import gate
from seatrial.base.errors import CouldNotRun
from seatrial.client.metrics import parse_metrics
from seatrial.gate import CleanWindow, PreflightError, server_counters, server_load, spec_delta, wait_for_idle
from seatrial.probes.stream import Client
from tests.support.imports import loaded_by
from tests.support.servers import fake_engine, free_port

DATA = Path(__file__).parents[1] / "data"
BODY = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}


@pytest.fixture(autouse=True)
def settle_quickly(monkeypatch):
    monkeypatch.setattr(gate, "SETTLE_S", 0.1)


def window(engine, poll_s=3600):
    return CleanWindow(f"{engine.url}/metrics", poll_s, confirm=1)


def send(engine, told=None):
    reply = Client(engine.url).chat(BODY)
    if told:
        told.sent(reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)


def test_real_pages():
    vllm = parse_metrics((DATA / "vllm-metrics.txt").read_text())
    assert (vllm.engine, vllm.running, vllm.waiting) == ("vllm", 0, 0)
    assert [vllm.counters[name] for name in ("prompt_tokens", "generation_tokens", "requests")] == [4501, 136, 10]
    assert vllm.cache_config["kv_cache_size_tokens"] == "23296"
    assert vllm.started
    llama = parse_metrics((DATA / "llamacpp-metrics.txt").read_text())
    assert llama.counters == {"prompt_tokens": 39, "generation_tokens": 6}
    assert parse_metrics("<html>Hello</html>") is None


def test_whole_names_are_matched_and_engines_summed():
    page = """vllm:num_requests_running{engine="0"} 1.0\nvllm:num_requests_running{engine="1"} 2.0
vllm:num_requests_waiting{engine="0"} 4.0\nvllm:num_requests_waiting_by_reason{reason="capacity"} 4.0"""
    assert (parse_metrics(page).running, parse_metrics(page).waiting) == (3, 4)


def test_our_own_requests_cached_or_not_leave_a_window_clean(engine):
    with window(engine) as ours:
        send(engine, ours)
        send(engine, ours)
    assert (ours.clean, ours.reasons, ours.delta["generation_tokens"]) == (True, [], 4)


def test_one_foreign_request_between_two_polls_makes_it_unclean(engine):
    with window(engine) as ours:
        send(engine, ours)
        send(engine)
    assert ours.clean is False
    assert "the server counted 4 generation tokens, and this client 2" in ours.reasons


def test_a_foreign_request_that_no_counter_sees_shows_in_the_gauges(engine):
    with window(engine, poll_s=0.01) as ours:
        engine.script(counts={"waiting": 2})
        time.sleep(0.5)
        engine.script(counts={"waiting": -2})
    assert ours.reasons == ["the server had 2 requests at once, and this client at most 1"]


def test_a_restart_makes_it_unclean_even_if_the_counters_agree(engine):
    with window(engine) as ours:
        engine.script(restart=True)
    assert (ours.clean, ours.reasons) == (False, ["the server restarted"])


def test_a_failed_request_leaves_it_unknown(engine):
    engine.script(fault="cut")
    with window(engine) as ours:
        send(engine, ours)
    assert ours.clean is None


def test_without_metrics_nothing_is_known(engine):
    engine.script(metrics=False)
    with window(engine) as ours:
        send(engine, ours)
    assert ours.clean is None
    for url in (f"{engine.url}/metrics", f"http://127.0.0.1:{free_port()}/metrics"):
        assert (server_load(url), server_counters(url)) == (None, None)
    assert wait_for_idle(f"{engine.url}/metrics") is False


@pytest.mark.parametrize(("generated", "clean"), [(0, True), (5_000_003, None)])
def test_llamacpps_rounded_counters_are_no_fault_and_no_proof(generated, clean):
    with fake_engine() as engine:
        engine.script(counts={"prompt": 12_345_678, "generated": generated})
        with window(engine) as ours:
            send(engine, ours)
    assert ours.clean is clean


def test_waiting_for_idle(engine):
    url = f"{engine.url}/metrics"
    engine.script(counts={"running": 1, "waiting": 2})
    assert server_load(url) == (1, 2)
    with pytest.raises(PreflightError, match="1 running, 2 waiting") as busy:
        wait_for_idle(url, 0.01, 2, 0.05)
    assert "--no-wait" not in str(busy.value)  # `ab` waits too, and has no such flag
    engine.script(counts={"running": -1, "waiting": -2})
    assert wait_for_idle(url, 0.01, 3, 60) is True


def test_a_server_that_is_down_ends_the_wait_only_if_that_is_asked_for():
    url = f"http://127.0.0.1:{free_port()}/metrics"
    with pytest.raises(PreflightError):
        wait_for_idle(url, 0.01, 1, 0.05)
    with pytest.raises(CouldNotRun) as down:
        wait_for_idle(url, 0.01, 1, 60, down_s=0.05)
    assert not isinstance(down.value, PreflightError)


def test_short_requests_between_polls_are_not_idle(engine, monkeypatch):
    monkeypatch.setattr(gate.time, "sleep", lambda _: send(engine))
    with pytest.raises(PreflightError):
        wait_for_idle(f"{engine.url}/metrics", 0, 2, 0.2)


def test_spec_delta():
    names = ["drafts", "draft_tokens", "accepted_tokens", "accepted_at_0", "accepted_at_1"]
    before = {f"spec_{name}": 7 for name in names}
    after = dict(zip(before, [17, 27, 19, 15, 11], strict=True))
    delta = spec_delta(before, after)
    assert (delta["acceptance_rate"], delta["acceptance_length"], delta["per_position"]) == (0.6, 2.2, [0.8, 0.4])
    assert [spec_delta(before, before), spec_delta(after, before), spec_delta(None, after)] == [None] * 3


def test_the_stable_api_is_light():
    assert not loaded_by("import seatrial.gate, seatrial.history") & {"numpy", "pandas", "pydantic"}
    assert (gate.DEFAULT_POLL_S, gate.DEFAULT_CONFIRM, gate.DEFAULT_TIMEOUT_S) == (2, 6, 3600)
