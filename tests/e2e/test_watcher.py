"""A box that brings its own lanes and gateway back."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import requests

from seatrial.box.lock import lock_holder
from seatrial.box.state import load_state
from seatrial.box.watcher import watcher_status
from seatrial.gate import CleanWindow
from seatrial.render.store import load_release
from seatrial.runtimes import process
from seatrial.runtimes.compose_images import image_id
from tests.e2e.test_killed_driver import killed_after
from tests.support.box import IMAGE, compose_as_a_drill, steps
from tests.support.servers import wait_until
from tests.support.users import LYON, Users, mark_of, signing_lane
from tests.support.watching import happened, is_served, kill_watcher, states

WATCH = {"watch": {"enabled": True}}


def test_a_killed_lane_and_a_killed_gateway_come_back_and_the_operator_is_told(either_box):
    box, told = either_box, either_box.folder / "told.jsonl"
    notify = [sys.executable, "-c", "import sys; open('told.jsonl', 'a').write(sys.stdin.read())"]
    box.roll_out(
        {"chat": box.fake_lane({"boot_s": 2, "log": "last words"}), "other": box.fake_lane()},
        watch={"notify": notify},
        gateway={"hold_s": 25},
    )
    with CleanWindow(f"{box.url}/metrics?model=other", in_flight=0, wait=False) as window:
        box.signal("chat", signal.SIGKILL)
        while not happened("restarted", "chat"):
            assert box.ask() == "Paris."
    assert window.clean
    assert "last words" in (box.folder / "home/logs/chat.fault.log").read_text()
    box.signal("gateway", signal.SIGKILL)
    wait_until(lambda: happened("died", "gateway") and is_served(box) and not lock_holder())
    status = box.status()
    assert [(event["kind"], event["lane"]) for event in status["events"][:3]] == [
        ("died", "chat"),
        ("restarted", "chat"),
        ("died", "gateway"),
    ]
    wait_until(lambda: told.exists() and told.read_text().count("\n") >= 3)
    assert [json.loads(line) for line in told.read_text().splitlines()[:3]] == status["events"][:3]
    assert "chat is down" in (box.folder / box.run("report")["page"]).read_text()


@compose_as_a_drill
def test_what_hangs_is_replaced_and_its_requests_are_answered_and_slow_work_is_left_alone(either_box):
    box = either_box
    box.roll_out(watch={"hung_after_s": 1.5})
    for turn, number in enumerate((signal.SIGSTOP, signal.SIGUSR1), 1):
        box.signal("chat", number)
        assert box.ask() == "Paris."
        assert len(happened("hung", "chat")) == turn
        wait_until(lambda turn=turn: len(happened("restarted")) == turn)
    box.signal("gateway", signal.SIGSTOP)
    wait_until(lambda: happened("restarted", "gateway"))
    assert [event.lane for event in happened("hung")] == ["chat", "chat", "gateway"]
    assert box.ask() == "Paris."


def test_a_lane_that_is_killed_gets_no_signal_that_it_could_answer_its_requests_on(box, monkeypatch):
    box.roll_out(watch={"enabled": False})
    pid, send, sent = box.pids()["chat"], os.kill, []
    monkeypatch.setattr(os, "kill", lambda to, number: (sent.append((to, number)), send(to, number)))
    process.kill("chat")
    assert {number for to, number in sent if to == pid and number} == {signal.SIGSTOP, signal.SIGKILL}


@pytest.mark.parametrize("engine", ["llamacpp", pytest.param("vllm", marks=pytest.mark.drill)])
def test_neither_a_long_prefill_nor_a_client_that_stops_reading_is_a_hang(box, engine):
    keys = {"engine": engine, "memory_fraction": 0.01} if engine == "vllm" else {}
    box.roll_out({"chat": box.fake_lane(context=2**17, **keys)}, watch={"hung_after_s": 1})
    lane = json.loads((box.folder / "home/gateway/routes.json").read_text())["users"]["lanes"]["chat"]["url"]
    requests.post(f"{lane}/script", json={"ttft_s": 3, "filler": "x" * 100_000})
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 300, "ignore_eos": True}
    with requests.post(f"{box.url}/v1/chat/completions", json=body, stream=True) as unread:
        threading.Event().wait(3)
        assert unread.json()["usage"]["completion_tokens"] == 300
    assert happened("hung") == []


@compose_as_a_drill
def test_the_box_is_restored_after_its_driver_is_killed_and_rollback_still_means_that_run(either_box):
    box, keys = either_box, WATCH | {"rollout": {"strategy": "replace"}}
    box.roll_out({"chat": signing_lane(box, "older")}, **keys)
    old = box.roll_out({"chat": signing_lane(box, "a")}, **keys)["release"]
    with Users(box.url, long_tokens=30) as users:
        assert killed_after("start", box.shape({"chat": signing_lane(box, "bad", LYON)}, **keys))
        wait_until(lambda: happened("restored"))
        users.settle()
    assert (users.failed(), {mark_of(reply) for reply in users.replies}) == ([], {"a"})
    assert "died at the step `boot chat`" in happened("interrupted")[0].message
    assert box.status()["release"] == box.run("rollback")["release"] == old
    assert box.run("rollback")["release"] != old


def test_a_command_waits_for_the_watcher_and_a_killed_watcher_is_reported_and_loses_nothing(box):
    hold = box.folder / "hold"  # the lane does not boot while this file exists
    held = ["sh", "-c", 'while [ -e "$0" ]; do sleep 0.1; done; exec "$@"', str(hold), *box.fake_lane()["command"]]
    shape = box.shape({"chat": box.fake_lane(command=held)}, **WATCH)
    box.run("rollout", "--shape", shape)
    hold.touch()
    box.signal("chat", signal.SIGKILL)
    wait_until(lambda: (run := load_state().run) and run.step == "boot chat")
    accept = box.start("accept")
    assert any("Waiting for the watcher, which is restarting chat" in line for line in accept.stderr)
    kill_watcher()
    hold.unlink()
    assert box.ask() == "Paris."
    accept.communicate()
    assert accept.returncode == 0
    status = box.run("status", code=1)
    assert (status["watcher"]["state"], status["lanes"]["chat"]["state"]) == ("gone", "serving")
    box.run("rollout", "--shape", shape)
    assert box.status()["watcher"]["state"] == "running"
    box.roll_out()
    assert watcher_status().state == "off"


@pytest.mark.drill
def test_after_five_failed_boots_it_stops_trying_and_a_notify_command_that_hangs_stops_nothing(either_box):
    box = either_box
    (shared := box.folder / "shared").mkdir()
    mounts = {"mounts": [{"source": str(shared), "target": str(shared)}]} if box.runtime == "compose" else {}
    box.roll_out(
        {"chat": box.fake_lane({"die_if": str(shared / "broken")}, **mounts)}, watch={"notify": ["sleep", "99"]}
    )
    (shared / "broken").touch()
    box.signal("chat", signal.SIGKILL)
    wait_until(lambda: happened("gave_up") and states(box) == {"chat": "down"} and not lock_holder(), 240)
    assert ["fallen off the bus" in event.message for event in happened("failed")] == [True] * 5
    assert requests.post(f"{box.url}/v1/chat/completions", json={}).json()["error"]["code"] == "lane_unavailable"
    assert "the watcher gave up" in box.text("status", code=1)
    assert len(happened("notify_failed")) == 1
    (shared / "broken").unlink()
    box.run("restart", "--lane", "chat")
    box.signal("chat", signal.SIGKILL)
    assert box.ask() == "Paris."


@compose_as_a_drill
@pytest.mark.parametrize("strategy", ["auto", pytest.param("replace", marks=pytest.mark.drill)])
def test_a_restart_drops_no_request(either_box, strategy):
    box = either_box
    box.roll_out({"chat": signing_lane(box, "a")}, rollout={"strategy": strategy}, **WATCH)
    before = box.pids()
    with Users(box.url, long_tokens=50) as users:
        taken = steps(box.run("restart", "--lane", "chat"))
        users.settle()
    assert (taken.index("boot chat") < taken.index("stop chat")) == (strategy == "auto")
    assert (users.failed(), happened("died")) == ([], [])
    assert [name for name, pid in box.pids().items() if pid != before[name]] == ["chat"]


@pytest.mark.drill
def test_prune_removes_an_old_gateway_image_and_rollback_still_works(compose_box):
    box, base = compose_box, f"seatrial-test-base:{compose_box.port}"
    subprocess.run(["docker", "build", "-qt", base, "-"], input=f"FROM {IMAGE}\nLABEL a={base}", text=True, check=True)
    try:
        image = load_release(box.roll_out(gateway={"base_image": base})["release"]).services["gateway"].image
        earlier = box.roll_out()["release"]
        box.roll_out({"chat": box.fake_lane(context=2048)})
        removed = box.run("prune", "--keep", "1", "--yes")["removed"]
    finally:
        subprocess.run(["docker", "image", "rm", base], check=True, capture_output=True)
    assert ([item["name"] for item in removed if item["kind"] == "gateway images"], image_id(image)) == ([image], None)
    assert (box.run("rollback")["live"], box.ask()) == (earlier, "Paris.")
