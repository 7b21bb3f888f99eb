"""The systemd unit's command, after Docker has restarted every container at once."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from seatrial.base import runner
from seatrial.box.watcher import watcher_status
from tests.support.box import unavailable
from tests.support.image import ensure_image
from tests.support.servers import wait_until
from tests.support.watching import happened


@contextmanager
def docker_engine(folder):
    argv = ["dockerd", "--host", os.environ["DOCKER_HOST"], "--pidfile", f"{folder}/pid"]
    argv += ["--data-root", f"{folder}/data", "--exec-root", f"{folder}/exec"]
    argv += ["--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as engine:
        try:
            wait_until(lambda: runner.attempt(["docker", "ps"]) is not None)
            yield
        finally:
            engine.terminate()


def start_unit(box):
    """As systemd would: its own command, with its own environment and nothing else."""
    settings = [line.partition("=") for line in box.text("unit").replace("%%", "%").splitlines()]
    env = dict(shlex.split(value)[0].split("=", 1) for key, _, value in settings if key == "Environment")
    [argv] = [shlex.split(value) for key, _, value in settings if key == "ExecStart"]
    return subprocess.Popen([*argv, "--json"], env=env, cwd="/", stdout=subprocess.PIPE)


def run_unit(box):
    """For a release with no watcher, the unit boots it and ends."""
    unit = start_unit(box)
    result = json.loads(unit.communicate()[0])
    assert unit.returncode == 0
    return result


@pytest.mark.drill
def test_after_a_restart_of_docker_the_unit_boots_in_order(box, compose_command, monkeypatch):
    if os.geteuid() != 0 or not shutil.which("dockerd"):
        unavailable("restarting a Docker engine of the test's own needs root and dockerd")
    box.runtime = "compose"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a socket's path must be short
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/sock")
        with docker_engine(folder):
            ensure_image()
            box.roll_out({"a": box.fake_lane(), "b": box.fake_lane({"boot_s": 1})}, boot_order=["b", "a"])
        with docker_engine(folder):
            try:
                assert "restarted since" in box.run("status", code=1)["drift"][0]
                record = json.loads(Path(run_unit(box)["record"]).read_text())
                assert [step["name"] for step in record["steps"][2:]] == ["boot b", "boot a", "prove"]
                status = box.run("status")
                assert status["lanes"]["b"]["started_at"] < status["lanes"]["a"]["started_at"]
                assert box.ask("a") == "Paris."
            finally:
                box.run("down")


@pytest.mark.drill
def test_after_a_restart_of_docker_the_watcher_boots_in_order_and_lets_lanes_sleep(box, compose_command, monkeypatch):
    if os.geteuid() != 0 or not shutil.which("dockerd"):
        unavailable("restarting a Docker engine of the test's own needs root and dockerd")
    box.runtime, box.watch = "compose", None
    lanes = {"a": box.fake_lane(), "b": box.fake_lane({"boot_s": 1}), "c": box.fake_lane(on_demand=True)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/sock")
        with docker_engine(folder):
            ensure_image()
            box.roll_out(lanes, boot_order=["b", "a", "c"])
        with docker_engine(folder):
            try:
                wait_until(lambda: happened("restarted", "a"))
                status = box.run("status")
                assert status["lanes"]["b"]["started_at"] < status["lanes"]["a"]["started_at"]
                assert (status["lanes"]["c"]["state"], box.ask("a"), box.ask("c")) == ("asleep", "Paris.", "Paris.")
            finally:
                box.run("down")


def test_the_unit_becomes_the_watcher_and_stays_it_through_a_rollout_until_down(box):
    box.watch = None
    box.roll_out()
    for pid in (watcher_status().pid, *box.pids().values()):  # as a power cut would
        os.kill(pid, signal.SIGKILL)
    unit = start_unit(box)
    wait_until(lambda: happened("restarted", "chat"))
    assert (box.ask(), box.status()["watcher"]["pid"]) == ("Paris.", unit.pid)
    box.roll_out({"chat": box.fake_lane(context=2048)})
    os.kill(box.pids()["chat"], signal.SIGKILL)
    assert (box.ask(), watcher_status().pid) == ("Paris.", unit.pid)
    assert "stopped" in box.run("down")
    assert (unit.wait(), watcher_status().state) == (0, "off")


def test_the_unit_restarts_dead_processes_and_leaves_live_ones(box):
    assert run_unit(box) == {"release": None}
    box.roll_out()
    before = box.pids()
    os.kill(before["chat"], signal.SIGKILL)
    assert run_unit(box)["verdict"] == "pass"
    assert [name for name, pid in box.pids().items() if pid != before[name]] == ["chat"]


def test_systemd_accepts_the_unit(box, monkeypatch):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    monkeypatch.setenv("SEATRIAL_EVIDENCE", str(box.folder / '100% "odd" $path'))
    Path("seatrial.service").write_text(box.text("unit"))
    done = subprocess.run(["systemd-analyze", "verify", "./seatrial.service"], capture_output=True, text=True)
    assert (done.returncode, "seatrial.service" in done.stderr) == (0, False)
