"""Three hosts behind real sshd. Each is a home of its own on this machine."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from seatrial.base import paths
from seatrial.evidence.reader import read_records
from tests.support.box import ScratchBox
from tests.support.servers import wait_until
from tests.support.sshd import sshd
from tests.support.targets import write_target

HAS_SEATRIAL = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
# It can import the dependencies, so that its pip needs no index. It cannot import Seatrial.
LACKS_SEATRIAL = {"PATH": "/usr/bin:/bin", "PYTHONPATH": sysconfig.get_path("purelib"), "PIP_NO_INDEX": "1"}


class FleetHost(ScratchBox):
    def __init__(self, folder, name, server, env):
        super().__init__(folder)
        self.name, self.server, self.home = name, server, folder / f"{name}'s home"
        env = env | {"SEATRIAL_HOME": str(self.home), "SEATRIAL_CACHE": str(paths.cache())}
        self.entry = {"ssh": server.destination, "ssh_args": server.ssh_args, "env": env, "shape": f"./{name}.toml"}
        self.entry["python"] = sys.executable
        self.serve()

    def serve(self, script=None, **keys):
        self.shape({"chat": self.fake_lane(script, **keys)}, name=self.name)

    def own(self, task):
        env = os.environ | {"SEATRIAL_HOME": str(self.home)}
        return json.loads(subprocess.run([*self.command, task, "--json"], env=env, capture_output=True).stdout)

    def state(self):
        return json.loads((self.home / "state.json").read_text())


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as stack:
        made = []
        for name, env in zip("abc", (HAS_SEATRIAL, HAS_SEATRIAL, LACKS_SEATRIAL), strict=True):
            made.append(FleetHost(tmp_path, name, stack.enter_context(sshd(tmp_path / f"sshd-{name}")), env))
            stack.callback(made[-1].own, "down")
        yield made


def declare(hosts, **keys):
    write_target(fleet={"hosts": {host.name: host.entry for host in hosts}, **keys})


def actions(box, *flags, code=0):
    return {name: step["action"] for name, step in box.run("fleet.plan", *flags, code=code)["hosts"].items()}


def test_a_fleets_life(box, hosts):
    a, b, c = hosts
    declare(hosts, canary="b", batch=2)
    assert actions(box, "--check", "--out", "plan.json", code=1) == dict.fromkeys("bac", "add")
    assert not c.home.exists()
    assert sorted(box.run("fleet.apply", "--plan", "plan.json")["changed"]) == ["a", "b", "c"]
    assert [host.ask() for host in hosts] == ["Paris."] * 3
    assert [(host.home / "venv").exists() for host in hosts] == [False, False, True]
    records, problems = read_records(box.evidence / "hosts")
    assert ({name[0]: each["verdict"] for name, each in records.items()}, problems) == (
        dict.fromkeys("abc", "pass"),
        [],
    )

    booted = [host.state()["booted"] for host in hosts]
    assert actions(box, "--check", "--out", "plan.json") == dict.fromkeys("bac", "keep")
    assert box.run("fleet.apply")["changed"] == []
    assert [host.state()["booted"] for host in hosts] == booted

    os.kill(booted[0]["chat"]["pid"], signal.SIGKILL)
    assert "drift: chat" in box.text("fleet.status", code=1)
    assert "a: action" in box.run("fleet.apply", "--plan", "plan.json", code=1)["error"]
    assert box.run("fleet.apply")["changed"] == ["a"]
    assert a.ask() == "Paris."

    before = [a.state(), c.state()]
    for host in hosts:
        host.serve({"answer": "Lyon"}, context=2048)
    assert "lanes.chat.context: 1024 -> 2048" in box.text("fleet.plan")
    assert box.run("fleet.apply", code=1)["untouched"] == ["a", "c"]
    assert ([a.state(), c.state()], b.ask()) == (before, "Paris.")

    for host in hosts:
        host.serve()
    declare([a, b], readonly=True)
    assert "readonly" in box.run("fleet.apply", "--yes", code=1)["error"]
    b.name = "renamed"
    b.entry["env"]["SEATRIAL_HOME"] += "/"  # the same box by another address is not removed
    declare([a, b])
    assert "needs --yes" in box.run("fleet.apply", code=2)["error"]
    box.run("fleet.apply", "--yes")
    assert (c.own("status")["release"], b.ask(), actions(box)) == (None, "Paris.", {"a": "keep", "renamed": "keep"})

    audited = [json.loads(line) for line in (paths.home() / "audit.jsonl").read_text().splitlines()]
    assert [each["event"] for each in audited if each["subject"] == "c"] == ["install", "rollout", "outcome", "down"]
    box.run("report")
    assert 'id="Fleet"' in (box.evidence / "report.html").read_text()


@pytest.mark.drill
def test_a_host_finishes_alone_when_its_connection_is_cut_and_is_unknown_meanwhile(box, hosts):
    a, b, _ = hosts
    gate = box.folder / "gate"
    waiting = f'while [ ! -e {shlex.quote(str(gate))} ]; do sleep 0.1; done; exec "$@"'
    a.serve(command=["sh", "-c", waiting, "sh", *a.fake_lane()["command"]])
    declare([a, b], timeout="10s")
    applying = box.start("fleet.apply", "--json")
    wait_until(lambda: (a.home / "state.json").exists() and (a.state()["run"] or {}).get("step") == "boot chat")
    server = psutil.Process(a.server.pid)
    server.suspend()
    for connection in server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if connection.name().startswith("sshd"):
                connection.kill()
    argv = a.server.args
    server.kill()
    result = json.loads(applying.communicate(timeout=120)[0])
    assert (applying.returncode, result["untouched"]) == (3, ["b"])
    assert actions(box, code=3) == {"a": "unknown", "b": "add"}

    gate.touch()
    wait_until(lambda: a.state()["live"] and not a.state()["run"])
    assert a.ask() == "Paris."
    with subprocess.Popen(argv) as again:
        try:
            assert box.run("fleet.apply")["changed"] == ["b"]
        finally:
            again.terminate()
    assert [each["verdict"] for each in read_records(box.evidence / "hosts" / "a")[0].values()] == ["pass"]


def test_rollout_with_host_sends_the_shapes_files(box, hosts, monkeypatch):
    a, wrapper = hosts[0], box.folder / "bin" / "ssh"
    exports = " ".join(shlex.quote(f"{name}={value}") for name, value in a.entry["env"].items())
    (box.folder / "sshd-a" / ".bashrc").write_text(f"echo Welcome; export {exports}\n")
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([shutil.which("ssh"), *a.server.ssh_args])} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    (box.folder / "note.txt").write_text("sent")
    a.serve(mounts=[{"source": "./note.txt", "target": "/note"}])
    result = box.run("rollout", "--host", a.server.destination, "--shape", "./a.toml")
    assert Path(result["transcript"]).is_relative_to(box.evidence / "hosts")
    assert (a.ask(), next(a.home.glob("sent/*/note.txt")).read_text()) == ("Paris.", "sent")
    assert box.run("status")["release"] is None


def test_a_host_that_left_is_not_stopped_if_it_serves_anothers_release_and_can_be_forgotten(box, hosts):
    a, b, _ = hosts
    declare([a, b])
    box.run("fleet.apply")
    Path("mission.target.toml").rename("other.toml")
    a.serve(context=2048)
    Path("other.toml").write_text(Path("other.toml").read_text().partition("[fleet.hosts.b]")[0])
    box.run("fleet.apply", "--target", "other.toml")
    declare([])
    b.server.terminate()
    assert "--forget b" in box.text("fleet.plan", code=3)
    box.run("fleet.apply", "--yes", "--forget", "b")
    assert (a.ask(), actions(box)) == ("Paris.", {})
