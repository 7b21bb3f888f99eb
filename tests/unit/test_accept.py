import json

import pytest

from seatrial.base.errors import BadInput
from seatrial.checks.acceptance import Subject, quick_checks
from seatrial.client.api import Server
from seatrial.engines import ENGINES
from seatrial.engines.common import diagnose
from seatrial.probes.target import Target
from seatrial.render.shapefile import load_shape
from seatrial.scripts import agentic_probe
from seatrial.scripts.accept_lanes import accept_lanes
from seatrial.spec.shape import Accept
from tests.support.servers import free_port


def verdicts(result):
    return {check.name: check.verdict for check in result.checks}


def test_any_url_gets_the_default_checks(engine):
    names = ["health", "known_answer.1", "needle.1000.streamed", "needle.1000.plain"]
    assert verdicts(accept_lanes(engine.url)) == {f"chat.{name}": "pass" for name in names}


def test_a_shape_brings_its_checks_to_a_url_but_is_not_validated_by_it(engine, box):
    shape = box.shape({"chat": box.fake_lane(context=65536, accept={"tool_calls": True, "needle_tokens": []})})
    result = accept_lanes(engine.url, shape=str(shape))
    assert (result.verdict, verdicts(result)["chat.agentic"]) == ("pass", "pass")
    assert json.loads(result.record.read_text())["shape_hash"] is None


def test_a_check_that_could_not_run_is_never_a_pass(engine, box):
    engine.script(metrics=False, cached_in_usage=False)
    result = accept_lanes(engine.url)
    assert (result.exit_code, verdicts(result)["chat.needle.1000.plain"]) == (3, "inconclusive")
    nobody = accept_lanes(f"127.0.0.1:{free_port()}", shape=str(box.shape()))
    assert set(verdicts(nobody).values()) == {"inconclusive"}


def test_agent_sessions_grow_the_context_and_recall(engine, capsys):
    assert agentic_probe.main(["--url", engine.url, "--sessions", "3", "--no-wait", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [session["turns"] for session in result["sessions"]] == [13] * 3
    assert result["sessions"][0]["prompt_tokens"] > 12 * 600
    assert result["clean"] is True


@pytest.mark.parametrize(("tools", "turn"), [(False, 1), (7, 7), ("forgetful", 13)])
def test_one_inexact_call_fails_a_session(engine, tools, turn):
    engine.script(tools=tools)
    finding = agentic_probe.run_sessions(Target.at(engine.url), 1).finding()
    assert (finding.verdict, f"in turn {turn}:" in finding.detail) == ("fail", True)


def test_a_waived_check_keeps_its_verdict_and_heads_the_transcript(engine):
    engine.script(cached=5)
    result = accept_lanes(engine.url, waive=["chat.needle"], reason="cache\nbug", approver="ops")
    assert (result.verdict, verdicts(result)["chat.needle.1000.plain"]) == ("pass", "inconclusive")
    assert result.transcript.read_text().splitlines()[1] == "WAIVED     chat.needle, approved by ops: cache bug"


@pytest.mark.parametrize(
    ("waive", "reason", "message"),
    [
        ("chat.needle", " ", "needs --reason"),
        ("chat.need", "x", "chat.needle.1000"),
        ("chat.health", "x", "can be waived"),
    ],
)
def test_a_bad_waiver_is_refused_before_any_check(engine, waive, reason, message):
    with pytest.raises(BadInput, match=message):
        accept_lanes(engine.url, waive=[waive], reason=reason)


@pytest.mark.parametrize(
    ("line", "remedy", "repeats"),
    [
        ("Free memory on device (42.89/61.34 GiB) on startup is less than desired GPU memory", "Boot this lane", True),
        ("ValueError: To serve at least one request with the models's max seq len", "Lower context", True),
        ("max_num_seqs (256) exceeds available Mamba cache blocks (40)", "max-num-seqs", True),
        ("User-specified max_model_len (9) is greater than the derived max_model_len", "ALLOW_LONG", True),
        ("AssertionError: Error in memory profiling. Initial free memory", "kv-cache-memory-bytes", False),
    ],
)
def test_boot_failures_are_named(line, remedy, repeats):
    harmless = "Free memory on device (55.66/61.34 GiB) on startup. Desired GPU memory utilization is (0.7, 42.94 GiB)."
    log = f"{harmless}\n{line}\nRuntimeError: Engine core initialization failed."
    found, failure = diagnose(log, ENGINES["vllm"].FAILURES)
    assert (found, remedy in failure.remedy, failure.repeats) == (line, True, repeats)
    assert diagnose(harmless, ENGINES["vllm"].FAILURES)[1] is None


def test_the_drafter_is_fetched_too():
    lane = load_shape("orin-associate").shape.lanes["associate"]
    assert ENGINES["vllm"].companions(lane) == [(f"{lane.model}-DSpark", None)]


def test_a_task_that_this_seatrial_does_not_know_is_not_checked_as_a_reranker():
    subject = Subject(Server("http://127.0.0.1:1"), ["voice"], "speech", None, Accept(), [])
    assert quick_checks([subject])["voice.speech"]().verdict == "inconclusive"
