"""Servers that a test or a benchmark starts on loopback, and ends by its id."""

import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests

from seatrial.client.api import is_healthy

FAKE_ENGINE = Path(__file__).with_name("fake_engine.py")
PORTS_A_WORKER = 680  # four workers' fit between the lanes' ports and the ephemeral ones
FIRST_PORT = 30_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw3").removeprefix("gw")) % 4 * PORTS_A_WORKER
PORTS = itertools.cycle(random.sample(range(FIRST_PORT, FIRST_PORT + PORTS_A_WORKER), PORTS_A_WORKER))


def free_port():
    """Return a port that no other worker is given, and that no outgoing connection can take while it is unused."""
    for port in itertools.islice(PORTS, PORTS_A_WORKER):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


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
def serving(*argv, env=None, **options):
    port = free_port()
    process = subprocess.Popen([*map(str, argv), "--port", str(port)], env={**os.environ, **(env or {})}, **options)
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
