"""Reaching a cluster's gateway from outside it, through `kubectl port-forward`."""

import re
import subprocess
import threading
from collections import deque
from urllib.parse import urlsplit

from seatrial.base import runner
from seatrial.base.cluster import ClusterTarget, attached
from seatrial.base.errors import CouldNotRun

START_TIMEOUT_S = 30


class _Tunnel:
    def __init__(self, cluster: ClusterTarget, port: int) -> None:
        self.port: int | None = None  # on loopback, for as long as it works
        self._said, self._has_started = deque(["it gave no answer"], maxlen=1), threading.Event()
        words = ("port-forward", "--address=127.0.0.1", "--pod-running-timeout=5s", f"deployment/{cluster.gateway}")
        self._process: subprocess.Popen[str] = runner.tethered(cluster.argv(*words, f":{port}"))
        threading.Thread(target=self._read, daemon=True).start()
        if not (self._has_started.wait(START_TIMEOUT_S) and self.port):
            self.close()
            raise CouldNotRun(f"No tunnel to the gateway of {cluster}: {self._said[0]:.300}")

    def close(self) -> None:
        self.port = None
        if self._process.stdin:
            self._process.stdin.close()

    def _read(self) -> None:
        with self._process:
            for line in self._process.stdout or ():
                self._said.append(line.strip())
                if found := re.match(r"Forwarding from 127\.0\.0\.1:(\d+)", line):
                    self.port = int(found[1])
                    self._has_started.set()
            self.close()
        self._has_started.set()


_tunnels: dict[tuple[ClusterTarget, int], _Tunnel] = {}
_lock = threading.Lock()


def reachable(url: str) -> str:
    """Return the URL as this machine reaches it. Any but that of the attached cluster's gateway stays as it is."""
    if (
        ".svc:" not in url
        or (cluster := attached()) is None
        or (parts := urlsplit(url)).hostname != cluster.gateway_host
    ):
        return url
    with _lock:
        key = (cluster, parts.port or 80)
        if key not in _tunnels or _tunnels[key].port is None:
            _tunnels[key] = _Tunnel(*key)
        return parts._replace(netloc=f"127.0.0.1:{_tunnels[key].port or 0}").geturl()


def close_tunnels() -> None:
    """A tunnel leads to one pod, and notices that it is gone only by failing a request."""
    with _lock:
        while _tunnels:
            _tunnels.popitem()[1].close()
