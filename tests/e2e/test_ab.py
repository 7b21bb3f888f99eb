"""`invoke ab` on scripted engines, whose speeds differ by far more than this machine's noise."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from seatrial.ab.disturbance import QUIET_S
from seatrial.box.state import load_state
from seatrial.scripts.ab_judge import ab_judge
from seatrial.scripts.check_evidence import check_evidence
from tests.support import fake_tool
from tests.support.box import compose_as_a_drill, failed
from tests.support.servers import wait_until
from tests.support.users import Users, mark_of, signing_lane

SLOW, FAST = {"token_s": 0.016}, {"token_s": 0.004}
SETTINGS = {"gen_tokens": 24, "concurrency": 1, "depth_tokens": 300}


def shape(box, settings=None, **scripts):
    arms = {name: {"lane": "chat", "env": {"FAKE": json.dumps(script)}} for name, script in scripts.items()}
    return box.shape({"chat": box.fake_lane(SLOW)}, arms=arms, ab=SETTINGS | (settings or {}))


def live(box, path):
    return box.run("rollout", "--shape", path)["release"]


def steps(result):
    return [step["name"] for step in json.loads(Path(result["record"]).read_text())["steps"]]


def assert_serves(box, release):
    assert box.run("status")["release"] == release
    assert box.ask() == "Paris."


@compose_as_a_drill
def test_arms_alternate_until_it_is_clear_and_the_live_release_comes_back(either_box):
    box = either_box
    old = live(box, shape(box, slow=SLOW, fast=FAST | {"likeliest": 0.4}, wrong=FAST | {"answer": "Lyon"}))
    result = box.run("ab", "--arms", "slow,fast,wrong")

    assert (result["decision"], result["winner"]) == ("adopt", "fast")
    assert "failed a check: chat.known_answer.1" in result["challengers"]["wrong"]["reason"]
    taken = steps(result)
    assert [step.split()[-1] for step in taken if step.startswith("round")][:8] == ["slow", "fast", "fast", "slow"] * 2
    assert max(at for at, step in enumerate(taken) if step == "fetch") < taken.index("accept slow")
    assert taken.count("accept fast") == 1
    text = Path(result["transcript"]).read_text()
    assert text.index("Rule: slow stays") < text.index("round 1")
    assert result["arms"]["fast"]["divergence"]["kl"] == pytest.approx(0.1838, abs=0.001)
    assert result["arms"]["fast"]["min_available_mib"] > 0
    assert ab_judge(Path(result["samples"]), ["slow", "fast"], deciding=["decode_tps"]).winner == "fast"
    assert_serves(box, old)
    assert check_evidence().problems == []
    assert "fast: it gains on decode_tps" in Path(box.run("report")["page"]).read_text()
    assert "that a decision needs take" in box.run("ab", "--arms", "slow,fast", "--max-hours", 0.0005, code=2)["error"]


@pytest.mark.parametrize(
    ("script", "settings", "cause"),
    [
        ({"die_in_boot": "RuntimeError: no"}, {}, "retry chat"),
        ({"die_when_timed": True}, {}, "chat.stayed_up"),
        ({"likeliest": 0.4}, {"max_kl": 0.1}, "kl"),
        ({"junk_above": 200}, {}, "round 1 of bad"),
        ({"forgets_above": 200}, {}, "chat.needle.300.timed"),
        ({"stops_after": 20}, {}, "chat.whole_replies"),
    ],
)
def test_a_faster_arm_that_fails_a_gate_is_not_adopted(box, script, settings, cause):
    path = shape(box, settings, bad=FAST | script)
    old, before = live(box, path), path.read_text()
    result = box.run("ab", "--arms", "chat,bad", "--adopt")
    assert (result["decision"], result["winner"], path.read_text()) == ("keep", "chat", before)
    assert f"failed a check: {cause}" in result["challengers"]["bad"]["reason"]
    assert_serves(box, old)


def test_an_arm_is_judged_on_the_users_own_questions_and_traffic(box):
    rows = [{"prompt": f"Is item {number} red or blue?", "expect": "red"} for number in range(80)]
    (box.folder / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (box.folder / "t.jsonl").write_text(json.dumps({"prompt": "Say hello."}) + "\n" + json.dumps({"prompt": "Again."}))
    right = {"replies": {"item": "red"}, "token_s": 0.001}
    scripts = {
        "late": right | {"ttft_s": 0.16},
        "good": right,
        "worse": right | {"replies": {"item 1": "no", "item": "red"}},
    }
    settings = {"questions": "q.jsonl", "max_quality_loss": 0.05, "traffic": "t.jsonl", "concurrency": 16}
    settings |= {"deciding": ["goodput_rps"], "slo": {"ttft_ms": 150}, "rounds": 1}
    result = box.run("ab", "--shape", shape(box, settings, **scripts), "--arms", "late,good,worse", code=3)
    goodput = result["challengers"]["good"]["metrics"]["goodput_rps"]
    assert (goodput["incumbent"], goodput["gain"] > 0, result["arms"]["good"]["gate"]) == (0, True, "pass")
    assert "worse is worse than late, by 13.8 points" in result["challengers"]["worse"]["reason"]
    assert "0 of 80 answers differ" in result["checks"][-1]["detail"]
    assert ab_judge(Path(result["samples"]), ["late", "good"]).challengers["good"].metrics["goodput_rps"].incumbent == 0
    assert "11 answers differ: 11 worse" in Path(box.run("report")["page"]).read_text()


def signed_arms(box, **keys):
    """A box with two lanes, and a faster arm of one of them that signs its replies as `arm`."""
    arms = {"fast": {"lane": "chat", "env": {"FAKE": json.dumps(FAST | {"greeting": "from-arm"})}}}
    lanes = {"chat": signing_lane(box, "live", SLOW), "other": signing_lane(box, "other")}
    return box.shape(lanes, arms=arms, ab=SETTINGS | {"rounds": 1}, **keys)


@compose_as_a_drill
def test_arms_run_beside_the_live_lane_and_a_window_with_users_in_it_is_not_counted(either_box):
    box = either_box
    live(box, signed_arms(box))
    pids = box.pids()
    with Users(box.url, long_tokens=30) as users:
        driver = box.start("ab", "--arms", "fast,chat", "--json")
        wait_until(lambda: (run := load_state().run) and run.step == "round 1 of fast", 120)
        users.settle()
    assert (users.failed(), {mark_of(reply) for reply in users.replies}) == ([], {"live"})
    transcript = Path(load_state().run.record).with_suffix(".txt")
    while "a window was discarded: users sent requests to chat" not in transcript.read_text():
        assert driver.poll() is None
        time.sleep(QUIET_S + 0.3)  # long enough for a window to open, and too short for it to end
        assert box.ask(prompt="Hi") == "from-live"
    result = json.loads(driver.communicate()[0])
    assert (result["arms"]["fast"]["gate"], box.pids()) == ("pass", pids)


@pytest.mark.drill
def test_arms_that_replace_their_lane_answer_no_user_and_leave_the_other_lanes_serving(box):
    live(box, signed_arms(box, rollout={"strategy": "replace"}, gateway={"hold_s": 0.5}))
    other = box.pids()["other"]
    with Users(box.url, ["chat", "other"], long_tokens=30) as users:
        result = box.run("ab", "--arms", "chat,fast", code=3)
        assert mark_of(users.settle()) == "live"
    assert {(reply.lane, reply.status) for reply in users.failed()} == {("chat", 503)}
    assert {mark_of(reply) for reply in users.replies if reply.status == 200} == {"live", "other"}
    assert "It was measured while other served users." in result["outcome"]
    assert box.pids()["other"] == other


def test_an_arm_that_cannot_fit_costs_no_downtime(box):
    arms = {"huge": {"lane": "chat", "context": 512, "memory": {"resident_gib": 10**6}}}
    live(box, box.shape(arms=arms, ab=SETTINGS))
    before = box.pids()
    assert "failed a check: budget" in box.run("ab", "--arms", "chat,huge")["challengers"]["huge"]["reason"]
    assert box.pids() == before


def test_the_budget_and_recall_can_be_waived_and_each_arms_text_is_recorded(box):
    env = {"FAKE": json.dumps(FAST | {"forgets_above": 200})}
    arms = {"huge": {"lane": "chat", "context": 512, "memory": {"resident_gib": 10**6}, "env": env}}
    path = box.shape({"chat": box.fake_lane(SLOW)}, arms=arms, ab=SETTINGS | {"rounds": 1})
    flags = ["--waive", "budget,chat.needle", "--reason", "the estimate is wrong"]
    result = box.run("ab", "--shape", path, "--arms", "chat,huge", *flags, code=3)
    arms = json.loads(Path(result["record"]).read_text())["arms"]
    assert [check["name"] for check in arms["huge"]["checks"] if check["waived"]] == ["budget", "chat.needle.300.timed"]
    assert (arms["huge"]["gate"], arms["huge"]["texts"]["at_depth"][:5]) == ("pass", "1234 ")
    assert arms["chat"]["texts"]["under_load"].startswith("Hello there.")
    assert "a reply at depth: '1234 " in Path(result["transcript"]).read_text()


def test_an_incumbent_that_fails_decides_nothing_and_an_empty_box_stays_empty(box):
    result = box.run("ab", "--shape", shape(box, bad={"answer": "Lyon"}, fast=FAST), "--arms", "bad,fast", code=1)
    assert (result["decision"], list(failed(result))) == ("inconclusive", ["incumbent"])
    assert box.run("status")["drift"] == []


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.drill), signal.SIGKILL])
def test_a_run_that_is_cut_short_resumes(box, number):
    old = live(box, shape(box, fast=FAST))
    driver = box.start("ab", "--arms", "chat,fast")
    wait_until(lambda: (run := load_state().run) and run.step == "round 2 of chat", 120)
    driver.send_signal(number)
    driver.communicate()
    if number == signal.SIGINT:
        assert driver.returncode == 130
        assert_serves(box, old)

    result = box.run("ab", "--arms", "chat,fast")
    assert result["winner"] == "fast"
    assert [step for step in steps(result) if step.startswith(("accept", "round"))][:2] == [
        "round 2 of fast",
        "round 2 of chat",
    ]
    assert Path(result["samples"]).read_text().count("fast,2,ttft_s") == 1
    assert_serves(box, old)


@pytest.mark.drill
def test_the_deadline_cuts_a_request_that_would_outlast_it(box):
    old = live(box, shape(box, stuck={"ttft_s": 3600}))
    result = box.run("ab", "--arms", "chat,stuck", "--max-hours", 0.006, code=3)
    assert "The time ran out" in result["outcome"]
    assert_serves(box, old)


def test_adopting_edits_the_shape_and_rolls_it_out_even_when_detached(box):
    path = shape(box, fast=FAST)
    path.write_text(f"# mine\n{path.read_text()}")
    old = live(box, path)
    box.run("ab", "--arms", "chat,fast", "--adopt", "--detach")
    followed = box.run("follow")
    assert "-rollout-" in followed["transcript"]
    assert path.read_text().startswith("# mine\n")
    assert path.read_text().count("0.004") == 2
    assert box.run("status")["release"] != old
    box.run("plan", "--shape", path, "--check")
    assert check_evidence(require=[str(path)]).verdict == "pass"
    assert box.run("rollback")["live"] == old


@pytest.mark.drill
def test_an_adoption_that_fails_leaves_the_shape_and_the_box_as_they_were(box):
    broken = box.folder / "broken"
    path = shape(box, {"rounds": 4}, fast={"token_s": 0.002, "die_if": str(broken)})
    old, before = live(box, path), path.read_text()
    driver = box.start("ab", "--arms", "chat,fast", "--adopt", "--json")
    wait_until(lambda: (run := load_state().run) and run.step == "round 4 of chat", 120)
    broken.touch()
    result = json.loads(driver.communicate()[0])
    assert (driver.returncode, result["verdict"], result["adoption"]["live"]) == (1, "fail", old)
    assert path.read_text() == before
    assert_serves(box, old)


def test_accuracy_gates_an_arm_and_can_be_measured_on_one(box, monkeypatch):
    fake_tool.install(box.folder / "bin", monkeypatch)
    path = shape(box, {"max_accuracy_loss": 0.2, "accuracy_args": ["--ask"]}, dull=FAST | {"greeting": "What?"})
    old = live(box, path)
    assert "failed a check: accuracy" in box.run("ab", "--arms", "chat,dull")["challengers"]["dull"]["reason"]

    argv = [sys.executable, "-m", "seatrial.scripts.accuracy_bench", "--arm", "dull", "--yes", "--json", "--", "--ask"]
    (suite,) = json.loads(subprocess.check_output(argv))["suites"]
    assert (suite["config"], set(suite["scenarios"].values())) == ("scratch/dull/chat", {0})
    assert_serves(box, old)


def test_the_live_lanes_scores_are_never_taken_for_an_arms(box, monkeypatch):
    fake_tool.install(box.folder / "bin", monkeypatch)
    live(box, signed_arms(box))
    argv = [
        sys.executable,
        "-m",
        "seatrial.scripts.accuracy_bench",
        "--arm",
        "fast",
        "--yes",
        "--",
        "--ask",
        "--no-key",
    ]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, "No request of tool-eval-bench reached" in done.stderr) == (3, True)
    assert not (box.evidence / "accuracy.json").exists()
