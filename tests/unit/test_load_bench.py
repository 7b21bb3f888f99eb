import json
import threading

import pytest

from seatrial.ab.measurement import TimedReplies, _under_load
from seatrial.base import paths
from seatrial.base.errors import CheckFailed
from seatrial.history import load_records
from seatrial.probes.load_cell import LoadWork, measure_cell
from seatrial.probes.load_figures import client_bottleneck, in_ms, knee
from seatrial.probes.stream import Client
from seatrial.probes.target import Target
from seatrial.probes.traffic import Traffic
from seatrial.scripts.load_bench import main
from tests.support.servers import wait_until


@pytest.fixture
def bench(engine, capsys):
    def run(*flags, code=0):
        argv = ["--url", engine.url, "--no-wait", "--json", "--prompt-tokens", "100", "--gen-tokens", "9", *flags]
        status, result = main(argv), json.loads(capsys.readouterr().out)
        # On a loaded machine the client may truly lag, which it is right to report.
        assert status == code or any(cell["client_bottleneck"] for cell in result["cells"])
        return result

    return run


def test_each_figure_matches_the_script(engine, bench):
    engine.script(ttft_s=0.4, token_s=0.1, tokens_a_chunk=4)
    [cell] = bench("--concurrency", "4", "--requests", "4", "--slo-e2e-ms", "5000")["cells"]
    assert [cell[key] for key in ("concurrency", "ok", "failed", "cold", "clean")] == [4, 4, 0, True, True]
    assert 390 < cell["ttft_ms"]["p50"] < 600
    assert cell["tpot_ms"]["p50"] == pytest.approx(100, rel=0.25)
    assert cell["e2e_ms"]["p50"] == pytest.approx(1200, rel=0.2)
    assert cell["output_tps"] == pytest.approx(36 / 1.2, rel=0.2)
    assert cell["goodput_rps"] == cell["request_rps"]
    assert cell["total_prompt_tokens"] == cell["server_counted"]["prompt_tokens"] == 400
    assert cell["total_output_tokens"] == cell["server_counted"]["generation_tokens"] == 36
    if engine.dialect == "vllm":
        spec = cell["spec"]
        assert (spec["acceptance_rate"], spec["acceptance_length"], spec["per_position"]) == (0.6, 4, [1, 1, 1, 0, 0])


def test_poisson_arrivals_do_not_wait_for_replies(engine, bench):
    engine.script(ttft_s=0.5)
    [cell] = bench("--rates", "200", "--requests", "60", "--slo-ttft-ms", "100")["cells"]
    assert (cell["ok"], cell["clean"], cell["goodput_rps"], cell["concurrency"]) == (60, True, 0, None)
    assert 0.5 + 0.1 < cell["wall_s"] < 60 * 0.5 / 4


def test_a_sweep_covers_depths_and_a_rerun_merges_in_history(bench):
    cells = bench("--concurrency", "1,2", "--depths", "0,2000", "--requests", "2", "--config", "mine")["cells"]
    sizes = [(cell["concurrency"], cell["total_prompt_tokens"] / 2) for cell in cells]
    assert sizes == [(1, 100), (2, 100), (1, pytest.approx(2100, abs=2)), (2, pytest.approx(2100, abs=2))]
    bench("--concurrency", "1", "--requests", "2", "--config", "mine")
    assert [len(row["cells"]) for row in load_records(paths.evidence() / "history.jsonl")] == [4]


@pytest.mark.parametrize("fault", ["cut", "error", "no_done", "http_500"])
def test_failed_requests_fail_the_run_and_give_no_figures(engine, bench, fault):
    engine.script(fault=fault)
    [cell] = bench("--requests", "3", code=1)["cells"]
    assert (cell["ok"], cell["failed"], cell["output_tps"], cell["ttft_ms"]["p50"]) == (0, 3, None, None)


def test_a_secret_that_the_servers_error_quotes_stays_out_of_the_evidence(engine, bench, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "or broken")
    engine.script(fault="http_500")
    bench("--requests", "1", code=1)
    stored = [path.read_text() for path in paths.evidence().iterdir()]
    assert [("too long, [secret]" in text, "or broken" in text) for text in stored] == [(True, False)] * 3


def test_a_cached_run_is_inconclusive(engine, bench):
    engine.script(cached=50)
    assert bench(code=3)["cells"][0]["cold"] is False


def test_without_metrics_clean_is_null(engine, bench):
    engine.script(metrics=False)
    assert bench()["cells"][0]["clean"] is None


def test_another_client_makes_the_run_inconclusive(engine, bench):
    engine.script(ttft_s=0.3)
    done = engine.seen()["counts"].get("requests", 0)

    def intrude():
        wait_until(lambda: engine.seen()["counts"].get("requests", 0) >= done + 3)  # calibration, warm-up, one more
        Client(engine.url).chat({"messages": [{"role": "user", "content": "Hi"}]})

    intruder = threading.Thread(target=intrude)
    intruder.start()
    assert bench("--requests", "4", code=3)["cells"][0]["clean"] is False
    intruder.join()


def test_too_few_requests_are_refused(bench):
    assert "Raise --requests" in bench("--concurrency", "8", "--requests", "2", code=2)["error"]


def test_percentiles():
    spread = in_ms([n / 1000 for n in range(101)] + [None])
    assert (spread.p50, spread.p90, spread.p99, spread.mean) == (50, 90, 99, 50)
    assert (in_ms([0.5]).p99, in_ms([]).p50) == (500, None)


def test_the_knee_is_where_throughput_stops_growing():
    points = [(users, 10 * min(users, 4), max(1, users / 4)) for users in (1, 2, 4, 8, 16)]
    assert (knee(points), knee(points[:3])) == (4, None)


@pytest.mark.parametrize(
    ("traffic", "cause"),
    [
        (Traffic(send_lags_s=[0.001] * 9, clock_lags_s=[0.001] * 9, cpu_share=0.3, wall_s=9), "None"),
        (Traffic(cpu_share=0.97, wall_s=9), "97% of a core"),
        (Traffic(send_lags_s=[0.5] * 9), "500 ms late"),
        (Traffic(clock_lags_s=[0.05] * 9), "arrivals over 50 ms late"),
    ],
)
def test_the_client_says_when_it_was_the_bottleneck(traffic, cause):
    assert cause in str(client_bottleneck(traffic, in_ms([0.2]), in_ms([2])))


def test_a_server_that_cuts_prompts_cannot_pass_for_the_asked_size(engine, bench, monkeypatch):
    monkeypatch.setattr(Target, "count", lambda self, prompt: min(len(prompt.split()), 512))
    assert "keeps counting as 512" in bench("--prompt-tokens", "1000", code=3)["error"]


def test_a_lane_that_writes_junk_has_no_throughput_to_pass_and_no_capacity(engine, bench):
    engine.script(junk_above=50)
    assert "2 replies are garbled: '" in bench("--requests", "2", code=3)["checks"][0]["detail"]
    assert bench("--find-capacity", "--slo-e2e-ms", "60000", "--max-users", "1", code=3)["capacity"] is None
    bench("--requests", "2", "--gen-tokens", "1")


def test_an_ab_fails_short_replies_without_a_word_which_load_spares(engine):
    engine.script(junk_above=50)
    cell = measure_cell(Target.at(engine.url, "chat"), LoadWork(1, None, 2, 100, 1))
    assert cell.finding().verdict == "pass"
    with pytest.raises(CheckFailed, match="2 of 2 replies under load are garbled"):
        _under_load(cell, TimedReplies())
