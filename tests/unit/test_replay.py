"""`load --replay` and `--find-capacity`."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from seatrial.base.errors import BadInput
from seatrial.base.verdict import Finding
from seatrial.probes.capacity import CapacitySearch
from seatrial.probes.replay_file import read_replay
from seatrial.scripts import load_bench
from seatrial.scripts.render_report import render_report

SYSTEM = {"role": "system", "content": "rule " * 100}


def written(rows):
    Path("r.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path("r.jsonl")


def body(text="Hi", **keys):
    return {"model": "gpt-4o", "messages": [SYSTEM, {"role": "user", "content": text}], "max_tokens": 5, **keys}


def load(engine, capsys, *flags, code=0):
    engine.script(keeps_bodies=True)
    assert load_bench.main(["--url", engine.url, "--no-wait", "--json", *map(str, flags)]) == code
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("key", "times"),
    [
        ("arrival_s", [3, 4.5, 5]),
        ("Arrival_MS", [0, 1500, 2000]),
        ("at", ["0", "1.5", "2"]),
        ("timestamp", [0, 1500, 2000]),
        ("timestamp", [0, 1.5, 2]),
        ("timestamp", [1_767_000_000, 1_767_000_001.5, 1_767_000_002]),
        ("time", [1_767_000_000_000, 1_767_000_001_500, 1_767_000_002_000]),
        ("timestamp", ["2026-01-31T09:30:00Z", "2026-01-31 10:30:01.5+01:00", "2026-01-31T09:30:02"]),
    ],
)
def test_arrival_times_as_logs_have_them(key, times):
    rows = [{"body": body(str(number)), key: time} for number, time in enumerate(times)]
    file = read_replay(written(rows[::-1]))
    assert file.arrivals_s == [0, 1.5, 2]
    assert file.requests == [body(text) for text in "012"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "no requests"),
        ([body(), {"input": "a"}], "line 2: a request needs `messages`"),
        ([body(at=1), body()], "line 2: only some requests have an arrival time"),
        ([body(at="noon")], "line 1: at: 'noon' is not a time"),
        ([body(at=-1)], "line 1: at: -1 is not a time"),
        ([body(timestamp=0), body(timestamp=2)], "seconds or milliseconds"),
        ([body(at=0), body(at=10**7)], "7 days"),
        ([body(), {"input_length": 1, "output_length": 1}], "line 2: the file has both"),
        ([{"input_length": "9", "output_length": 1}], "counts of tokens"),
        ([{"input_length": 9, "output_length": 1, "hash_ids": [1, 2, 3]}], "3 hash_ids do not suit 9 tokens"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(rows, cause):
    with pytest.raises(BadInput, match=cause):
        read_replay(written(rows))


def test_a_logs_own_fields_are_not_taken_for_an_arrival_or_sent():
    rows = [{"time": 0.8, "timestamp": f"2026-01-31T09:3{minute}:00", "response": "x", **body()} for minute in (0, 5)]
    assert (read_replay(written(rows)).arrivals_s, read_replay(written(rows)).requests) == ([0, 300], [body()] * 2)
    assert read_replay(written([{"body": body(arrival_s=second)} for second in (1, 3)])).arrivals_s == [0, 2]


def test_requests_are_sent_as_they_are_and_at_their_times(engine, capsys):
    rows = [body(f"Question {os.urandom(4).hex()}", temperature=0.7, at=number / 10) for number in range(4)]
    engine.script(shares_prefixes=True)
    (cell,) = load(engine, capsys, "--replay", written(rows))["cells"]
    sent = engine.seen()["bodies"][-4:]
    assert [(each["model"], each["messages"], each["temperature"], "at" in each) for each in sent] == [
        ("chat", row["messages"], 0.7, False) for row in rows
    ]
    assert (cell["ok"], cell["clean"], cell["cold"], cell["concurrency"]) == (4, True, True, None)
    assert cell["wall_s"] >= 0.3
    assert cell["cache_hit_rate"] == pytest.approx(3 * 101 / (4 * 109), abs=0.001)


def test_one_pass_gains_nothing_from_another_and_a_run_that_does_says_so(engine, capsys):
    engine.script(shares_prefixes=True)
    path = written([body(f"Question {number}") for number in range(4)])
    first, again = (load(engine, capsys, "--replay", path) for _ in range(2))
    assert ("--fresh" in again["checks"][0]["detail"]) == (engine.dialect == "llamacpp")
    cells = load(engine, capsys, "--replay", path, "--rates=50,51")["cells"]
    cells += load(engine, capsys, "--replay", path, "--fresh")["cells"]
    assert [cell["cache_hit_rate"] for cell in cells] == pytest.approx(
        [first["cells"][0]["cache_hit_rate"]] * 3, abs=0.02
    )


def test_a_trace_gets_its_lengths_and_its_shared_blocks(engine, capsys):
    engine.script(shares_prefixes=True)
    shapes = [(1100, [1, 2, 3]), (1300, [1, 2, 4]), (600, [5, 6]), (70_000, list(range(137))), (520, [1, 7])]
    rows = [{"timestamp": 0, "input_length": n, "output_length": 9, "hash_ids": ids} for n, ids in shapes]
    result = load(engine, capsys, "--replay", written(rows), "--concurrency=1")
    (cell,) = result["cells"]
    assert (cell["ok"], cell["total_prompt_tokens"], cell["total_output_tokens"]) == (4, 3520, 36)
    assert cell["cache_hit_rate"] == pytest.approx((1024 + 512) / 3520, abs=0.002)
    assert "1 more do not fit the window" in Path(result["transcript"]).read_text()


def test_a_replayed_request_that_fails_fails_the_run(engine, capsys):
    result = load(engine, capsys, "--replay", written([body(), body("word " * 70_000)]), code=1)
    assert "1 of 2 requests failed" in result["checks"][0]["detail"]


def search(is_met, max_users=256, verdict=lambda users: "pass"):
    def measure(users):
        finding = Finding(verdict(users), "busy")
        return SimpleNamespace(concurrency=users, failed=0, slo_attainment=0.9 * is_met(users), finding=lambda: finding)

    found = CapacitySearch(measure, max_users)
    return found.run(), found.capacity, [cell.concurrency for cell in found.cells]


@pytest.mark.parametrize("capacity", [1, 2, 3, 11, 16, 255])
def test_the_search_ends_at_the_most_users_that_meet_the_target(capacity):
    finding, found, tried = search(lambda users: users <= capacity)
    assert (finding.verdict, found, tried.count(capacity), capacity + 1 in tried) == ("pass", capacity, 2, True)
    assert f"max_active = {capacity} " in finding.detail
    assert len(tried) <= 17


def test_a_capacity_is_never_guessed():
    assert search(lambda users: False)[0].verdict == "fail"
    finding, found, _ = search(lambda users: True, max_users=5)
    assert (found, "at least 5" in finding.detail, "max_active" in finding.detail) == (5, True, False)
    finding, found, _ = search(lambda users: True, verdict=lambda users: "inconclusive" if users > 2 else "pass")
    assert (finding.verdict, found) == ("inconclusive", None)
    luck = iter([True, False])
    assert search(lambda users: users < 4 or (users == 4 and next(luck)))[1] == 3


def test_capacity_of_a_server_with_three_slots(engine, capsys):
    engine.script(slots=3, ttft_s=0.001)
    flags = ["--find-capacity", "--prompt-tokens=64", "--gen-tokens=4"]
    assert "needs a latency target" in load(engine, capsys, *flags, code=2)["error"]
    engine.script(token_s=0.005)
    result = load(engine, capsys, *flags, "--slo-ttft-ms=5000")
    assert (result["capacity"], "max_active = 3" in result["outcome"]) == (3, True)
    assert "requests within the target by users at once" in render_report().page.read_text()
