"""What answers, and what the evidence names, is the process that Seatrial started."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from seatrial.base import paths
from seatrial.client.api import is_healthy
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from tests.support.box import IMAGE, failed
from tests.support.servers import FAKE_ENGINE, free_port, wait_until
from tests.support.watching import happened


@contextmanager
def stranger(port, **script):
    argv = [sys.executable, FAKE_ENGINE, "--alias", "chat", "--ctx-size", "1024", "--port", str(port)]
    with subprocess.Popen(argv, env=os.environ | {"FAKE": json.dumps(script)}) as process:
        try:
            wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}/health"))
            yield process
            assert process.poll() is None, "Seatrial ended a process that it did not start"
        finally:
            process.kill()


def kill_lane(box, port):
    os.kill(box.pids()["chat"], signal.SIGKILL)
    wait_until(lambda: not is_healthy(f"http://127.0.0.1:{port}/health"))


def boot(box):
    argv = [sys.executable, "-m", "seatrial.scripts.boot_release"]
    return subprocess.run(argv, cwd=box.folder, capture_output=True, text=True)


def program_of(result):
    return json.loads(Path(result["record"]).read_text())["services"]["chat"]["program"]


@pytest.fixture
def install(box, monkeypatch):
    """Put a llama-server of some version on the PATH."""
    monkeypatch.setenv("PATH", f"{box.folder / 'bin'}:{os.environ['PATH']}")
    (box.folder / "bin").mkdir()
    (box.folder / "fake.gguf").write_bytes(b"GGUF")

    def write(version):
        draft, engine = box.folder / "draft", shlex.join([sys.executable, str(FAKE_ENGINE)])
        draft.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo version: {version} && exit\nexec {engine} "$@"\n')
        draft.chmod(0o755)
        draft.replace(box.folder / "bin" / "llama-server")

    return write


def from_the_path(box, script=None):
    return {"chat": {key: value for key, value in box.fake_lane(script).items() if key != "command"}}


def test_a_stranger_on_the_port_proves_no_restore(box):
    port = free_port()
    box.roll_out({"chat": box.fake_lane({"boot_s": 1}, port=port)})
    kill_lane(box, port)
    with stranger(port):
        booted = boot(box)
        assert (booted.returncode, "is taken by another program" in booted.stdout) == (4, True)
        assert "and answers" not in box.roll_out({"chat": box.fake_lane({"answer": "Lyon"})}, code=4)["outcome"]
    assert "and answers" in boot(box).stdout


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_lane_without_a_fixed_port_moves_on_from_one_that_a_stranger_has(box, on_demand):
    box.watch = None if on_demand else box.watch
    lane = box.fake_lane({"greeting": "ours"}, **{"on_demand": True, "idle_s": 1} if on_demand else {})
    shape = box.shape({"chat": lane})
    with stranger(render_release(load_shape(str(shape))).services["chat"].port):
        box.run("rollout", "--shape", shape)
        wait_until(lambda: not on_demand or happened("slept"))
        assert box.ask(prompt="Hi") == "ours"


def test_a_stranger_that_takes_the_port_during_a_boot_is_not_the_lanes_health(box):
    port, started = free_port(), box.folder / "started"
    lane = box.fake_lane(port=port, boot_timeout_s=4, command=["sh", "-c", f"touch {started}; sleep 600; :"])
    driver = box.start("rollout", "--shape", box.shape({"chat": lane}), "--json")
    wait_until(started.exists)
    with stranger(port):
        result = json.loads(driver.communicate()[0])
    assert (result["verdict"], list(failed(result))) == ("fail", ["retry chat"])


def test_a_process_that_writes_among_the_logs_is_no_lane(box):
    box.roll_out()
    with (
        (paths.home() / "logs" / "chat.log").open("ab") as log,
        subprocess.Popen(["sleep", "600"], stdout=log) as other,
    ):
        box.run("down")
        is_spared = other.poll() is None
        other.kill()
    assert is_spared


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", 'exec "$@" >own.log 2>&1', "sh"]])
def test_a_lane_that_drops_its_environment_is_still_checked_and_stopped(box, wrapper):
    def lane(port, **script):
        command = ["env", "-i", f"FAKE={json.dumps(script)}", *wrapper, sys.executable, str(FAKE_ENGINE)]
        return {"chat": box.fake_lane(port=port, command=command, boot_timeout_s=10) | {"env": {}}}

    good, bad = free_port(), free_port()
    try:
        rejected = box.roll_out(lane(bad, answer="Lyon"), code=1)
        assert not is_healthy(f"http://127.0.0.1:{bad}/health")
        assert list(failed(rejected)) == ["chat.known_answer.1"]
        box.roll_out(lane(good))
        box.run("plan", "--shape", box.shape(lane(good)), "--check")
        box.run("down")
        assert not is_healthy(f"http://127.0.0.1:{good}/health")
    finally:
        for found in psutil.net_connections():
            if found.status == psutil.CONN_LISTEN and found.laddr.port in (good, bad):
                os.kill(found.pid, signal.SIGKILL)


def test_a_replaced_program_is_a_change_and_the_evidence_names_the_one_that_runs(box, install):
    install(1)
    box.roll_out(lanes := from_the_path(box))
    before = box.pids()
    install(2)
    plan = box.run("plan", "--shape", box.shape(lanes), "--check", code=1)
    assert plan["changes"][0]["reasons"] == ["its program changed: llama.cpp version: 1 -> llama.cpp version: 2"]
    assert program_of(box.run("accept")) == "llama.cpp version: 1"
    assert (boot(box).returncode, box.pids()) == (0, before)

    assert program_of(box.roll_out(lanes)) == "llama.cpp version: 2"
    assert [name for name, pid in box.pids().items() if pid != before[name]] == ["chat"]
    install(2)  # another build of the same version
    box.run("plan", "--shape", box.shape(lanes), "--check", code=1)
    install(3)
    outcome = box.roll_out(from_the_path(box, {"answer": "Lyon"}), code=1)["outcome"]
    assert "chat now runs on llama.cpp version: 3, not on llama.cpp version: 2" in outcome


def test_a_lane_whose_program_was_not_recorded_is_left_running(box, install, released):
    install(1)
    box.watch = None
    shape = box.shape(from_the_path(box))
    old = ["env", f"PYTHONPATH={released / 'lib'}", *box.command, "rollout", "--shape", shape]
    subprocess.run(old, check=True, capture_output=True)
    before = box.pids()
    install(2)
    assert "not recorded" in program_of(box.run("rollout", "--shape", shape))
    assert box.pids()["chat"] == before["chat"]


def test_an_image_whose_tag_has_moved_is_a_change(compose_box):
    box, tag = compose_box, f"seatrial-test-moving:{compose_box.port}"
    lanes = {"chat": box.fake_lane(image=tag)}
    subprocess.run(["docker", "tag", IMAGE, tag], check=True)
    first, before = program_of(box.roll_out(lanes)), box.pids()
    subprocess.run(["docker", "build", "--tag", tag, "-"], input=f"FROM {IMAGE}\nENV BUILD=2", text=True, check=True)
    assert program_of(box.roll_out(lanes)) != first
    assert [name for name, pid in box.pids().items() if pid != before[name]] == ["chat"]
