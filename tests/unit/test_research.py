"""The loop in a scratch repository."""

import json
import sys
from pathlib import Path

import pytest

from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.scripts import score_experiment as scoring
from seatrial.scripts.run_agent import run_agent
from seatrial.scripts.score_experiment import Claim, score_experiment, stack_experiments, start_run
from seatrial.scripts.show_research import show_research
from seatrial.sweep import measure
from tests.support.research import FAST, KERNEL, commit, git, make_repository


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    make_repository(tmp_path, monkeypatch)


@pytest.fixture
def scripted(monkeypatch):
    """Timings from a list: the candidate's speed in each sweep."""
    speeds = []

    def worker(sweep, folder):
        times = {"reference": 100, "candidate": 100 / speeds.pop(0)}
        cells = [{"L": at, "kernel": name, "bytes": None, "error": 0} for at in sweep.lengths for name in times]
        samples = [[cell["L"], cell["kernel"], times[cell["kernel"]]] for cell in cells] * 3
        return {"copy_gb_s": 1, "skipped": {}, "versions": {"device": "scripted"}, "cells": cells, "samples": samples}

    monkeypatch.setattr(measure, "_run_worker", worker)
    speeds += [1, 1]
    start_run("t", "cpu")
    return speeds


def test_a_keep_must_hold_in_a_second_sweep(scripted):
    scripted += [1.2, 1.0]
    commit(FAST)
    row = score_experiment(Claim()).row
    assert (row.status, row.geomean) == ("discard", 1)


def test_parked_commits_are_tagged_never_the_best_and_can_be_stacked(scripted):
    base, text, parked = git("rev-parse", "HEAD"), KERNEL.read_text(), []
    for edited in (f"# first\n{text}", f"{text}# last\n", f"# rival\n{text}"):
        scripted.append(1.015)
        parked.append(commit(edited))
        result = score_experiment(Claim())
        assert (result.row.status, result.best) == ("parked", base)
        git("reset", "-q", "--hard", base)
    assert git("rev-parse", f"ar/parked/{parked[0][:7]}") == parked[0]
    with pytest.raises(BadInput, match="cannot be stacked"):
        stack_experiments(f"{parked[0]},{parked[2]}", Claim())
    assert (KERNEL.read_text(), git("status", "--porcelain", "research")) == (text, "")
    with pytest.raises(BadInput, match="not a parked commit"):
        stack_experiments(base, Claim())

    scripted += [1.03, 1.03]
    row = stack_experiments(f"ar/parked/{parked[0][:7]},{parked[1]}", Claim()).row
    assert (row.status, row.stacked, KERNEL.read_text()) == ("keep", parked[:2], f"# first\n{text}# last\n")
    assert show_research().gain == pytest.approx(0.03)


@pytest.mark.parametrize(
    ("name", "is_committed", "cause"),
    [
        ("research/cpu/attention.py", False, "uncommitted"),
        ("research/cpu/sweep.toml", False, "harness has changed"),
        ("research/cpu/cases.py", True, "harness has changed"),
        ("research/research.toml", True, "harness has changed"),
        ("research/cpu/tune.json", False, "harness has changed"),
        ("research/cpu/numpy.py", False, "harness has changed"),
    ],
)
def test_only_a_committed_kernel_on_the_same_harness_is_timed(scripted, name, is_committed, cause):
    with pytest.raises(BadInput, match="same as the best"):
        score_experiment(Claim())
    commit(FAST)
    with Path(name).open("a") as file:
        file.write("# changed\n")
    if is_committed:
        git("commit", "-qam", "More")
    with pytest.raises(BadInput, match=cause):
        score_experiment(Claim())
    assert len(show_research().rows) == 1


def test_a_baseline_that_a_second_sweep_does_not_repeat_is_refused(scripted, monkeypatch):
    monkeypatch.setattr("seatrial.ledger.MAX_REFERENCE_MOVE", -1)
    scripted += [1] * 4
    with pytest.raises(CouldNotRun, match="no two sweeps"):
        start_run("other", "cpu")


def test_a_failing_check_makes_no_baseline_and_no_branch(monkeypatch, small_copy):
    monkeypatch.setattr(measure, "MAX_SPREAD", 1000)
    with Path("research/research.toml").open("a") as file:
        file.write('check = ["python", "-c", "raise SystemExit(1)"]\n')
    sweep = Path("research/cpu/sweep.toml")
    sweep.write_text(sweep.read_text().replace("512, 1024, 2048, 4096", "64"))
    git("commit", "-qam", "Check")
    with pytest.raises(CheckFailed, match="results are wrong"):
        start_run("t", "cpu")
    assert git("branch", "--format=%(refname:short)") == "main"


def test_a_tag_is_used_once_and_the_agent_gets_the_boards_program(scripted):
    assert scoring.main(["--init", "--tag", "t", "--board", "cpu"]) == 2
    with pytest.raises(BadInput, match="No agent"):
        run_agent()
    run_agent(f"""{sys.executable} -c "import sys, json; json.dump(sys.argv, open('told', 'w'))" """)
    prompt = json.loads(Path("told").read_text())[1]
    assert "only: research/cpu/attention.py" in prompt and "# Make numpy decode attention faster" in prompt
