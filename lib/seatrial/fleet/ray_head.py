"""Ray's head pod: how a rented worker joins it, and asking it which workers have."""

import json
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from seatrial.base.errors import CouldNotRun, SeatrialError
from seatrial.base.masking import Mask
from seatrial.base.secrets import required
from seatrial.base.ssh import SshBox, Unreachable
from seatrial.fleet.provider_tables import RayHead, RunPod

TOKEN = "RAY_AUTH_TOKEN"
CONNECT_TIMEOUT_S, TASK_TIMEOUT_S, PROBE_TIMEOUT_S = 30, 20, 90
# The private network is attached after the container has started, and is not its default route. So a worker waits
# until it reaches the head, and gives Ray both ends of that connection.
JOIN = """import os, socket, sys, time
host, port = sys.argv[1].rsplit(":", 1)
while True:
    try:
        connection = socket.create_connection((host, int(port)), 10)
        break
    except OSError as error:
        print("Waiting for Ray's head:", error, flush=True)
        time.sleep(2)
head, own = connection.getpeername()[0], connection.getsockname()[0]
os.execvp("ray", ["ray", "start", "--address", head + ":" + port, "--node-ip-address", own, "--block"])
"""
PROBLEMS = {
    "down": "nothing listens at {head}. Start Ray on that pod",
    "unreachable": "{head} is on RunPod's private network. Give fleet.runpod.ray.ssh, or run Seatrial on the head",
    "no ray": "{python} on the head has no Ray. Set fleet.runpod.ray.python to the one that runs it",
    "token": f"the workers and the head would disagree on Ray's token. Name {TOKEN} in fleet.runpod.secrets, and start "
    "the head with the same one and RAY_AUTH_MODE=token",
    "other": "Ray on the head cannot be joined: {detail:.300}",
}


@dataclass(frozen=True)
class RayCluster:
    ray: str
    python: str
    head: str  # the address that the head gives to its workers
    working: list[str]  # the addresses of the nodes


class Unjoinable(SeatrialError):
    """The head's machine answered, and a worker could not join its Ray."""

    def __init__(self, message: str, *, is_down: bool) -> None:
        super().__init__(message)
        self.is_down = is_down


def worker_command(ray: RayHead) -> list[str]:
    return ["python3", "-c", JOIN, ray.head]


def pod_env(spec: RunPod) -> dict[str, str]:
    """Return a pod's variables, with its secrets."""
    env = spec.env | {name: required(name, "fleet.runpod") for name in spec.secrets}
    if spec.ray is None:
        return env
    # Two images of one Ray may differ in Python's patch release, which Ray refuses unless it is told otherwise.
    defaults = {"RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor", "RAY_USAGE_STATS_ENABLED": "0"}
    return defaults | ({"RAY_AUTH_MODE": "token"} if TOKEN in env else {}) | env


def ask_head(spec: RunPod, unproven: Collection[str] = ()) -> RayCluster:
    """Read the cluster with the workers' own token. An address in `unproven` counts only if a task has run there."""
    assert spec.ray is not None
    ray, auth = spec.ray, {name: value for name, value in pod_env(spec).items() if name.startswith("RAY_AUTH_")}
    request = {"host": ray.host, "port": ray.port, "auth": auth, "unproven": list(unproven)}
    request |= {"timeout_s": PROBE_TIMEOUT_S, "task_timeout_s": TASK_TIMEOUT_S}
    script = f"cd /; exec {shlex.join([ray.python, '-c', Path(__file__).with_name('ray_probe.py').read_text()])}"
    box, mask = SshBox(ray.ssh, ray.ssh_args, {}, ray.python, CONNECT_TIMEOUT_S), Mask([auth.get(TOKEN, "")])
    try:
        code, lines = box.shell(script, json.dumps(request).encode(), CONNECT_TIMEOUT_S + PROBE_TIMEOUT_S)
    except Unreachable as error:
        raise CouldNotRun(f"Ray's head cannot be asked. {error}") from None
    answers = [line for line in lines if line.startswith(('{"problem"', '{"ray"'))]
    if not answers:
        raise CouldNotRun(f"Ray's head cannot be asked. {ray.python} exited {code}: {mask(' '.join(lines[-1:])):.300}")
    if problem := (answer := json.loads(answers[-1])).get("problem"):
        message = PROBLEMS[problem].format(head=ray.head, python=ray.python, detail=mask(answer.get("detail", "")))
        raise Unjoinable(message, is_down=problem == "down")
    return RayCluster(**answer)
