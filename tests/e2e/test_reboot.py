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
from tests.support.box import unavailable
from tests.support.image import ensure_image
from tests.support.servers import wait_until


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


def run_unit(box):
    """As systemd would: its own command, with its own environment and nothing else."""
    settings = [line.partition("=") for line in box.text("unit").replace("%%", "%").splitlines()]
    env = dict(shlex.split(value)[0].split("=", 1) for key, _, value in settings if key == "Environment")
    [argv] = [shlex.split(value) for key, _, value in settings if key == "ExecStart"]
    return json.loads(subprocess.run([*argv, "--json"], env=env, cwd="/", check=True, stdout=subprocess.PIPE).stdout)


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
