"""A lane's replicas: killed, replaced one at a time, and rejected halfway, while users keep sending."""

import json
import signal
import time

import pytest
import requests

from seatrial.box.live import read_box
from tests.support.box import compose_as_a_drill, failed, steps
from tests.support.servers import wait_until
from tests.support.users import Users, mark_of, signing_lane
from tests.support.watching import happened

ONE_AT_A_TIME = {"rollout": {"strategy": "replace"}, "gateway": {"hold_s": 0}}  # so a request that had to wait fails


def test_two_real_replicas_lose_no_new_request_when_one_is_killed(box, real_model):
    lane = {"engine": "llamacpp", "model": real_model, "context": 512, "replicas": 2, "accept": {"needle_tokens": []}}
    result = box.roll_out({"chat": lane | {"args": {"parallel": 3, "threads": 1}}}, gateway={"hold_s": 0})
    assert {"chat.known_answer.1", "chat.R2.known_answer.1"} < {check["name"] for check in result["checks"]}
    with Users(box.url, long_tokens=24) as users:
        box.signal("chat", signal.SIGKILL)
        killed = time.monotonic()
        wait_until(lambda: sum(reply.began > killed for reply in users.replies) >= 10)
    assert [reply for reply in users.failed() if reply.began > killed or reply.status != 200] == []
    lane = box.run("status", code=1)["lanes"]["chat"]
    assert [lane["state"], *(replica["state"] for replica in lane["replicas"].values())] == [
        "serving",
        "down",
        "serving",
    ]


@compose_as_a_drill
def test_replicas_are_replaced_one_at_a_time_and_restored_so_when_the_last_is_rejected(either_box):
    box, broken = either_box, either_box.folder / "shared" / "broken"
    broken.parent.mkdir()
    mounts = [{"source": str(broken.parent), "target": str(broken.parent)}]

    def lanes(mark, **script):
        return {"chat": signing_lane(box, mark, script, replicas=2, mounts=mounts)}

    box.roll_out(lanes("a"), **ONE_AT_A_TIME)
    with Users(box.url, long_tokens=30) as users:
        second = box.roll_out(lanes("b"), **ONE_AT_A_TIME)
        order = [step for step in steps(second) if step.startswith(("stop", "boot", "accept"))]
        assert order == ["stop chat", "boot chat", "accept", "stop chat.R2", "boot chat.R2", "accept chat.R2"]

        shape = box.shape(lanes("c", die_if=str(broken), boot_s=1), **ONE_AT_A_TIME)
        rollout = box.start("rollout", "--shape", shape)
        next(line for line in rollout.stderr if "healthy after" in line)
        broken.touch()
        assert "fallen off the bus" in rollout.communicate()[0]
        assert (rollout.returncode, box.status()["release"], mark_of(users.settle())) == (1, second["release"], "b")
    assert users.failed() == []
    assert {mark_of(reply) for reply in users.replies} == {"a", "b", "c"}  # the first of c had passed all its checks


@pytest.mark.drill
def test_adding_and_removing_replicas_restarts_no_other_and_a_restart_takes_them_in_turn(box):
    box.roll_out({"chat": signing_lane(box, "a")}, **ONE_AT_A_TIME)
    first = box.pids()
    with Users(box.url, long_tokens=30) as users:
        box.roll_out({"chat": signing_lane(box, "a", replicas=3)}, **ONE_AT_A_TIME)
        three = {name: seen.pid for name, seen in read_box().instances.items()}
        assert (len(three), three["chat"]) == (4, first["chat"])
        assert list(box.run("logs", "--lane", "chat")["logs"]) == ["chat", "chat.R2", "chat.R3"]
        assert list(box.run("logs", "--lane", "chat.R1")["logs"]) == ["chat"]
        box.run("restart", "--lane", "chat")
        assert {seen.pid for seen in read_box().observed} & set(three.values()) == {three["gateway"]}
        box.run("accept")
        for mark, count in (("b", 1), ("c", 2)):
            box.roll_out({"chat": signing_lane(box, mark, replicas=count)}, gateway={"hold_s": 0})
            assert len(read_box().observed) == count + 1
    assert users.failed() == []


@pytest.mark.drill
def test_the_watcher_finds_a_hung_replica_behind_a_sound_one_and_restarts_it_alone(box):
    box.watch = {"hung_after_s": 3}
    box.roll_out({"chat": signing_lane(box, "a", replicas=2)})
    first = read_box().instances["chat"].pid
    with Users(box.url, long_tokens=30) as users:
        box.signal("chat.R2", signal.SIGUSR1)
        wait_until(lambda: happened("restarted", "chat.R2"))
    assert ([event.lane for event in happened("hung")], read_box().instances["chat"].pid) == (["chat.R2"], first)
    assert users.failed() == []


@pytest.mark.drill
def test_a_replica_that_answers_wrongly_is_not_covered_by_a_sound_one(box):
    box.roll_out({"chat": box.fake_lane(replicas=2)})
    requests.post(f"http://127.0.0.1:{read_box().instances['chat.R2'].ports[0]}/script", json={"answer": "Lyon"})
    assert list(failed(box.run("accept", code=1))) == ["chat.R2.known_answer.1"]
    assert next(iter(failed(box.run("accept", "--url", box.url, code=1)))) == "chat.R2.known_answer.1"
    box.run("accept", "--waive", "chat.known_answer", "--reason", "a test")


@pytest.mark.drill
def test_an_ab_measures_all_replicas_of_each_arm(box):
    lane = box.fake_lane({"token_s": 0.005}, memory={"resident_gib": 0.05})
    ab = {"depth_tokens": 300, "gen_tokens": 24, "concurrency": 4, "rounds": 2}
    live = box.roll_out({"chat": lane}, arms={"two": {"lane": "chat", "replicas": 2}}, ab=ab)
    process = box.start("ab", "--arms", "chat,two", "--yes")
    said = "".join(process.communicate())
    assert ("two: PASS  chat.R2.known_answer.1" in said, "round 2 of two" in said) == (True, True), said
    assert box.status()["release"] == live["release"]


@pytest.mark.drill
def test_a_rollback_after_a_killed_driver_keeps_a_replica_serving(box):
    old = box.roll_out({"chat": signing_lane(box, "a", replicas=2)}, **ONE_AT_A_TIME)
    with Users(box.url, long_tokens=30) as users:
        shape = box.shape({"chat": signing_lane(box, "b", {"boot_s": 2}, replicas=2)}, **ONE_AT_A_TIME)
        rollout = box.start("rollout", "--shape", shape)
        next(line for line in rollout.stderr if "boot chat.R2" in line)
        rollout.kill()
        rollout.communicate()
        assert (box.run("rollback")["live"], mark_of(users.settle())) == (old["release"], "a")
    assert users.failed() == []


@pytest.mark.drill
def test_a_new_replica_that_dies_under_users_stops_the_roll_before_the_next_old_one_goes(box):
    box.roll_out({"chat": signing_lane(box, "a", replicas=3)}, **ONE_AT_A_TIME)
    last = read_box().instances["chat.R3"].pid
    shape = box.shape({"chat": signing_lane(box, "b", {"boot_s": 2}, replicas=3)}, **ONE_AT_A_TIME)
    rollout = box.start("rollout", "--shape", shape, "--json")
    next(line for line in rollout.stderr if "boot chat.R2" in line)
    box.signal("chat", signal.SIGKILL)
    assert list(failed(json.loads(rollout.communicate()[0]))) == ["chat.stayed_up"]
    assert read_box().instances["chat.R3"].pid == last
