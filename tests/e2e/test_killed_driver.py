import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from seatrial.box.state import load_state
from tests.support.box import compose_as_a_drill
from tests.support.servers import free_port
from tests.support.users import LYON, Users, mark_of, signing_lane, unaccepted

DYING_DRIVER = Path(__file__).parents[1] / "support" / "dying_driver.py"


def killed_after(count, shape):
    """False once the driver outlives that count."""
    done = subprocess.run([sys.executable, DYING_DRIVER, str(count), "rollout", "--shape", shape], capture_output=True)
    return done.returncode == -signal.SIGKILL


def context_served(box):
    assert box.ask() == "Paris."
    return requests.get(f"{box.url}/capabilities").json()["lanes"]["chat"]["context"]


def kill_at_every_step(box, users, strategy, script, stride=1):
    """Kill a rollout after its writes in turn, and repair the box. Return the steps that it died in."""
    keys, old = {"rollout": {"strategy": strategy}}, load_state().live
    steps, releases = [], {"a": old}
    for turn, count in enumerate(itertools.count(1, stride), 1):
        mark = f"b{count}"  # a release of its own, which no earlier turn has had accepted
        new = box.shape({"chat": signing_lane(box, mark, script)}, **keys)
        was_killed, state = killed_after(count, new), load_state()
        releases |= {mark: state.live} if state.live != old else {}
        if not was_killed:
            break
        reply = users.settle()  # while no driver is alive
        assert reply.status == 503 or releases[mark_of(reply)] == state.live
        if state.run:
            steps.append(state.run.step)
            assert f"died at the step `{state.run.step}`" in box.start("status").communicate()[0]
        if turn % 3 == 0 and not script:
            releases[mark] = box.run("rollout", "--shape", new)["release"]
            assert mark_of(users.settle()) == mark
        if load_state().run or load_state().live != old:
            assert box.run("rollback")["release"] == old
        assert (mark_of(users.settle()), load_state().run) == ("a", None)
    assert unaccepted(users, releases) == []
    # A drain is a step only when a request is in flight.
    return [step for step, _ in itertools.groupby(step for step in steps if step != "drain chat")]


BEFORE = ["preflight", "fetch", "budget"]
STEPS = {
    ("beside", "good"): [*BEFORE, "boot chat", "accept", "commit", "stop chat"],
    ("beside", "bad"): [*BEFORE, "boot chat", "accept", "stop chat", "prove"],
    ("replace", "good"): [*BEFORE, "stop chat", "boot chat", "accept", "commit"],
    ("replace", "bad"): [*BEFORE, "stop chat", "boot chat", "accept", "stop chat", "boot chat", "prove"],
}


def kill_while_users_are_served(box, strategy, kind, stride=1):
    """The bad release fails a check, so its restore is killed too."""
    box.roll_out({"chat": signing_lane(box, "a")}, rollout={"strategy": strategy})
    with Users(box.url, long_tokens=40) as users:
        steps = kill_at_every_step(box, users, strategy, LYON if kind == "bad" else {}, stride)
    refused = {(reply.status, reply.headers.get("Retry-After")) for reply in users.failed()}
    assert refused == (set() if strategy == "beside" else {(503, "10")})
    return steps


@pytest.mark.drill
@pytest.mark.parametrize(("strategy", "kind"), STEPS)
def test_a_kill_at_any_step_sends_no_user_to_a_candidate_and_one_command_repairs_it(either_box, strategy, kind):
    assert kill_while_users_are_served(either_box, strategy, kind) == STEPS[strategy, kind]


def test_a_kill_after_every_third_write_sends_no_user_to_a_candidate(box):
    """A step with fewer than three writes may be missed. A boot has more."""
    assert "boot chat" in kill_while_users_are_served(box, "replace", "bad", stride=3)


@pytest.mark.drill
def test_a_kill_while_the_gateway_restarts_is_repaired_by_one_command(either_box):
    box = either_box
    old, steps = box.roll_out()["release"], set()
    new = box.shape({"chat": box.fake_lane(context=2048)}, name="new", gateway={"port": free_port()})
    for count in itertools.count(8):  # the tests above have the steps before
        if not killed_after(count, new):
            break
        steps |= {run.step} if (run := load_state().run) else set()
        assert box.run("rollback")["release"] == old
        assert (context_served(box), load_state().run) == (1024, None)
    assert {"stop gateway", "boot gateway", "verify gateway", "commit"} < steps


@compose_as_a_drill
def test_a_first_rollout_that_dies_is_finished_or_cleaned_up(either_box):
    box = either_box
    shape = box.shape()
    assert killed_after("start", shape)
    assert box.run("status", code=1)["drift"] == ["chat: it belongs to no live release"]
    assert box.run("rollback")["stopped"] == ["chat"]
    assert killed_after("start", shape)
    box.run("rollout", "--shape", shape)
    assert context_served(box) == 1024


@compose_as_a_drill
def test_a_refused_rollout_still_recovers_the_box(either_box):
    box = either_box
    box.roll_out()
    assert killed_after("start", box.shape({"chat": box.fake_lane(context=2048)}))
    box.roll_out({"chat": box.fake_lane(memory={"resident_gib": 10**6})}, code=1)
    assert context_served(box) == 1024
