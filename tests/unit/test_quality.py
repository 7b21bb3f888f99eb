"""`quality`: its intervals, its rule, and the command on scripted engines."""

import json
from math import comb
from pathlib import Path

import pytest

from seatrial.client.messages import READ_FILE
from seatrial.quality.answers import ScoredReply, compare, least_questions, score_finding
from seatrial.quality.intervals import difference_interval, score_interval
from seatrial.scripts import quality_bench
from seatrial.scripts.render_report import render_report
from tests.support.servers import fake_engine, gateway

RIGHT, WRONG = ScoredReply("a", True, "a"), ScoredReply("b", False, "b")


def compared(both=0, better=0, worse=0, neither=0, margin=0.05, extra=()):
    pairs = [(RIGHT, RIGHT)] * both + [(RIGHT, WRONG)] * better + [(WRONG, RIGHT)] * worse + [(WRONG, WRONG)] * neither
    return compare(*zip(*pairs, *extra, strict=True), ("q4", "q8"), margin)


def test_a_scores_interval_is_clopper_and_pearsons():
    assert score_interval(24, 40) == pytest.approx((0.4333, 0.7514), abs=1e-4)
    assert score_interval(0, 10) == pytest.approx((0, 1 - 0.025**0.1))
    assert score_interval(10, 10) == pytest.approx((0.025**0.1, 1))


def test_each_end_of_a_differences_interval_misses_at_most_once_in_forty():
    asked = 15
    outcomes = {(b, w): difference_interval(b, w, asked) for b in range(asked + 1) for w in range(asked + 1 - b)}
    misses = []
    for up, down in ((a / 37, b / 37) for a in range(38) for b in range(38 - a)):
        same = max(1 - up - down, 0)
        misses.append(
            sum(
                comb(asked, b) * comb(asked - b, w) * up**b * down**w * same ** (asked - b - w)
                for (b, w), (low, _) in outcomes.items()
                if low > up - down
            )
        )
    assert 0.022 < max(misses) <= 0.0251  # and so it is no wider than it must be
    assert all(outcomes[w, b][1] == -low for (b, w), (low, _) in outcomes.items())


def test_a_few_equal_answers_do_not_show_that_two_lanes_are_equal():
    few, least = compared(both=40), least_questions(0.05)
    assert (few.verdict, few.changed) == ("inconclusive", 0)
    assert least - 40 <= few.more_questions <= least - 36
    assert (
        few.sentence
        == f"It would take about {few.more_questions} more questions to tell whether q4 is within 5 points of q8."
    )
    assert [compared(both=count).verdict for count in (least - 1, least)] == ["inconclusive", "pass"]


@pytest.mark.parametrize(
    ("counts", "verdict", "sentence"),
    [
        ({"both": 300, "better": 30, "worse": 70}, "fail", "q4 is worse than q8, by 10.0 points."),
        ({"both": 380, "better": 10, "worse": 10}, "pass", "q4 is no worse than q8, within a margin of 5 points."),
        ({"both": 20, "better": 20}, "pass", "It is better than q8."),
        ({"both": 980, "worse": 20}, "pass", "It is a little worse than q8."),
        ({"neither": 400}, "inconclusive", "q8 gets too few right"),
        ({"neither": 380, "better": 20}, "pass", "It is better than q8."),
        ({"both": 5, "better": 100, "worse": 100, "margin": 0.001}, "inconclusive", "more than 10,000 questions"),
        (
            {"both": 400, "extra": [(ScoredReply("", False, error="cut"), RIGHT)]},
            "inconclusive",
            "requests failed, first cut",
        ),
        (
            {"both": 400, "extra": [(RIGHT, ScoredReply("", False, error="cut"))]},
            "inconclusive",
            "requests failed, first cut",
        ),
    ],
)
def test_the_comparison_ends_in_one_sentence(counts, verdict, sentence):
    result = compared(**counts)
    assert result.verdict == verdict
    assert sentence in result.sentence


def test_two_different_wrong_answers_have_changed_and_two_wordings_of_the_right_one_have_not():
    extra = [(WRONG, ScoredReply("c", False, "c")), (RIGHT, ScoredReply("It is a", True, "it is a"))]
    assert compared(neither=1, worse=1, extra=extra).changed == 2


def test_a_minimum_score_is_met_exactly_and_never_with_a_failed_request():
    assert [score_finding([RIGHT] * n + [WRONG] * (10 - n), 0.7).verdict for n in (6, 7)] == ["fail", "pass"]
    assert score_finding([RIGHT] * 9 + [ScoredReply("", False, error="cut")], 0.5).verdict == "fail"


@pytest.fixture(scope="module")
def two_lanes():
    with (
        fake_engine("q8") as q8,
        fake_engine("q4") as q4,
        gateway({"q8": {"url": q8.url}, "q4": {"url": q4.url}}) as front,
    ):
        yield front.url, q8, q4


def questions(count=40, prompt="Is item {} red or blue?"):
    rows = [{"prompt": prompt.format(number), "expect": "red"} for number in range(count)]
    Path("q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "--questions=q.jsonl"


def quality(capsys, *flags, code=0):
    assert quality_bench.main([*flags, "--json"]) == code
    return json.loads(capsys.readouterr().out)


def test_one_lane_gets_a_score_and_each_reply(engine, capsys):
    engine.script(replies={"item 3 ": "blue", "item": "Red."}, thinking=2)
    result = quality(capsys, questions(4), "--url", engine.url, "--concurrency=3")
    assert (result["score"], [row["reply"] for row in result["rows"]]) == (0.75, ["Red.", "Red.", "Red.", "blue"])
    assert result["interval"]["low"] < 0.2 < 0.99 < result["interval"]["high"]
    assert "WRONG  chat: 'blue'" in Path(result["transcript"]).read_text()
    assert quality(capsys, questions(4), "--url", engine.url, "--min-score=0.8", code=1)["verdict"] == "fail"


def test_two_lanes_are_compared_row_by_row_and_the_report_shows_what_changed(two_lanes, capsys):
    url, q8, q4 = two_lanes
    q8.script(replies={"item 0 ": "blue", "item": "red"})
    q4.script(replies={"item 1": "<b>blue</b>", "item": "red"})
    result = quality(capsys, questions(), "--url", url, "--against=q8", code=1)
    assert (result["model"], result["changed"], result["worse"], result["better"]) == ("q4", 12, 11, 1)
    assert result["difference"]["low"] < result["difference"]["mean"] == -0.25 < result["difference"]["high"] < 0
    assert quality_bench.main([questions(), "--url", url, "--model=q4", "--against=q8"]) == 1
    text = capsys.readouterr().out
    assert text.endswith("fail: q4 is worse than q8, by 25.0 points.\n")
    assert ("Is item 19 " in text, "Is item 0 " in text) == (True, False)
    page = render_report().page.read_text()
    assert "12 answers differ" in page
    assert "&lt;b&gt;blue" in page
    assert quality(capsys, questions(), "--url", url, "--model=q8", "--against=q4")["difference"]["mean"] == 0.25
    assert quality(capsys, questions(), "--url", q8.url, "--against-url", q4.url)["against"] == "q4"
    assert "is scored" in quality(capsys, questions(), "--url", url, "--model=q8", "--against=q8", code=2)["error"]


def test_a_rows_system_turn_and_tools_are_sent_and_a_call_is_scored(engine, capsys):
    row = {"system": "Be brief.", "prompt": "Read a.txt", "tools": [READ_FILE], "expect": r"read_file\(.*a\.txt"}
    Path("q.jsonl").write_text(json.dumps(row | {"match": "regex"}))
    engine.script(keeps_bodies=True)
    assert quality(capsys, "--questions=q.jsonl", "--url", engine.url)["score"] == 1
    assert [turn["role"] for turn in engine.seen()["bodies"][-1]["messages"]] == ["system", "user"]


def test_a_server_that_fails_every_request_gets_no_score(engine, capsys):
    engine.script(fault="http_500")
    before = len(engine.seen()["received"])
    assert "stopped answering" in quality(capsys, questions(), "--url", engine.url, code=3)["error"]
    assert len(engine.seen()["received"]) - before == 10
