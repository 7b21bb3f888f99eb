import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.verdict import Check
from seatrial.evidence.writer import Evidence
from seatrial.report.charts import Axis, Chart, Dot, Series, thinned
from seatrial.report.figures import rewritten
from seatrial.scripts.render_report import main, render_report

HOSTILE = "\"'><script>alert(1)</script><img src=//x> {{ 7 * 7 }} | [a](b)"
DOC = "# Mine\n\n<!-- figures: bench speed -->\nold\n<!-- /figures -->\n\nAfter.\n"


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render_report().page.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def run(kind="rollout", name="mine", detail="ready", verdict="pass"):
    evidence = Evidence(kind, name)
    with evidence.step(f"boot {detail}"):
        evidence.add_check(Check("chat.health", verdict, detail))
    evidence.record["samples"] = {"started": evidence.record["started"], "timeline": [(0, 900, 50, 1), (9, 700, 80, 1)]}
    return evidence.finish(detail)


def history(*rows):
    paths.evidence().mkdir(exist_ok=True)
    (paths.evidence() / "history.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_an_empty_folder_gives_a_page():
    assert "orin-associate unvalidated" in Page().text


def test_text_from_models_and_shapes_stays_text_and_nothing_is_fetched():
    run(name=HOSTILE, detail=HOSTILE)
    needle = {"workload": {"probe": "needle"}, "tokens": 1000, "depth": 0.5, "verdict": HOSTILE, "detail": HOSTILE}
    load = {
        "workload": {"probe": "load", "concurrency": 1, "gen_tokens": HOSTILE},
        "output_tps": 9,
        "e2e_ms": {"p50": 9},
    }
    history({"model": HOSTILE, "cells": [needle, load]})
    page = Page()
    assert page.text.count(HOSTILE) >= 6
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all(attrs["href"].startswith("#") for _, attrs in page.tags if "href" in attrs)


def test_a_run_shows_its_memory_and_temperature():
    run()
    assert [attrs["points"] for tag, attrs in Page().tags if tag == "polyline"] == ["0,0 90,100", "0,100 90,0"]


def test_what_cannot_be_trusted_is_named_and_left_out():
    forged = run(detail="forged", verdict="fail")
    forged.record.write_text(forged.record.read_text().replace('"fail"', '"pass"'))
    Evidence("rollout", "killed")
    history({"cells": {"old": 1}}, {"cells": [3, {"workload": {"probe": "needle"}, "tokens": "many"}]}, [])
    (paths.evidence() / "accuracy.json").write_text("{")
    text = Page().text
    for told in (
        "disagrees with its transcript",
        "line 3 is not a JSON object",
        "accuracy.json: damaged",
        "unfinished",
    ):
        assert told in text
    assert "forged" not in text


def test_the_docs_tables_follow_the_newest_record():
    Path("docs").mkdir()
    (doc := Path("docs/speed.md")).write_text(DOC)
    run("bench", "speed", "1 s")
    assert (main(["--check"]), doc.read_text()) == (1, DOC)
    assert (main([]), main(["--check"])) == (0, 0)
    assert re.fullmatch(r"(?s)# Mine\n\n<!--.*\| chat.health \| 1 s \|.*-->\n\nAfter.\n", doc.read_text())
    run("bench", "speed", HOSTILE, "fail")
    assert (main(["--check"]), main([])) == (1, 0)
    assert r"\<img src=//x> {{ 7 \* 7 }} \| \[a](b). MISSED" in doc.read_text()
    doc.write_text(DOC.replace("<!-- /figures -->", ""))
    with pytest.raises(BadInput, match="has no <!-- /figures -->"):
        render_report()


@given(st.lists(st.integers(-(10**9), 10**9).map(lambda each: each / 1000), min_size=1))
def test_an_axis_holds_its_values_with_few_ticks(values):
    axis = Axis.around(values)
    assert axis.low - 1e-6 <= min(values) <= max(values) <= axis.high + 1e-6
    assert 2 <= len(axis.ticks) <= 7


def test_thinning_keeps_the_worst_point():
    points = [(at, 5 if at == 333 else 100) for at in range(512)]
    assert (333, 5) in thinned(points, 160, min)


def test_a_run_without_figures_and_an_example_in_a_fence_change_no_table():
    check = {"name": "speed", "detail": "fast", "verdict": "pass", "figures": {}}
    whole = {"kind": "bench", "shape": "speed", "started": "1", "verdict": "pass", "checks": [check]}
    text = rewritten(f"```\n{DOC}```\n{DOC}", [whole, whole | {"started": "2", "checks": []}], "doc")
    assert (text.count("old"), text.count("| speed | fast |")) == (1, 1)


def test_a_label_moves_aside_or_is_left_out_where_it_would_cover_another():
    axis = Axis(0, 100, 25, str)
    dots = [Dot(50, 50, "below"), Dot(50, 62, "above"), Dot(10, 10), *[Dot(90, 90, str(n)) for n in range(5)]]
    labels = Chart("y", "x", axis, axis, [Series("", [], dots)]).labels(100)
    assert [(dot.label, dx, dy) for dot, dx, dy in labels[:2]] == [("below", 0, 13), ("above", 0, -13)]
    assert [dot.label for dot, *_ in labels[2:]] == ["0", "1", "2", "3"]
