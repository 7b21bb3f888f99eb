"""Worker boxes behind real sshd. Each is a home of its own on this machine."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil

from seatrial.base import paths
from tests.support.box import COMMAND
from tests.support.sshd import sshd


class WorkerBox:
    def __init__(self, folder, server):
        self.server, self.home = server, folder / "its home"
        env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "DOCKER_HOST") if name in os.environ}
        env["PATH"] = f"{os.path.dirname(COMMAND[0])}:{env['PATH']}"  # noqa: PTH120
        env |= {"SEATRIAL_HOME": str(self.home), "SEATRIAL_CACHE": str(paths.cache())}
        self.entry = {"ssh": server.destination, "ssh_args": server.ssh_args, "env": env}

    def run(self, *argv, code=0):
        env = os.environ | self.entry["env"]
        done = subprocess.run([*COMMAND, *map(str, argv), "--json"], env=env, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return json.loads(done.stdout)


@contextmanager
def worker_boxes(folder, count):
    with ExitStack() as stack:
        boxes = []
        for rank in range(1, count + 1):
            own = folder / f"worker-{rank}"
            boxes.append(WorkerBox(own, stack.enter_context(sshd(own))))
            stack.callback(boxes[-1].run, "down")
        yield boxes


def processes_with(variable, value):
    """The processes whose lane was given this variable, found without any of Seatrial's own records."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            found += [process] if process.environ().get(variable) == value else []
    return found


def node_of(rank, variable, value):
    for process in processes_with(variable, value):
        with suppress(psutil.Error):
            if f"--node-rank {rank}" in " ".join(process.cmdline()):
                return process
    return None
