"""One lane over three boxes, behind real sshd, on the scripted engine. tests/vllm has the same path on real vLLM."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from seatrial.base.errors import CouldNotRun
from seatrial.box.live import read_box
from seatrial.runtimes.node_calls import ask_worker
from seatrial.runtimes.nodes import part_for_worker, started_nodes
from tests.support.box import compose_as_a_drill, failed, steps
from tests.support.networks import new_network, on_network_of
from tests.support.nodes import node_of, processes_with, worker_boxes
from tests.support.servers import free_port, wait_until
from tests.support.watching import happened


@pytest.fixture
def workers(tmp_path, box):
    with worker_boxes(tmp_path, 2) as boxes:
        yield boxes
        box.take_down()  # while they can still be reached


def lanes(box, workers, mark, script=None, **keys):
    (box.folder / "model").mkdir(exist_ok=True)
    if not (weights := box.folder / "model" / "model.safetensors").exists():
        weights.write_bytes(b"weights")
    own = {"engine": "vllm", "model": "./model", "memory_fraction": 0.01, "memory": {"resident_gib": 0.1}}
    own |= {"workers": [worker.entry for worker in workers], "args": {"tp": len(workers) + 1}}
    return {"chat": box.fake_lane(script, **own | {"env": {"OF": f"{box.folder} {mark}"}} | keys)}


def running(box, mark):
    return processes_with("OF", f"{box.folder} {mark}")


@compose_as_a_drill
def test_three_nodes_boot_as_one_and_a_worker_killed_in_a_rollout_restores_them(either_box, workers):
    box = either_box
    old = box.roll_out(lanes(box, workers, "old"))
    checks = {check["name"]: check for check in old["checks"]}
    assert {"chat.workers", "chat.N1.image", "chat.N2.weights", "chat.N2.budget"} < set(checks)
    assert [end["name"] for end in checks["chat.link"]["figures"]["ends"]] == ["lo"] * 3
    assert len(json.loads(Path(old["record"]).read_text())["services"]["chat"]["link"]) == 3
    assert box.ask() == "Paris."
    nodes = box.status()["lanes"]["chat"]["workers"]
    assert [(node["box"], node["state"]) for node in nodes] == [(w.server.destination, "running") for w in workers]
    logs = box.run("logs", "--lane", "chat")["logs"]
    assert [f"rank {rank} on lo" in log for rank, log in enumerate(logs.values())] == [True] * 3

    rollout = box.start("rollout", "--shape", box.shape(lanes(box, workers, "new", {"ttft_s": 2})), "--json")
    next(line for line in rollout.stderr if "healthy after" in line)
    node_of(2, "OF", f"{box.folder} new").kill()  # the head goes on answering, as if nothing had happened
    rejected = json.loads(rollout.communicate(timeout=300)[0])
    assert failed(rejected) == {"chat.stayed_up": f"its node on {workers[1].server.destination} is not running"}
    assert (rejected["live"], box.ask()) == (old["release"], "Paris.")
    assert (running(box, "new"), len(running(box, "old"))) == ([], 3)

    box.take_down()
    assert running(box, "old") == []
    assert workers[0].run("status")["hosted"] == []


@pytest.mark.drill
def test_a_dead_worker_is_a_dead_lane_and_the_watcher_restarts_every_node(box, workers):
    box.watch = {"hung_after_s": 20}
    box.roll_out(lanes(box, workers, "old"))
    before = running(box, "old")
    assert [node["state"] for node in box.run("top", "--once")["lanes"]["chat"]["workers"]] == ["running"] * 2
    node_of(1, "OF", f"{box.folder} old").kill()
    wait_until(lambda: happened("restarted", "chat"), 120)
    assert happened("died", "chat")
    assert (box.ask(), len(running(box, "old")), set(before) & set(running(box, "old"))) == ("Paris.", 3, set())

    serving = running(box, "old")
    workers[0].server.terminate()
    wait_until(lambda: happened("unreachable", "chat"))
    assert "cannot be reached" in str(box.run("status", code=1)["drift"])
    assert (box.ask(), running(box, "old")) == ("Paris.", serving)
    assert "may still run on" in box.run("down", code=3)["may_still_run"][0]
    assert (len(running(box, "old")), box.run("status", code=1)["verdict"]) == (1, "fail")
    shutil.rmtree(box.folder / "home" / "nodes")


@pytest.mark.drill
def test_nothing_stops_for_a_worker_that_differs_is_taken_or_cannot_be_reached(box, workers, tmp_path, monkeypatch):
    one = workers[:1]
    old, pids = box.roll_out(lanes(box, one, "old")), box.pids()

    def refused(code, *flags, **keys):
        result = box.roll_out(lanes(box, workers, "new", **keys), *flags, code=code)
        assert not [step for step in steps(result) if step.startswith(("stop", "boot"))]
        assert (result["live"], box.pids()) == (old["release"], pids)
        return failed(result)

    (workers[1].home / "hosted").mkdir(parents=True)
    (workers[1].home / "hosted" / "version").write_text("0.29.0")
    assert "it has version 0.29.0, and this box has version 0.32.0" in refused(1)["chat.N2.image"]
    (workers[1].home / "hosted" / "version").unlink()
    assert "share no IPv4 network on nothing0" in refused(1, link="nothing0")["chat.link"]
    twice = [one[0].entry, one[0].entry | {"python": "python"}]
    assert (
        "the same box"
        in failed(
            box.roll_out(
                lanes(box, workers, "new") | {"chat": lanes(box, workers, "new")["chat"] | {"workers": twice}}, code=1
            )
        )["chat.link"]
    )

    with monkeypatch.context() as patch:
        patch.setenv("SEATRIAL_HOME", str(tmp_path / "another head"))
        assert (
            "runs a node for"
            in failed(box.roll_out(lanes(box, one, "other"), gateway={"port": free_port()}, code=1))["chat.workers"]
        )
    workers[1].server.terminate()
    assert "must log in without a prompt" in refused(3)["chat.workers"]


@pytest.mark.drill
def test_a_worker_takes_only_a_rollout_of_its_own_that_leaves_its_node_room(box, workers):
    worker, total_gib = workers[0], os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    box.roll_out(lanes(box, [worker], "old", memory={"resident_gib": total_gib * 0.4}))

    def own(gib):
        lane = box.fake_lane(memory={"resident_gib": gib})
        return box.shape({"own": lane}, name="own", gateway={"port": free_port()})

    assert (
        "may take that node's memory"
        in failed(worker.run("rollout", "--shape", own(total_gib * 0.6), code=1))["budget"]
    )
    worker.run("rollout", "--shape", own(0.1))
    assert (len(worker.run("status")["hosted"]), box.ask()) == (1, "Paris.")
    assert box.status()["verdict"] == "pass"


@pytest.mark.drill
def test_a_workers_failed_boot_is_explained_from_its_own_log(box, workers):
    result = box.roll_out(lanes(box, workers, "new", {"worker_dies": "2"}), code=1)
    assert "NCCL error: unhandled system error" in failed(result)["retry chat"]
    assert running(box, "new") == []


@pytest.mark.drill
def test_a_restart_compares_the_nodes_again_and_a_start_that_comes_after_its_stop_starts_nothing(box, workers):
    box.roll_out(lanes(box, workers[:1], "old"))
    nodes, live = started_nodes("chat")[0], read_box().live
    (workers[0].home / "hosted" / "version").write_text("0.29.0")
    assert "it has version 0.29.0" in str(failed(box.run("restart", "--lane", "chat", code=4)))
    late = part_for_worker(live, live.services["chat"]) | {"boot": nodes.boot, "identity": {}}
    with pytest.raises(CouldNotRun, match="called this start off"):
        ask_worker(nodes.workers[0], "node_start", **late)
    assert running(box, "old") == []


@pytest.mark.drill
def test_boxes_on_two_networks_take_the_link_that_works_and_are_warned_that_it_is_slow(box, tmp_path):
    with new_network() as head, new_network() as other, on_network_of(head), worker_boxes(tmp_path, 1) as workers:
        there = f"nsenter --target {other} --net"
        for name, subnet in (("unplugged", "10.1.0"), ("cable", "10.2.0")):
            ends = (f"ip address add {subnet}.1/24 dev {name}", f"{there} ip address add {subnet}.2/24 dev {name}")
            for line in (
                f"ip link add {name} up type veth peer {name} netns {other}",
                *ends,
                f"{there} ip link set {name} up",
            ):
                subprocess.run(line.split(), check=True)
        subprocess.run(f"{there} ip route add blackhole 10.1.0.1".split(), check=True)
        (program := tmp_path / "bin" / "seatrial").parent.mkdir()
        program.write_text(f'#!/bin/sh\nexec {there} {shlex.join(box.command)} "$@"\n')
        program.chmod(0o755)
        workers[0].entry["env"]["PATH"] = f"{program.parent}:{os.environ['PATH']}"

        refused = box.roll_out(lanes(box, workers, "old", link="unplugged"), code=1)
        assert "10.1.0.2 cannot connect to 10.1.0.1" in failed(refused)["chat.link"]
        checks = {check["name"]: check["detail"] for check in box.roll_out(lanes(box, workers, "old"))["checks"]}
        assert checks["chat.link"].startswith("cable (10.2.0.1) to cable (10.2.0.2)")
        assert ("no RDMA. Warning: that is a slow link" in checks["chat.link"], box.ask()) == (True, "Paris.")
        assert {node.environ()["VLLM_HOST_IP"] for node in running(box, "old")} == {"10.2.0.1", "10.2.0.2"}
        box.take_down()
