"""A scratch box: its own home, evidence folder and port, driven through the real command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import tomlkit

from seatrial.box.live import read_box
from seatrial.engines import llamacpp_programs
from seatrial.scripts.show_status import show_status
from seatrial.scripts.stop_release import stop_release
from tests.support.servers import FAKE_ENGINE, free_port

IMAGE = "seatrial-test-root:2"
COMMAND = [sys.executable, "-m", "seatrial"]
# For a long test of `either_box`: `make test` runs it on processes, and `nox -s drills` on Compose.
compose_as_a_drill = pytest.mark.parametrize(
    "either_box", ["box", pytest.param("compose_box", marks=pytest.mark.drill)], indirect=True
)


def unavailable(reason):
    """Skip on a user's machine. CI has promised every service, so there it is a failure."""
    (pytest.fail if os.environ.get("SEATRIAL_TEST_ALL") else pytest.skip)(reason)


class ScratchBox:
    def __init__(self, folder, runtime="process"):
        self.folder, self.runtime, self.port = folder, runtime, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.evidence = folder / "evidence"
        self.command = COMMAND
        self.watch = {"enabled": False}  # most tests break the box, and then look at what a command makes of it
        (folder / "fake.gguf").touch()

    def fake_lane(self, script=None, **keys):
        lane = {"engine": "llamacpp", "model": "./fake.gguf", "context": 1024, "accept": {"needle_tokens": []}}
        if self.runtime != "process":
            mounts = [{"source": str(FAKE_ENGINE), "target": "/fake.py"}, *keys.pop("mounts", [])]
            lane |= {"image": IMAGE, "command": ["python3", "/fake.py"], "mounts": mounts}
        else:
            lane["command"] = [sys.executable, str(FAKE_ENGINE)]
        if keys.get("task", "chat") != "chat":
            del lane["accept"]
        return lane | keys | {"env": {"FAKE": json.dumps(script or {}), **keys.get("env", {})}}

    def llamacpp_keys(self):
        """Under Compose, a lane of real llama.cpp runs this machine's build, mounted into the tests' image."""
        if self.runtime != "compose":
            return {}
        mounts = [{"source": str(llamacpp_programs.install()), "target": "/engine"}]
        return {"image": IMAGE, "command": ["/engine/bin/llama-server"], "mounts": mounts}

    def shape(self, lanes=None, name="scratch", **keys):
        gateway = {"port": self.port, "base_image": IMAGE, **keys.pop("gateway", {})}
        data = {"schema": 1, "board": "cpu", "runtime": self.runtime, "gateway": gateway, **keys}
        data = ({"watch": self.watch} if self.watch else {}) | data
        path = self.folder / f"{name}.toml"
        path.write_text(tomlkit.dumps(data | {"lanes": lanes or {"chat": self.fake_lane()}}))
        return path

    def start(self, *argv, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self.command, *map(str, argv)], cwd=self.folder, **pipes | options)

    def text(self, *argv, code=0):
        process = self.start(*argv)
        stdout, stderr = process.communicate(timeout=900)
        assert process.returncode == code, stdout + stderr
        assert "Traceback" not in stderr, stderr
        return stdout

    def run(self, *argv, code=0):
        return json.loads(self.text(*argv, "--json", code=code))

    def roll_out(self, lanes=None, *flags, code=0, **keys):
        return self.run("rollout", "--shape", self.shape(lanes, **keys), *flags, code=code)

    @property
    def is_plain(self):
        """Whether the test's own process sees the box as the command would. That saves a second of imports."""
        return self.command == COMMAND and self.runtime == "process"

    def status(self):
        """The status of a box that must be sound."""
        if not self.is_plain:
            return self.run("status")
        status = show_status()
        assert status.exit_status() == 0, status.text()
        return status.as_json()

    def signal(self, name, number):
        """Signal a service's process, which under Compose is root's."""
        try:
            os.kill(read_box().instances[name].pid, number)
        except PermissionError:
            unavailable("signalling a container's process needs root")

    def take_down(self):
        if self.is_plain:
            stop_release(yes=True)
        else:
            self.run("down")

    def pids(self):
        status = self.status()
        return {name: lane["pid"] for name, lane in {**status["lanes"], "gateway": status["gateway"]}.items()}

    def ask(self, lane="chat", prompt="What is the capital of France?"):
        body = {"model": lane, "messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 16}
        reply = requests.post(f"{self.url}/v1/chat/completions", json=body)
        reply.raise_for_status()
        return reply.json()["choices"][0]["message"]["content"]


def failed(result):
    """The checks of a result that did not pass, as name: detail."""
    return {check["name"]: check["detail"] for check in result["checks"] if check["verdict"] != "pass"}


def steps(result):
    return [step["name"] for step in json.loads(Path(result["record"]).read_text())["steps"]]


def assert_restored(box, old, result):
    assert result["live"] == box.status()["release"] == old["release"]
    assert {"chat.health", "chat.known_answer.1"} < {check["name"] for check in result["restore_checks"]}
    assert box.ask() == "Paris."
