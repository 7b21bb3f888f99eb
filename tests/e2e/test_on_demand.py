"""More lanes than fit at once."""

import itertools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from seatrial.box.lock import lock_holder
from seatrial.box.watcher import watcher_status
from seatrial.scripts.show_status import show_status
from tests.support.box import compose_as_a_drill, failed
from tests.support.servers import wait_until
from tests.support.users import LYON, Users, mark_of, signing_lane
from tests.support.watching import MostAwake, happened, kill_watcher, room_for, states

DYING_DRIVER = Path(__file__).parents[1] / "support" / "dying_driver.py"


@pytest.fixture(autouse=True)
def with_a_watcher(box):
    box.watch = None


def lanes_with_room_for(box, count, names="abc", **keys):
    room = room_for(count) | keys
    return {name: signing_lane(box, name, **room) for name in names}


@compose_as_a_drill
def test_lanes_are_accepted_in_turn_and_the_least_recently_used_makes_room(either_box):
    box = either_box
    shape = box.shape(lanes_with_room_for(box, 2))
    with MostAwake(box) as most:
        passed = {check["name"] for check in box.run("rollout", "--shape", shape)["checks"]}
        assert {f"{name}.{check}" for name in "abc" for check in ("known_answer.1", "stayed_up", "release")} < passed
        listed = requests.get(f"{box.url}/v1/models").json()["data"]
        assert [(model["state"], model["context"]) for model in listed] == [("asleep", 1024)] * 2 + [("serving", 1024)]
        assert [box.ask(name, "Hi") for name in "acb"] == ["from-a", "from-c", "from-b"]
    assert most.count == 2
    assert states(box) == {"a": "asleep", "b": "serving", "c": "serving"}
    assert [event.lane for event in happened("slept")] == ["a"]
    assert requests.get(f"{box.url}/ready").status_code == 200
    plan = box.run("plan", "--shape", shape, "--check")
    assert plan["budget"]["awake_together"] == [["a", "b"], ["a", "c"], ["b", "c"]]
    assert box.status()["lanes"]["a"]["state"] == "asleep"


@pytest.mark.drill
def test_two_lanes_in_demand_take_turns_and_no_request_is_lost_even_through_a_rollout(either_box):
    box = either_box
    lanes = lanes_with_room_for(box, 1, "ab")
    box.roll_out(lanes)
    with MostAwake(box) as most, Users(box.url, ["a", "b"], long_tokens=50) as users:
        wait_until(lambda: len(happened("woke")) >= 4)
        rejected = box.roll_out(lanes | {"b": signing_lane(box, "bad", LYON, **room_for(1))}, code=1)
        assert list(failed(rejected)) == ["b.context"]
        box.roll_out(lanes | {"b": signing_lane(box, "new", **room_for(1))})
        assert mark_of(users.settle("b")) == "new"
    assert (users.failed(), most.count) == ([], 1)
    assert {mark_of(reply) for reply in users.replies} == {"a", "b", "new"}
    assert len(users.replies) > 10 * len(happened("woke"))  # each turn serves many


def test_a_lane_sleeps_when_idle_and_a_probe_accept_and_top_cope_with_that(box):
    box.roll_out({"on": box.fake_lane(), **lanes_with_room_for(box, 1, "ab", idle_s=1)})
    wait_until(lambda: happened("slept", "b"))
    top = box.run("top", "--once")
    assert {name: lane["state"] for name, lane in top["lanes"].items()} == {
        "on": "serving",
        "a": "asleep",
        "b": "asleep",
    }
    assert {"a.known_answer.1", "b.known_answer.1"} < {check["name"] for check in box.run("accept")["checks"]}
    assert happened("woke") == []
    assert box.run("accept", "--url", box.url, "--model", "a")["verdict"] == "pass"
    box.ask("b")
    box.signal("b", signal.SIGKILL)
    assert box.ask("b", "Hi") == "from-b"


def test_short_of_memory_an_idle_lane_on_demand_sleeps_and_one_that_is_always_on_stays(box):
    lanes = {"on": box.fake_lane(), "a": box.fake_lane(on_demand=True)}
    waivers = ["--waive=budget", "--waive=limits.memory", "--reason=no box has that much"]
    box.roll_out(lanes, *waivers, limits={"min_available_mib": 2**30})
    assert "memory is short" in wait_until(lambda: happened("slept", "a"))[0].message
    assert (len(happened("memory_limit")), states(box)) == (1, {"on": "serving", "a": "asleep"})


def test_a_lane_whose_model_has_changed_is_checked_before_it_serves(box):
    box.roll_out(lanes_with_room_for(box, 1, "ab"))
    (box.folder / "fake.gguf").write_text("another")
    assert box.ask("a", "Hi") == "from-a"
    assert "Transcript" in wait_until(lambda: happened("woke", "a"))[0].message
    assert [event.lane for event in happened("changed")] == ["a"]


def test_a_lane_that_cannot_wake_is_down_until_it_can(box):
    broken = box.folder / "broken"
    lanes = lanes_with_room_for(box, 1, "ab") | {"a": signing_lane(box, "a", {"die_if": str(broken)}, **room_for(1))}
    box.roll_out(lanes)
    broken.touch()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(box.ask, "a", "Hi")
        assert "fallen off the bus" in wait_until(lambda: happened("failed", "a"))[0].message
        wait_until(lambda: states(box)["a"] == "down" and "a: its last wake failed" in show_status().drift)
        assert requests.get(f"{box.url}/ready").status_code == 503
        broken.unlink()
        assert reply.result() == "from-a"
    wait_until(lambda: show_status().verdict == "pass")


@pytest.mark.drill
def test_a_gateway_that_hangs_during_a_wake_is_replaced(either_box):
    box, lanes = either_box, lanes_with_room_for(either_box, 1, "ab")
    box.roll_out(lanes | {"a": signing_lane(box, "a", {"boot_s": 8}, **room_for(1))}, watch={"hung_after_s": 3})
    with ThreadPoolExecutor() as pool:
        pool.submit(box.ask, "a")
        wait_until(lambda: states(box)["a"] == "booting")
        box.signal("gateway", signal.SIGSTOP)
        wait_until(lambda: happened("restarted", "gateway"))
    assert (happened("woke"), box.ask("a", "Hi")) == ([], "from-a")


@pytest.mark.drill
def test_a_lane_gets_the_secret_that_only_the_last_rollouts_shell_had(box, monkeypatch):
    lanes = lanes_with_room_for(box, 1, "ab")
    box.roll_out(lanes)
    pid = watcher_status().pid
    monkeypatch.setenv("MY_TOKEN", "only-in-this-shell")
    lanes["a"] = signing_lane(
        box, "a", {"needs": {"MY_TOKEN": "only-in-this-shell"}}, secrets=["MY_TOKEN"], **room_for(1)
    )
    box.roll_out(lanes)
    monkeypatch.delenv("MY_TOKEN")
    assert [box.ask(name, "Hi") for name in "ba"] == ["from-b", "from-a"]
    assert watcher_status().pid == pid
    box.ask("b")
    box.run("restart", "--lane", "a")


@pytest.mark.drill
def test_a_watcher_that_is_killed_after_any_write_loses_no_request(either_box):
    """Each watcher dies one write later than the last, in a swap, and the next is started as systemd would."""
    box = either_box
    box.roll_out(lanes_with_room_for(box, 1, "ab"))
    kills = 0
    with MostAwake(box) as most, ThreadPoolExecutor() as pool:
        for count in itertools.count(1):
            box.ask("b")
            wait_until(lambda: not lock_holder())
            kill_watcher()
            reply = pool.submit(box.ask, "a", "Hi")
            dying = subprocess.Popen([sys.executable, DYING_DRIVER, str(count), "watch"], stderr=subprocess.DEVNULL)
            wait_until(lambda: dying.poll() is not None or is_settled(reply))  # noqa: B023
            with suppress(subprocess.TimeoutExpired):
                dying.wait(2)
            if dying.poll() is None:
                break
            kills += 1
            assert box.run("status", code=1)["watcher"]["state"] == "gone"
            box.start("watch", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            assert reply.result() == "from-a"
            wait_until(lambda: watcher_status().state == "running" and is_settled(reply))  # noqa: B023
            wait_until(lambda: show_status().verdict == "pass")
    assert (kills >= 9, most.count) == (True, 1)


def is_settled(reply):
    return reply.done() and not lock_holder()
