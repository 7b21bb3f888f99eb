"""Whatever goes wrong, the box ends on a release that serves."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from seatrial.base import paths
from seatrial.box.live import read_box
from seatrial.box.state import load_state
from seatrial.scripts.check_evidence import check_evidence
from tests.support import fake_tool
from tests.support.box import assert_restored, compose_as_a_drill, failed, unavailable
from tests.support.servers import wait_until


def slow_rollout(box, **options):
    driver = box.start(
        "rollout", "--shape", box.shape({"chat": box.fake_lane({"boot_s": 2})}), "--json", "--yes", **options
    )
    wait_until(lambda: (run := load_state().run) and run.step == "boot chat")
    return driver


@pytest.mark.parametrize(
    ("script", "check"),
    [({"die_in_boot": "RuntimeError: no"}, "retry chat"), ({"die_on_decode": True}, "chat.known_answer.1")],
)
@compose_as_a_drill
def test_a_lane_that_dies_in_boot_or_after_health_is_rolled_back(either_box, script, check):
    box = either_box
    old = box.roll_out()
    result = box.roll_out({"chat": box.fake_lane(script)}, code=1)
    assert list(failed(result)) == [check]
    assert_restored(box, old, result)
    assert check_evidence().problems == []


@compose_as_a_drill
def test_only_what_changed_restarts(either_box):
    box = either_box
    lanes = {"chat": box.fake_lane(), "embed": box.fake_lane(task="embed")}
    box.roll_out(lanes)
    before = box.pids()
    box.run("plan", "--shape", box.shape(lanes), "--check")
    box.roll_out(lanes)
    assert box.pids() == before

    lanes["embed"]["context"] = 256
    plan = box.run("plan", "--shape", box.shape(lanes), "--check", code=1)
    assert plan["differences"] == ["lanes.embed.context: 1024 -> 256"]
    assert [change["action"] for change in plan["changes"]] == ["keep", "restart", "keep"]
    box.roll_out(lanes)
    assert [name for name, pid in box.pids().items() if pid != before[name]] == ["embed"]


@compose_as_a_drill
def test_a_restore_uses_the_secret_that_was_working(either_box, monkeypatch):
    box = either_box
    lanes = {"chat": box.fake_lane({"needs": {"MY_TOKEN": "the-right-one"}}, secrets=["MY_TOKEN"])}
    monkeypatch.setenv("MY_TOKEN", "the-right-one")
    old = box.roll_out(lanes)
    monkeypatch.setenv("MY_TOKEN", "the-wrong-one")
    assert_restored(box, old, box.roll_out(lanes, code=1))
    monkeypatch.delenv("MY_TOKEN")
    assert box.roll_out()["verdict"] == "pass"


@compose_as_a_drill
def test_a_failed_rollout_takes_its_new_key_away_again(either_box, monkeypatch):
    box = either_box
    old = box.roll_out()
    monkeypatch.setenv("SEATRIAL_API_KEY", "no-client-has-this")
    result = box.roll_out({"chat": box.fake_lane({"answer": "Lyon"})}, code=1)
    assert_restored(box, old, result)


@pytest.mark.parametrize("command", [["seatrial", "rollback"], ["seatrial.scripts.boot_release"]])
def test_so_does_undoing_a_killed_one(box, monkeypatch, command):
    box.roll_out()
    monkeypatch.setenv("SEATRIAL_API_KEY", "no-client-has-this")
    driver = box.start("rollout", "--shape", box.shape({"chat": box.fake_lane({"hangs": True})}))
    wait_until(lambda: (run := load_state().run) and run.step == "accept")
    driver.kill()
    driver.communicate()
    subprocess.run([sys.executable, "-m", *command], capture_output=True, check=True)
    assert box.ask() == "Paris."


def test_undoing_a_killed_rollout_does_not_boot_what_was_taken_down(box):
    box.roll_out()
    box.run("down")
    driver = slow_rollout(box)
    driver.kill()
    driver.communicate()
    box.run("rollback")
    status = box.run("status")
    assert (status["release"], status["drift"], status["interrupted"]) == (None, [], None)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_restores_and_a_second_does_not_stop_that(box, number):
    old = box.roll_out({"chat": box.fake_lane({"boot_s": 0.5})})
    driver = slow_rollout(box)
    while driver.poll() is None and load_state().run:
        driver.send_signal(number)
        step = getattr(load_state().run, "step", None)
        wait_until(lambda step=step: getattr(load_state().run, "step", None) != step)
        if getattr(load_state().run, "step", "prove") == "prove":
            break
    result = json.loads(driver.communicate()[0])
    assert driver.returncode == 130
    assert_restored(box, old, result)


def test_two_rollouts_at_once(box):
    first = slow_rollout(box)
    first.send_signal(signal.SIGSTOP)
    try:
        error = box.roll_out(code=3)["error"]
        assert box.run("status", code=3)["step"] == "boot chat"
    finally:
        first.send_signal(signal.SIGCONT)
    assert f"(pid {first.pid}) since 20" in error
    assert "for the rollout of scratch" in error
    assert json.loads(first.communicate()[0])["verdict"] == "pass"


def test_a_closed_terminal_does_not_stop_a_run(box):
    terminal, theirs = pty.openpty()
    driver = slow_rollout(box, stdin=theirs, stdout=theirs, stderr=theirs)
    for descriptor in (terminal, theirs):
        os.close(descriptor)
    driver.send_signal(signal.SIGHUP)
    assert box.run("follow")["verdict"] == "pass"
    assert driver.wait() == 0


def test_a_terminal_is_asked_before_live_lanes_stop(box):
    box.roll_out()
    before = box.pids()
    terminal, theirs = pty.openpty()
    os.write(terminal, b"n\n")
    driver = box.start("rollout", "--shape", box.shape({"chat": box.fake_lane(context=256)}), stdin=theirs)
    assert "restart chat" in driver.communicate()[1]
    assert (driver.returncode, box.pids()) == (2, before)


def test_a_detached_run_is_followed_to_its_exit_code(box):
    box.command = [Path(sys.executable).with_name("seatrial")]
    (box.folder / "random.py").write_text("raise SystemExit('a script in the current folder was imported')")
    old = box.roll_out()
    detached = box.roll_out({"chat": box.fake_lane({"answer": "Lyon", "boot_s": 1})}, "--detach")
    followed = box.run("follow", code=1)
    assert followed["transcript"] == detached["transcript"]
    assert box.run("status")["release"] == old["release"]


@pytest.fixture
def small_disk(tmp_path):
    """The home and the evidence on a disk of 8 MiB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        unavailable("mounting a small disk needs root")
    for name in ("home", "evidence"):
        (disk / name).mkdir()
        (tmp_path / name).symlink_to(disk / name)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("has_reserve", [True, False])
def test_down_on_a_full_disk_leaves_nothing_marked_live(small_disk, box, has_reserve):
    box.roll_out()
    if not has_reserve:
        (paths.home() / "reserve").unlink()
    fill(small_disk)
    box.run("down")
    assert (load_state().live, len(load_state().accepted)) == (None, 1)


def test_a_full_disk_loses_no_box(small_disk, box):
    old = box.roll_out()
    filling = box.fake_lane({"fill": str(small_disk / "filler")})
    result = box.roll_out({"chat": filling}, code=3)
    assert "No space left" in failed(result)["boot chat"]
    assert_restored(box, old, result)

    before = box.pids()
    assert "No space left" in failed(box.roll_out({"chat": box.fake_lane(context=256)}, code=3))["preflight"]
    assert box.pids() == before
    (small_disk / "filler").unlink()


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["seatrial", "rollback"], 3),
        (["seatrial.scripts.boot_release"], 0),
        (["seatrial", "ab", "--arms", "chat,wide", "--shape", "arms.toml"], 3),
        (["seatrial.scripts.accuracy_bench", "--arm", "wide", "--shape", "arms.toml"], 3),
    ],
    ids=["rollback", "boot", "ab", "accuracy"],
)
def test_a_killed_run_is_recovered_on_a_full_disk(small_disk, box, command, code, monkeypatch):
    fake_tool.install(box.folder / "bin", monkeypatch)
    box.shape(name="arms", arms={"wide": {"lane": "chat", "context": 2048}})
    box.roll_out()
    driver = slow_rollout(box)
    driver.kill()
    driver.communicate()
    fill(small_disk)
    assert subprocess.run([sys.executable, "-m", *command], capture_output=True).returncode == code
    assert box.ask() == "Paris."
    assert box.run("status")["interrupted"] is None
    (small_disk / "filler").unlink()


def test_the_unit_boots_without_an_evidence_folder(box, monkeypatch):
    box.roll_out()
    os.kill(box.pids()["chat"], signal.SIGKILL)
    monkeypatch.setenv("SEATRIAL_EVIDENCE", str(box.folder / "fake.gguf" / "evidence"))
    subprocess.run([sys.executable, "-m", "seatrial.scripts.boot_release"], capture_output=True, check=True)
    assert box.ask() == "Paris."


def test_a_gateway_that_dies_during_the_restore_does_not_end_it(box):
    old = box.roll_out({"chat": box.fake_lane({"ttft_s": 0.5})})
    driver = box.start("rollout", "--shape", box.shape({"chat": box.fake_lane({"answer": "Lyon"})}), "--json")
    wait_until(lambda: (run := load_state().run) and "prove" in run.step)
    box.signal("gateway", signal.SIGKILL)
    result = json.loads(driver.communicate()[0])
    assert driver.returncode == 1
    assert_restored(box, old, result)


def test_a_gateway_that_dies_during_a_long_boot_is_back_before_that_boot_would_end(box):
    old = box.roll_out({"chat": box.fake_lane()})
    old_pid = box.pids()["chat"]
    driver = box.start("rollout", "--shape", box.shape({"chat": box.fake_lane({"boot_s": 600})}), "--json")
    wait_until(lambda: any(seen.name == "chat" and seen.pid != old_pid for seen in read_box().observed))
    box.signal("gateway", signal.SIGKILL)
    result = json.loads(driver.communicate()[0])
    assert driver.returncode == 3
    assert "The gateway died while chat was booting" in str(result["checks"])
    assert_restored(box, old, result)


def test_a_gateway_that_dies_during_a_restart_does_not_cost_the_lane(box):
    box.roll_out({"chat": box.fake_lane({"ttft_s": 0.5})})
    driver = box.start("restart", "--lane", "chat", "--yes")
    wait_until(lambda: (run := load_state().run) and run.step == "verify chat")
    time.sleep(0.3)
    box.signal("gateway", signal.SIGKILL)
    driver.communicate()
    assert (driver.returncode, box.ask()) == (0, "Paris.")
