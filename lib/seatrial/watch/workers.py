"""Watching the workers of a lane over several boxes, from a thread, since ssh may take its time."""

import threading
from contextlib import suppress

from seatrial.runtimes.node_calls import look_at_node, on_each
from seatrial.runtimes.nodes import started_nodes
from seatrial.runtimes.observed import ObservedNode
from seatrial.spec.release import Service

MAX_POLL_S = 10


class WorkerMonitor:
    def __init__(self, lane: str, hung_after_s: float) -> None:
        self.nodes: list[ObservedNode] = []
        self._lane, self._poll_s, self._ended = lane, min(hung_after_s / 10, MAX_POLL_S), threading.Event()
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def _keep_looking(self) -> None:
        while not self._ended.wait(self._poll_s):
            with suppress(OSError, RuntimeError):  # the second, if the watcher is ending
                self.nodes = [node for nodes in started_nodes(self._lane) for node in nodes.look()]


def unreachable_worker(service: Service) -> ObservedNode | None:
    nodes = on_each(lambda worker: look_at_node(worker, None, None), service.workers)
    return next((node for node in nodes if node.state == "unreachable"), None)
