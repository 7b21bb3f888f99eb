"""Both probes against real llama.cpp, directly and through the gateway."""

import json

import pytest

from seatrial.base import paths
from seatrial.engines import llamacpp_programs
from seatrial.gate import CleanWindow
from seatrial.history import load_records
from seatrial.probes.target import Target
from seatrial.scripts import load_bench, needle_probe
from tests.e2e.test_real_engine import CHAT
from tests.support.servers import gateway, serving


@pytest.fixture(scope="module")
def lane(real_model):
    argv = ["--model", real_model, "--alias", "chat", "--ctx-size", 1024, "--parallel", 2, "--threads", 1]
    with serving(llamacpp_programs.program("llama-server"), *argv, "--metrics", "--log-disable") as started:
        yield started


@pytest.fixture(scope="module", params=["direct", "gateway"])
def url(request, lane):
    with gateway({"chat": {"url": lane.url, "engine": "llamacpp"}}) as front:
        yield lane.url if request.param == "direct" else f"{front.url}/v1"


def run(script, capsys, *flags):
    script.main(["--no-wait", "--json", *flags])
    return json.loads(capsys.readouterr().out)["cells"]


def test_needle_probe(url, capsys):
    [streamed] = run(needle_probe, capsys, "--url", url, "--tokens", "400", "--gen-tokens", "24", "--repeats", "1")
    [plain] = run(needle_probe, capsys, "--url", url, "--tokens", "300", "--gen-tokens", "24", "--no-stream")
    for cell in (streamed, plain):
        assert [cell[key] for key in ("verdict", "cold", "clean", "completion_tokens")] == ["pass", True, True, 24]
        assert cell["prompt_tokens"] == pytest.approx(cell["tokens"], rel=0.005)
    assert streamed["repeats"][0]["warm"] is True
    assert streamed["decode_tps"] > 0
    assert plain["ttft_s"] is None


def test_load_bench_totals_equal_the_servers_counters(url, capsys):
    flags = ["--url", url, "--concurrency", "1,3", "--requests", "3", "--prompt-tokens", "90", "--gen-tokens", "8"]
    for cell in run(load_bench, capsys, *flags):
        assert [cell[key] for key in ("ok", "failed", "cold", "clean", "shortened")] == [3, 0, True, True, 0]
        assert cell["total_prompt_tokens"] == cell["server_counted"]["prompt_tokens"] == 270
        assert cell["total_output_tokens"] == cell["server_counted"]["generation_tokens"] == 24


def test_a_real_foreign_request_is_seen(url):
    target = Target.at(url)
    with CleanWindow(target.metrics_url, poll_s=3600, confirm=1) as window:
        target.client.chat(target.request("Hi", 1, 1))
    assert window.clean is False


@pytest.mark.drill
def test_the_whole_window_fits_when_sized_by_usage_alone(lane, monkeypatch):
    monkeypatch.setattr(Target, "_tokenized", lambda self, text: None)
    cell = needle_probe.probe_cell(Target.at(lane.url), needle_probe.NeedleWork(512 - 16, gen_tokens=16))
    assert (cell.completion_tokens, cell.cold) == (16, True)
    assert cell.prompt_tokens == pytest.approx(496, rel=0.005)


def test_history_names_the_live_lane(box, real_model, capsys):
    box.roll_out({"chat": CHAT | {"accept": {"needle_tokens": []}}})
    run(load_bench, capsys, "--requests", "1", "--prompt-tokens", "90", "--gen-tokens", "2")
    [row] = load_records(paths.evidence() / "history.jsonl")
    assert [row[key] for key in ("board", "model", "image", "config")] == [
        "cpu",
        CHAT["model"],
        "llamacpp",
        "scratch/chat",
    ]
