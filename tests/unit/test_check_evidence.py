import json
import sys
from pathlib import Path

import pytest

from seatrial.base import paths
from seatrial.base.verdict import Check
from seatrial.base.waivers import Waiver
from seatrial.evidence.writer import Evidence
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.scripts.check_evidence import check_evidence

SHAPE = Path("shapes/mine.toml")


@pytest.fixture(autouse=True)
def shape(own_home):
    SHAPE.parent.mkdir()
    SHAPE.write_text(paths.packaged("shapes/cpu-small.toml").read_text() + "# mine\n")
    SHAPE.write_text(SHAPE.read_text().replace("2048", "4096"))


def run(verdict="pass", waivers=()):
    evidence = Evidence("rollout", "mine", render_release(load_shape(SHAPE)), waivers)
    evidence.add_check(Check("chat.health", "pass", "ready"))
    evidence.add_check(Check("chat.tool_call", verdict, "as it went\nverdict    pass"))
    return evidence.finish("Done.")


def state(name="mine"):
    return check_evidence().shapes[name].state


def test_a_pass_validates_that_exact_shape_until_it_is_edited():
    run("fail")
    assert state() == "unvalidated"
    run()
    assert [state(name) for name in ("mine", "mine:q8", "mine:q4", "orin-associate")] == ["validated"] * 2 + [
        "unvalidated"
    ] * 2
    assert check_evidence(require=["mine"]).verdict == "pass"
    SHAPE.write_text(SHAPE.read_text().replace("parallel = 2", "parallel = 3"))
    assert state() == "unvalidated"
    assert check_evidence(require=["mine"]).verdict == "fail"


def test_a_clock_that_was_set_back_hides_no_failure(monkeypatch):
    run()
    for year, verdict, is_named in ((2020, "fail", True), (2019, "inconclusive", True), (2018, "pass", False)):
        monkeypatch.setattr(
            sys.modules[Evidence.__module__], "utc_now", lambda year=year: f"{year}-01-01T00:00:00.000Z"
        )
        run(verdict)
        assert ("2020-01-01-rollout-mine.json failed since" in check_evidence().text()) is is_named
    assert check_evidence().problems == []


def test_a_failure_after_the_pass_is_named():
    run()
    assert "failed since" not in check_evidence().text()
    later = run("fail")
    assert f"but {later.record.name} failed since" in check_evidence().text()


def test_a_pass_by_waiver_and_an_unfinished_run_validate_nothing():
    Evidence("rollout", "mine", render_release(load_shape(SHAPE))).add_check(Check("chat.health", "pass", "ready"))
    assert (state(), len(check_evidence().unfinished), check_evidence().verdict) == ("unvalidated", 1, "pass")
    run("fail", [Waiver("chat.tool_call", "known", "ops")])
    assert state() == "waived"


def passed(record):
    return record | {"verdict": "pass", "checks": [check | {"verdict": "pass"} for check in record["checks"]]}


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda record: record | {"verdict": "pass"}, "its checks give fail"),
        (passed, "disagrees with its transcript"),
        (lambda record: record | {"verdict": "pass", "checks": record["checks"][:1]}, "disagrees with its transcript"),
        (lambda record: record | {"shape_hash": "0" * 12}, "disagrees with its transcript"),
        (
            lambda record: (
                record | {"verdict": "pass", "checks": [record["checks"][0], record["checks"][1] | {"waived": True}]}
            ),
            "without a waiver",
        ),
        (lambda record: record | {"outcome": "All is well."}, "disagrees with its transcript"),
        (lambda record: record | {"verdict": None}, "its transcript has one"),
        (lambda record: {"version": 1, "verdict": None}, "not a record"),
        (lambda record: [], "not a record"),
    ],
)
def test_an_edited_record_fails(edit, problem):
    path = run("fail").record
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))
    audit = check_evidence()
    assert (audit.verdict, audit.shapes["mine"].state) == ("fail", "unvalidated")
    assert problem in audit.problems[0]


def test_a_changed_or_lost_transcript_fails_and_so_does_a_lost_record():
    first, second, third = run(), run(), run()
    first.transcript.write_text(first.transcript.read_text().replace("ready", "fine"))
    second.transcript.unlink()
    third.record.unlink()
    audit = check_evidence()
    causes = {problem.partition(": ")[2] for problem in audit.problems}
    assert causes == {"its transcript was changed.", "its transcript is missing.", "No such file or directory."}
    assert audit.shapes["mine"].state == "unvalidated"
