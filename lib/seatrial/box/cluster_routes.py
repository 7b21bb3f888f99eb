"""The routes in a cluster: a ConfigMap that the gateway mounts. A write counts only once the gateway has it."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from seatrial.base import paths
from seatrial.base.cluster import ClusterTarget
from seatrial.base.errors import CouldNotRun
from seatrial.base.shared_files import write_shared
from seatrial.client.local import ask
from seatrial.gateway.routes import Routes
from seatrial.gateway.settings import DRIVER_TIMEOUT_S
from seatrial.runtimes.kubernetes_objects import INSTANCE
from seatrial.runtimes.kubernetes_pods import newest_pod

DELIVERY_TIMEOUT_S = 150  # a kubelet refreshes a mount by itself within about 90
NUDGE_S = 2
ADDRESS_TIMEOUT_S = 30
POLL_S = 0.05


def publish_routes(cluster: ClusterTarget, routes: Routes, token: str) -> None:
    """A gateway that has not started yet needs no wait, since its pod mounts the ConfigMap as it is then."""
    write_id, deadline = secrets.token_hex(8), time.monotonic() + DELIVERY_TIMEOUT_S
    write_shared(paths.routes_file(), replace(routes, write_id=write_id).encode())
    while pod := newest_pod(cluster.find("pods", f"{INSTANCE}={cluster.gateway}")):
        # A change to its pod makes the kubelet refresh the mount at once.
        with suppress(CouldNotRun):
            note = f"seatrial/routes={write_id}-{time.monotonic():.0f}"
            cluster.kubectl("annotate", "--overwrite", "pod", pod["metadata"]["name"], note)
        if not any(container.get("ready") for container in pod["status"].get("containerStatuses", [])):
            return
        if _wait_for(f"{routes.url}/health?routes={write_id}", token, NUDGE_S):
            return
        if time.monotonic() > deadline:
            raise CouldNotRun(f"The gateway has not loaded its new routes in {DELIVERY_TIMEOUT_S} s.")


def wait_for_addresses(routes: Routes, token: str) -> None:
    """Give a new Service's address the time to spread. If it does not, the lane's own checks say so."""
    if routes.candidates.lanes and all(lane.url for lane in routes.candidates.lanes.values()):
        _wait_for(f"{routes.url}/ready", token, ADDRESS_TIMEOUT_S)


@contextmanager
def telling_gateway(url: Callable[[], str], token: str) -> Iterator[None]:
    """Keep showing the token. Once that stops, the gateway ends this run's holds and its provisional routes."""
    ended = threading.Event()

    def keep_telling() -> None:
        while not ended.wait(DRIVER_TIMEOUT_S / 5):
            _wait_for(f"{url()}/health", token, 0)

    threading.Thread(target=keep_telling, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _wait_for(url: str, token: str, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while True:
        with suppress(CouldNotRun):
            if ask(url, 10, token)[0] == 200:
                return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_S)
