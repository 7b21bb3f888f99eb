"""`invoke tune` on scripted engines, whose speeds differ by far more than this machine's noise."""

import json
import signal
import time
from pathlib import Path

import pytest

from seatrial.box.state import load_state
from seatrial.scripts.check_evidence import check_evidence
from tests.support.box import compose_as_a_drill, failed, steps
from tests.support.servers import wait_until

SLOW, FAST = {"token_s": 0.009}, {"token_s": 0.002}
AB = {"gen_tokens": 16, "concurrency": 1, "depth_tokens": 300}


def shape(box, scripts, ab=None, space=None, lane=SLOW, **tune):
    space = {"env.FAKE": [json.dumps(script) for script in scripts], **(space or {})}
    return box.shape({"chat": box.fake_lane(lane)}, ab=AB | (ab or {}), tune={"lane": "chat", "space": space, **tune})


def states(result):
    return {trial["settings"]["env.FAKE"]: trial["state"] for trial in result["trials"]}


def assert_serves(box, release):
    assert (box.status()["release"], box.ask()) == (release, "Paris.")


@compose_as_a_drill
def test_the_best_trial_that_passes_wins_a_fresh_ab_and_is_written_into_the_shape(either_box):
    box, wrong, dead = either_box, {"token_s": 0.001, "replies": {"France": "Lyon"}}, {"die_in_boot": "Error: no"}
    slowest = {"token_s": 0.025}
    path = shape(box, [SLOW, FAST, wrong, dead, slowest])
    path.write_text(f"# my box\n{path.read_text()}")
    box.run("rollout", "--shape", path)
    result = box.run("tune", "--adopt")

    expected = [(SLOW, "passed"), (FAST, "passed"), (wrong, "failed"), (dead, "failed"), (slowest, "cut short")]
    assert states(result) == {json.dumps(script): state for script, state in expected}
    assert (result["decision"], result["best"]) == ("adopt", {"env.FAKE": json.dumps(FAST)})
    taken, cut = steps(result), next(trial["number"] for trial in result["trials"] if trial["state"] == "cut short")
    assert [step for step in taken if step.endswith(f"trial-{cut}")] == [f"round 1 of trial-{cut}"]
    assert {"accept chat-tuned", "round 4 of chat-tuned", "round 4 of chat"} < set(taken)
    assert path.read_text().startswith("# my box\n")
    assert box.run("plan", "--shape", path, "--check")["live"] == result["adoption"]["release"]
    assert not list(box.folder.glob("home/tune/*"))
    assert check_evidence().problems == []
    assert "median latency, s by output tokens/s" in Path(box.run("report")["page"]).read_text()


def test_settings_that_cannot_fit_or_clash_are_ruled_out_with_no_boot(box):
    space = {"memory.resident_gib": [10**6], "context": [512, 1024]}
    path = shape(box, [FAST], space=space)
    box.run("rollout", "--shape", path)
    before, result = box.pids(), box.run("tune")
    assert [(trial["state"], trial["reason"][:7]) for trial in result["trials"]] == [("ruled out", "budget:")] * 2
    assert (result["decision"], result["best"], box.pids()) == ("keep", None, before)


@pytest.mark.drill
def test_a_lane_that_fails_its_own_checks_is_not_tuned(box):
    result = box.run("tune", "--shape", shape(box, [FAST], lane={"answer": "Lyon"}), code=1)
    assert (result["decision"], list(failed(result)), box.status()["drift"]) == ("inconclusive", ["incumbent"], [])


@pytest.mark.drill
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_cut_short_resumes_without_repeating_a_trial(box, number):
    old = box.run("rollout", "--shape", shape(box, [FAST, {"token_s": 0.007}]))["release"]
    driver = box.start("tune")
    wait_until(lambda: (run := load_state().run) and run.step == "round 1 of trial-2", 120)
    driver.send_signal(number)
    driver.communicate()
    if number == signal.SIGINT:
        assert driver.returncode == 130
        assert_serves(box, old)
    assert "transcript" in box.run("tune", "--detach")
    assert "adopt chat-tuned" in box.text("follow")
    rounds = [step for step in steps({"record": load_state().last_record}) if step.startswith("round")]
    assert (rounds[0], "round 1 of trial-1" in rounds) == ("round 1 of trial-2", False)
    assert_serves(box, old)


@pytest.mark.drill
def test_a_trial_that_the_run_does_not_survive_twice_is_given_up(box):
    old = box.run("rollout", "--shape", shape(box, [FAST]))["release"]
    for _ in range(2):
        earlier, driver = load_state().last_record, box.start("tune")
        wait_until(lambda earlier=earlier: load_state().last_record != earlier, 120)
        wait_until(lambda: (run := load_state().run) and run.step == "round 1 of trial-1", 120)
        driver.kill()
        driver.communicate()
    result = box.run("tune")
    assert (result["decision"], result["trials"][0]["reason"][:12]) == ("keep", "the run died")
    assert_serves(box, old)


@pytest.mark.drill
def test_a_trial_that_hangs_is_ended_in_time_for_the_ab_and_the_restore(box):
    hangs = [{"ttft_s": 3600 + number} for number in range(2)]
    old = box.run("rollout", "--shape", shape(box, hangs, max_hours=40 / 3600))["release"]
    began, result = time.monotonic(), box.run("tune", code=3)
    assert time.monotonic() - began < 600
    assert ("The time ran out" in result["outcome"], result["decision"]) == (True, "inconclusive")
    assert_serves(box, old)


@pytest.mark.drill
def test_raised_limits_go_on_with_the_search_and_keep_the_rounds_of_the_ab(box):
    scripts = [SLOW, FAST, {"token_s": 0.003}, {"token_s": 0.004}]
    driver = box.start("tune", "--shape", shape(box, scripts, max_trials=2))
    wait_until(lambda: (run := load_state().run) and run.step == "round 2 of chat-tuned", 120)
    driver.send_signal(signal.SIGINT)
    driver.communicate()
    driver = box.start("tune", "--shape", shape(box, scripts, max_trials=2, max_hours=5))
    step = wait_until(lambda: (run := load_state().run) and run.step.startswith("round") and run.step, 120)
    driver.send_signal(signal.SIGINT)
    driver.communicate()
    assert step.startswith("round 2")
    assert len(box.run("tune", "--shape", shape(box, scripts, max_trials=4))["trials"]) == 4


@pytest.mark.drill
def test_questions_that_no_trial_could_pass_end_the_run_before_any_trial(box):
    for count, code, cause in ((5, 2, "no trial could pass"), (80, 3, "too few right")):
        (box.folder / "q.csv").write_text("prompt,expect\n" + "".join(f"Item {n}?,red\n" for n in range(count)))
        path = shape(box, [FAST], {"questions": "q.csv", "max_quality_loss": 0.05}, lane=FAST | {"greeting": "No."})
        result = box.run("tune", "--shape", path, code=code)
        assert (cause in json.dumps(result), result.get("trials", [])) == (True, [])
