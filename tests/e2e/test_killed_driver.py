import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from seatrial.box.state import load_state
from tests.support.box import compose_as_a_drill

DYING_DRIVER = Path(__file__).parents[1] / "support" / "dying_driver.py"


def killed_after(count, shape):
    """False once the driver outlives that count."""
    done = subprocess.run([sys.executable, DYING_DRIVER, str(count), "rollout", "--shape", shape], capture_output=True)
    return done.returncode == -signal.SIGKILL


def context_served(box):
    assert box.ask() == "Paris."
    return requests.get(f"{box.url}/capabilities").json()["lanes"]["chat"]["context"]


@compose_as_a_drill
@pytest.mark.parametrize("passes", [True, False], ids=["good", "bad"])
def test_after_a_kill_at_any_step_one_command_leaves_a_release_serving(either_box, passes):
    """The good release changes the lane and the gateway. The bad one fails a check, so its restore is killed too."""
    box = either_box
    old = box.shape(name="old")
    lane = box.fake_lane({} if passes else {"answer": "Lyon"}, context=2048)
    new = box.shape({"chat": lane}, name="new", gateway={"read_timeout_s": 60} if passes else {})
    old_release, steps = box.run("rollout", "--shape", old)["release"], []
    for count in itertools.count(1 if passes else 8):  # the steps before its first boot are the good one's
        if not killed_after(count, new):
            break
        run = load_state().run
        if run is not None:
            steps.append(run.step)
            assert f"died at the step `{run.step}`" in box.start("status").communicate()[0]
        if run is None and not passes:  # it had finished its restore
            assert box.run("status")["release"] == old_release
        elif count % 3 == 0 and passes:
            box.run("rollout", "--shape", new)
            assert context_served(box) == 2048
            box.run("rollback")
        else:
            assert box.run("rollback")["release"] == old_release
        assert context_served(box) == 1024
        assert load_state().run is None
    taken = [step for step, _ in itertools.groupby(steps)]
    stops = ["stop gateway", "stop chat"]
    if passes:
        assert set(taken) == {"preflight", "fetch", "budget", *stops, "boot chat", "boot gateway", "accept", "commit"}
    else:
        assert taken == ["boot chat", "accept", "stop chat", "boot chat", "prove"]


def test_a_first_rollout_that_dies_is_finished_or_cleaned_up(either_box):
    box = either_box
    shape = box.shape()
    assert killed_after("start", shape)
    assert box.run("status", code=1)["drift"] == ["chat: it belongs to no live release"]
    assert box.run("rollback")["stopped"] == ["chat"]
    assert killed_after("start", shape)
    box.run("rollout", "--shape", shape)
    assert context_served(box) == 1024


def test_a_refused_rollout_still_recovers_the_box(either_box):
    box = either_box
    box.roll_out()
    assert killed_after("start", box.shape({"chat": box.fake_lane(context=2048)}))
    box.roll_out({"chat": box.fake_lane(memory={"resident_gib": 10**6})}, code=1)
    assert context_served(box) == 1024
