"""Networks of a test's own, which touch none of this machine's. They need root."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.box import unavailable


@contextmanager
def new_network():
    """Yield the pid of a process that has only a loopback."""
    if os.geteuid() or not shutil.which("ip"):
        unavailable("a network of its own needs root, and iproute2")
    argv = ["unshare", "--net", "sh", "-c", "ip link set lo up; echo; cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder.pid


@contextmanager
def on_network_of(pid):
    """Move this thread, and so whatever it starts, onto that process's network."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open("rb") as own, Path(f"/proc/{pid}/ns/net").open("rb") as nodes:
        assert libc.setns(nodes.fileno(), 0) == 0
        try:
            yield
        finally:
            libc.setns(own.fileno(), 0)
