import json
import random

import pytest

from seatrial.base import paths
from seatrial.gate import CleanWindow
from seatrial.history import load_records
from seatrial.probes.needle_cell import NeedleWork, probe_cell
from seatrial.probes.needles import Needles, hide
from seatrial.probes.sizing import Size
from seatrial.probes.target import Target
from seatrial.scripts.needle_probe import main
from tests.support.servers import fake_engine


def probe(engine, tokens=1000, **work):
    return probe_cell(Target.at(engine.url), NeedleWork(tokens, **work))


def run(engine, capsys, *flags, code=0):
    assert main(["--url", engine.url, "--no-wait", "--json", *flags]) == code
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("tokenizer", [True, False])
@pytest.mark.parametrize("tokens", [200, 777, 1300, 60_000])
def test_sizes_come_within_half_a_percent(engine, tokens, tokenizer):
    engine.script(tokenizer=tokenizer)
    cell = probe(engine, tokens)
    assert (cell.verdict, cell.cold, cell.clean) == ("pass", True, True)
    assert tokens * 0.995 <= cell.prompt_tokens <= tokens


@pytest.mark.parametrize("variant", ["single", "multi-key", "multi-value"])
@pytest.mark.parametrize("stream", [True, False])
def test_each_variant_can_pass_and_can_fail(engine, variant, stream):
    assert probe(engine, variant=variant, stream=stream).recalled is True
    engine.script(answer="The secret code is 123.")
    assert probe(engine, variant=variant, stream=stream).verdict == "fail"


@pytest.mark.parametrize(
    ("codes", "decoys", "answer", "recalled"),
    [
        (["20560"], [], "It is 20,560.", True),
        (["20560"], [], "920560", False),
        (["20560"], ["11111"], "20560. Not 11111", True),
        (["20560"], ["11111"], "11111 or 20560", False),
        (["20560", "11111"], [], "11111,11111,20560", True),
        (["20560", "11111"], [], "11111", False),
    ],
)
def test_what_counts_as_recall(codes, decoys, answer, recalled):
    assert Needles({}, "", codes, decoys).recalled(answer) is recalled


@pytest.mark.parametrize("depth", [0, 0.1, 0.5, 1])
def test_the_needle_lies_at_its_depth_in_fresh_and_varied_prose(depth):
    rng = random.Random(1)
    needles = hide("single", depth, rng)
    first, second = (Size(600, 0).prompt(needles.frame, rng) for _ in range(2))
    assert first.index(needles.codes[0]) / len(first) == pytest.approx(depth, abs=0.01)
    assert first[:60] != second[:60]
    assert len(set(first.split(". "))) > 590


@pytest.mark.parametrize(
    ("script", "verdict", "detail"),
    [
        ({"cached": 16}, "inconclusive", "from its cache"),
        ({"dropped": 400}, "fail", "shortened"),
        ({"fault": "cut"}, "fail", "ended early"),
        ({"thinking": 9000}, "inconclusive", "still thinking"),
        ({"thinking": 500}, "pass", "cold"),
        ({"cached_in_usage": False, "metrics": False}, "pass", "not proven cold"),
    ],
)
def test_verdicts(engine, script, verdict, detail):
    engine.script(**script)
    cell = probe(engine)
    assert (cell.verdict, detail in cell.detail) == (verdict, True)


@pytest.mark.parametrize(("cached", "cold"), [(0, True), (16, False)])
def test_without_cache_figures_in_the_reply_the_hit_counter_decides(cached, cold):
    with fake_engine(engine="vllm", cached=cached, cached_in_usage=False) as engine:
        assert probe(engine).cold is cold


def test_decoding_is_forced_timed_and_repeated_warm(engine):
    engine.script(token_s=0.03)
    cell = probe(engine, gen_tokens=32, repeats=1)
    assert (cell.completion_tokens, cell.cold, cell.repeats[0].warm, cell.clean) == (32, True, True, True)
    assert [cell.decode_tps, cell.repeats[0].decode_tps] == pytest.approx([1 / 0.03] * 2, rel=0.25)


def test_the_default_grid_reaches_the_window_and_goes_to_history(engine, capsys):
    result = run(engine, capsys, "--depths", "0.1,0.9", "--config", "mine")
    assert [cell["tokens"] for cell in result["cells"][::2]] == [1000, 4000, 16000, 64000, 65471]
    [row] = load_records(paths.evidence() / "history.jsonl")
    assert (row["config"], len(row["cells"])) == ("mine", 10)


@pytest.mark.parametrize(("tokens", "message"), [("70000", "at most 65471"), ("10", "too small")])
def test_a_size_that_cannot_be_met_is_bad_input(engine, capsys, tokens, message):
    assert message in run(engine, capsys, "--tokens", tokens, code=2)["error"]


def test_hits_that_an_unclean_window_cannot_explain_are_no_pass(monkeypatch):
    monkeypatch.setattr(CleanWindow, "sent", lambda *_: None)  # so the request looks like another client's
    with fake_engine(engine="vllm", cached=900, cached_in_usage=False) as engine:
        cell = probe(engine)
    assert (cell.verdict, cell.cold, cell.clean) == ("inconclusive", None, False)
