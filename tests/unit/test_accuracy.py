import json
import random
import shutil
from pathlib import Path

import pytest

from seatrial.base import paths
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.probes.accuracy import keep_newest, load_results, paired_check, read_database
from seatrial.probes.accuracy_tool import require_tool
from seatrial.probes.target import Target
from seatrial.scripts.accuracy_bench import accuracy_bench, import_database, main
from tests.support import fake_tool
from tests.support.fake_tool import DATABASE, edit_scores

TIMEOUTS = DATABASE.with_name("tool-eval-timeouts.sqlite")


def test_a_real_run_is_summarized():
    (suite,) = read_database(DATABASE)
    assert (suite.suite, suite.trials, suite.score, suite.excluded) == ("tool_eval", 2, 13, {})
    assert suite.categories["Restraint & Refusal"] == 67
    assert [name for name, score in suite.scenarios.items() if score] == ["TC-10", "TC-12"]
    assert len(suite.scenarios) == 15
    assert suite.finding().verdict == "pass"


def test_a_real_run_of_timeouts_has_no_score():
    (suite,) = read_database(TIMEOUTS)
    assert (suite.score, suite.scenarios) == (None, {})
    assert suite.excluded == {name: ["timeout"] for name in ("TC-01", "TC-02", "TC-10", "TC-11")}
    assert import_database(TIMEOUTS).exit_code == 3


def test_trials_are_averaged_and_an_excluded_one_is_no_zero():
    def second_trial(trial, scores):
        if trial:
            scores["scenario_results"][0]["points"] = 1
            scores["scenario_results"][9] |= {"points": 0, "failure_kind": "server_error"}
            scores |= {"excluded_scenarios": ["TC-10"], "final_score": 11}

    edit_scores(copy := Path(shutil.copy(DATABASE, "a run #1?.sqlite")), second_trial)
    (suite,) = read_database(copy)
    assert (suite.score, suite.scenarios["TC-01"], suite.scenarios["TC-10"]) == (12, 25, 100)
    assert suite.excluded == {"TC-10": ["server_error"]}


def test_the_newest_sound_result_of_each_config_is_kept(tmp_path):
    (real,), (spoiled,), path = read_database(DATABASE), read_database(TIMEOUTS), tmp_path / "accuracy.json"
    for suite, config, date in [(real, "a", "2"), (real, "a", "1"), (spoiled, "a", "3"), (real, "b", "1")]:
        keep_newest(path, [suite.model_copy(update={"config": config, "date": date})])
    assert [(each.config, each.date) for each in load_results(path)] == [("a", "2"), ("b", "1")]


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    (path := tmp_path / "accuracy.json").write_text("{")
    with pytest.raises(BadInput, match="damaged"):
        keep_newest(path, read_database(DATABASE))
    assert path.read_text() == "{"
    with pytest.raises(BadInput, match="not a database"):
        read_database(path)


def test_the_tool_gets_the_url_and_the_key_stays_out_of_argv(engine, tmp_path, monkeypatch):
    fake_tool.install(tmp_path / "bin", monkeypatch)
    monkeypatch.setenv("SEATRIAL_API_KEY", "a-long-secret")
    result = accuracy_bench(Target.at(engine.url), ["--short"], "mine")
    argv, key = json.loads(next(paths.home().rglob("argv.json")).read_text())
    assert argv[argv.index("--base-url") + 1] == f"{engine.url}/v1"
    assert key == "a-long-secret"
    assert key not in f"{argv} {result.transcript.read_text()}"
    assert [(each.config, each.score) for each in load_results(paths.evidence() / "accuracy.json")] == [("mine", 13)]


@pytest.mark.parametrize("flag", ["--base-url=http://127.0.0.1:9", "--base", "--api-key", "--model"])
def test_the_flags_that_aim_the_tool_are_refused(flag):
    with pytest.raises(BadInput, match="by Seatrial"):
        require_tool([flag])


def test_a_missing_tool_comes_with_its_remedy(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(CouldNotRun, match="pipx install"):
        require_tool([])
    assert main(["--import", "nowhere.sqlite"]) == 2


def scores(count, share, seed):
    chance = random.Random(seed)
    return {f"TC-{i}": 100 * (chance.random() < share) for i in range(count)}


def test_the_paired_gate():
    same = scores(70, 0.8, 0)
    assert paired_check(same, same, 0.05).verdict == "pass"
    assert paired_check(same, dict.fromkeys(same, 0), 0.05).verdict == "fail"
    few = scores(5, 0.8, 0)
    assert paired_check(few, few, 0.05).verdict == "inconclusive"
    assert "only 5 of 70" in paired_check(same, few, 0.05).detail


@pytest.mark.parametrize("count", [15, 70])
def test_an_arm_that_loses_the_whole_margin_seldom_passes(count):
    perfect = scores(count, 1, 0)
    passes = [paired_check(perfect, scores(count, 0.9, seed), 0.1).verdict == "pass" for seed in range(1000)]
    assert sum(passes) <= 80
