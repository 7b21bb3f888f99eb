"""The research loop with a real kernel and the wall timer."""

from pathlib import Path

from seatrial.scripts.render_report import render_report
from seatrial.scripts.score_experiment import Claim, score_experiment, start_run
from seatrial.sweep import measure
from tests.support.research import FAST, KERNEL, commit, git, make_repository


def test_a_real_kernel_through_baseline_keep_discard_and_crash(box, tmp_path, monkeypatch):
    make_repository(tmp_path, monkeypatch)
    # The changes are tenfold, so a busy machine must not make them `noisy`.
    monkeypatch.setattr("seatrial.ledger.MAX_REFERENCE_MOVE", 1000)
    monkeypatch.setattr(measure, "MAX_SPREAD", 1000)
    slow = KERNEL.read_text()
    assert start_run("real", "cpu").row.status == "baseline"
    assert git("branch", "--show-current") == "ar/real"

    best = commit(FAST)
    kept = score_experiment(Claim("<b>Share K</b>", "a model", ["a paper"])).row
    assert (kept.status, kept.commit, len(kept.sweeps)) == ("keep", best, 2)
    for text, status, reason in [
        (slow, "discard", "overall"),
        (FAST.replace("** 0.5", "** 0.4"), "discard", "away from the reference's"),
        (FAST.replace("import numpy as np", ""), "crash", "NameError"),
    ]:
        commit(text)
        result = score_experiment(Claim())
        assert (result.row.status, result.exit_status(), result.best) == (status, 1, best)
        assert reason in result.row.reason
        git("reset", "-q", "--hard", best)
    git("clean", "-qfdx", "research")

    shown = box.run("research.export")
    assert [row["status"] for row in shown["rows"]] == ["baseline", "keep", "discard", "discard", "crash"]
    assert [shown["rows"][1][key] for key in ("author", "sources")] == ["a model", ["a paper"]]
    assert "+    scores = q.reshape" in Path("research/runs/real/best.patch").read_text()
    for page in (Path("research/runs/real/progress.html"), render_report().page):
        assert "&lt;b&gt;Share K" in page.read_text() and "<polyline" in page.read_text()
