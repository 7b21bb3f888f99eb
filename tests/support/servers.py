"""Servers that a test or a benchmark starts on loopback, and ends by its id."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import requests

from seatrial.client.api import is_healthy

FAKE_ENGINE = Path(__file__).with_name("fake_engine.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


@dataclass
class Started:
    url: str
    process: subprocess.Popen

    def script(self, **script):
        requests.post(f"{self.url}/script", json=script).raise_for_status()

    def seen(self):
        return requests.get(f"{self.url}/seen").json()


@contextmanager
def serving(*argv, env=None):
    port = free_port()
    process = subprocess.Popen([*map(str, argv), "--port", str(port)], env={**os.environ, **(env or {})})
    try:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: process.poll() is not None or is_healthy(f"{url}/health"))
        assert process.poll() is None, "the server exited"
        yield Started(url, process)
    finally:
        process.kill()
        process.wait()


def fake_engine(name="chat", engine="llamacpp", context=4096, **script):
    names = ("--served-model-name", "--max-model-len") if engine == "vllm" else ("--alias", "--ctx-size")
    return serving(sys.executable, FAKE_ENGINE, names[0], name, names[1], context, env={"FAKE": json.dumps(script)})


def gateway(lanes, *flags, key=""):
    command = [sys.executable, "-m", "seatrial.scripts.gateway", "--lanes", json.dumps(lanes), *flags]
    return serving(*command, env={"SEATRIAL_API_KEY": key})
