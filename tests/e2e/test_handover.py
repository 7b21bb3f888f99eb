"""What users find while a box changes its release, with clients that send all the time."""

import os
import signal
import subprocess

import pytest
import requests

from seatrial.base.paths import release_folder
from seatrial.box.state import load_state
from seatrial.client.access import read_routes
from tests.support.box import compose_as_a_drill, failed, steps
from tests.support.servers import free_port, wait_until
from tests.support.users import LYON, Users, assert_clean, mark_of, unaccepted
from tests.support.users import signing_lane as lane


@compose_as_a_drill
@pytest.mark.parametrize("strategy", ["beside", "replace"])
def test_no_request_is_lost_or_sent_to_a_candidate(either_box, strategy):
    box, rollout = either_box, {"strategy": "auto" if strategy == "beside" else strategy}
    chat, second = lane(box, "b", {"ttft_s": 0.1}), lane(box, "second")
    releases = {"a": box.roll_out({"chat": lane(box, "a")}, rollout=rollout)["release"]}
    gateway = box.pids()["gateway"]
    with Users(box.url) as users:
        changed = box.roll_out({"chat": chat}, rollout=rollout)
        order = [step for step in steps(changed) if step in ("drain chat", "stop chat", "boot chat", "commit")]
        old_one = ["drain chat", "stop chat"] if "drain chat" in order else ["stop chat"]  # if it happened to be idle
        assert order == (
            ["boot chat", "commit", *old_one] if strategy == "beside" else [*old_one, "boot chat", "commit"]
        )
        assert mark_of(users.settle()) == "b"
        releases["b"], pid = changed["release"], box.pids()["chat"]

        releases["second"] = box.roll_out({"chat": chat, "v2.5": second}, rollout=rollout)["release"]
        users.join("v2.5")
        removed = box.roll_out({"chat": chat}, rollout=rollout)
        assert steps(removed)[-1] == "stop v2.5"
        users.leave("v2.5")
        assert box.pids()["chat"] == pid
        gone = [reply for reply in users.replies if reply.status == 404]
        assert gone
        assert all(reply.lane == "v2.5" and reply.accepted[-1] == removed["release"] for reply in gone)
        users.replies[:] = [reply for reply in users.replies if reply.status != 404]

        rejected = box.roll_out({"chat": lane(box, "bad", LYON)}, rollout=rollout, code=1)
        assert list(failed(rejected)) == ["chat.context"]
        assert (box.pids()["chat"] == pid) == (strategy == "beside")
        assert mark_of(users.settle()) == "b"

        box.run("rollback", "--release", releases["a"])
        assert mark_of(users.settle()) == "a"
    assert_clean(users, releases)
    assert box.pids()["gateway"] == gateway


def test_a_changed_flag_on_compose_drops_nothing(compose_box):
    box = compose_box
    releases = {"a": box.roll_out({"v2.5": lane(box, "a")})["release"]}
    with Users(box.url, ["v2.5"]) as users:
        releases["b"] = box.roll_out({"v2.5": lane(box, "b")})["release"]
        users.settle("v2.5")
    assert_clean(users, releases)
    assert box.run("status")["lanes"]["v2.5"]["instance"] == "v2.5.B"
    assert list(box.run("logs", "--lane", "v2.5.B")["logs"]) == ["v2.5"]


@compose_as_a_drill
def test_a_boot_that_outlasts_hold_s_gives_503_and_other_lanes_go_on(either_box):
    box, keys = either_box, {"gateway": {"hold_s": 0.5}, "rollout": {"strategy": "replace"}}
    other = {"other": lane(box, "other")}
    first = box.roll_out(other | {"chat": lane(box, "a")}, **keys)["release"]
    with Users(box.url, ["chat", "other"], long_tokens=50) as users:
        second = box.roll_out(other | {"chat": lane(box, "b", {"boot_s": 1.5})}, **keys)["release"]
        assert mark_of(users.settle()) == "b"
    refused = users.failed()
    assert {(r.lane, r.status, r.headers.get("Retry-After")) for r in refused} == {("chat", 503, "10")}
    assert all("lane_booting" in reply.body for reply in refused)
    assert unaccepted(users, {"a": first, "other": first, "b": second}) == []


def test_with_serve_after_quick_users_do_not_wait_for_the_long_checks(box):
    keys = {"rollout": {"strategy": "replace", "serve_after": "quick"}}
    releases = {"a": box.roll_out({"chat": lane(box, "a")}, **keys)["release"]}
    slow = lane(box, "b", {"ttft_s": 0.5, "forgets_above": 100}, accept={"needle_tokens": [400]})
    with Users(box.url, long_tokens=50) as users:
        assert list(failed(box.roll_out({"chat": slow}, **keys, code=1))) == ["chat.needle.400.streamed"]
        box.roll_out({"chat": lane(box, "bad", LYON)}, **keys, code=1)
        assert mark_of(users.settle()) == "a"
    assert users.failed() == []
    assert {mark_of(reply) for reply in unaccepted(users, releases)} == {"b"}


def test_users_stop_reaching_a_lane_that_was_let_in_early_once_its_driver_dies(box):
    keys = {"rollout": {"strategy": "replace", "serve_after": "quick"}}
    box.roll_out({"chat": lane(box, "a")}, **keys)
    slow = lane(box, "b", {"token_s": 0.2}, accept={"needle_tokens": [400]})
    driver = box.start("rollout", "--shape", box.shape({"chat": slow}, **keys))
    wait_until(lambda: (run := load_state().run) and run.step == "accept")
    assert box.ask(prompt="Hi") == "from-b"
    driver.kill()
    driver.communicate()
    assert requests.get(f"{box.url}/ready").json()["lanes"] == {"chat": "down"}
    assert box.run("status", code=1)["lanes"]["chat"]["state"] == "down"
    box.run("rollback")
    assert box.ask(prompt="Hi") == "from-a"


def test_a_candidate_that_starts_where_the_live_instance_died_gets_no_user(box):
    order = {"boot_order": ["first", "chat"]}
    old = box.roll_out({"first": lane(box, "x"), "chat": lane(box, "a")}, **order)["release"]
    pid, lanes = box.pids()["chat"], {"first": lane(box, "y", {"boot_s": 1.5}), "chat": lane(box, "bad", LYON)}
    with Users(box.url, long_tokens=30) as users:
        driver = box.start("rollout", "--shape", box.shape(lanes, **order))
        wait_until(lambda: (run := load_state().run) and run.step == "boot first")
        os.kill(pid, signal.SIGKILL)
        driver.communicate()
        assert (driver.returncode, mark_of(users.settle())) == (1, "a")
    assert (box.run("status")["release"], [reply for reply in users.replies if "from-bad" in reply.body]) == (old, [])


def test_a_rejection_does_not_restart_a_live_lane_that_is_slow_with_users(box):
    keys = {"rollout": {"drain_s": 0}}
    box.roll_out({"chat": lane(box, "a", answer_timeout_s=1)}, **keys)
    pids, live = box.pids(), read_routes().users.lanes["chat"].url
    requests.post(f"{live}/script", json={"ttft_s": 3600})  # as in a long prefill
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    with requests.post(f"{box.url}/v1/chat/completions", json=body, stream=True):
        outcome = box.roll_out({"chat": lane(box, "bad", LYON)}, **keys, code=1)["outcome"]
    assert ("The answers of chat are not proven" in outcome, box.pids()) == (True, pids)


def test_a_stream_that_outlasts_drain_s_is_cut_and_the_run_says_so(box):
    keys = {"rollout": {"drain_s": 0.5}}
    box.roll_out({"chat": lane(box, "a", {"token_s": 0.1})}, **keys)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 900, "ignore_eos": True, "stream": True}
    with requests.post(f"{box.url}/v1/chat/completions", json=body, stream=True) as reply:
        driver = box.start("rollout", "--shape", box.shape({"chat": lane(box, "b")}, **keys))
        assert "drain_s (0.5 s) has run out. Requests that are cut: 1." in driver.communicate()[1]
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            reply.content  # noqa: B018


def test_a_gateway_that_moves_restarts_last_and_after_its_streams(box):
    box.roll_out({"chat": lane(box, "a")})
    with Users(box.url) as users:
        moved = box.roll_out({"chat": lane(box, "b")}, gateway={"port": free_port()})
    order = [step for step in steps(moved) if step.endswith(("gateway", "accept", "commit"))]
    assert order == ["accept", "drain gateway", "stop gateway", "boot gateway", "verify gateway", "commit"]
    assert {reply.status for reply in users.failed()} <= {0, 503}
    assert {mark_of(reply) for reply in users.replies if reply.status == 200} == {"a"}
    box.url = moved["url"]
    assert box.ask(prompt="Hi") == "from-b"


def test_a_lane_that_died_is_down_and_one_that_boots_is_booting(box):
    keys = {"rollout": {"strategy": "replace"}}
    box.roll_out({"chat": lane(box, "a")}, **keys)
    driver = box.start("rollout", "--shape", box.shape({"chat": lane(box, "b", {"boot_s": 3600})}, **keys))
    wait_until(lambda: (run := load_state().run) and run.step == "boot chat")
    assert requests.get(f"{box.url}/ready").json()["lanes"] == {"chat": "booting"}
    assert box.run("status", code=3)["lanes"]["chat"]["state"] == "booting"
    driver.kill()
    driver.communicate()
    assert requests.get(f"{box.url}/ready").json()["lanes"] == {"chat": "down"}
    assert requests.post(f"{box.url}/v1/chat/completions", json={}).json()["error"]["code"] == "lane_unavailable"


@pytest.mark.drill
def test_after_a_rollout_a_plain_compose_up_still_serves_the_release(compose_box, compose_command):
    box = compose_box
    box.roll_out({"chat": lane(box, "a")})
    file = release_folder(box.roll_out({"chat": lane(box, "b", aliases=["gpt"])})["release"]) / "compose.yaml"
    box.run("down")
    subprocess.run([*compose_command, "--file", file, "up", "--detach", "--wait"], check=True, capture_output=True)
    assert box.ask("gpt", "Hi") == "from-b"
    box.roll_out({"chat": lane(box, "c")})
    assert box.ask(prompt="Hi") == "from-c"
