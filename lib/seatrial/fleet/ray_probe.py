"""Runs on Ray's head, which has no Seatrial: it connects as a worker would, and prints what it finds as JSON.

Its request is on stdin: `host`, `port`, the workers' `auth` variables, the `unproven` addresses, `timeout_s` for
the whole probe, and `task_timeout_s` for the task that it runs on each unproven address.
"""

from __future__ import annotations

import json
import os
import platform
import signal
import socket
import sys
import tempfile
from typing import Any


def look(request: dict[str, Any]) -> dict[str, Any]:
    try:
        with socket.create_connection((request["host"], request["port"]), 10) as connection:
            address = connection.getpeername()[0]  # Ray's own resolver does not find every name that the system's does
    except ConnectionRefusedError:
        return {"problem": "down"}
    except OSError:
        return {"problem": "unreachable"}
    try:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    except ImportError:
        return {"problem": "no ray"}
    try:
        ray.init(f"{address}:{request['port']}", log_to_driver=False, logging_level="ERROR")
    except Exception as error:
        is_token = "authenticat" in f"{type(error).__name__} {error}".lower()
        return {"problem": "token" if is_token else "other", "detail": " ".join(str(error).split())}
    nodes = [node for node in ray.nodes() if node["Alive"]]
    head = next(node["NodeManagerAddress"] for node in nodes if "node:__internal_head__" in node["Resources"])
    working = {node["NodeManagerAddress"] for node in nodes} - set(request["unproven"])

    # A node is listed as soon as it has reached the head. Only a task shows that the head reaches it too.
    task, asked = ray.remote(num_cpus=0, max_retries=0)(lambda: True), {}
    for node in nodes:
        if node["NodeManagerAddress"] in request["unproven"]:
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            asked[task.options(scheduling_strategy=on_node).remote()] = node["NodeManagerAddress"]
    for reply in ray.wait(list(asked), num_returns=len(asked), timeout=request["task_timeout_s"])[0] if asked else ():
        try:
            ray.get(reply)
        except ray.exceptions.RayError:
            continue
        working.add(asked[reply])
    ray.shutdown()
    return {"ray": ray.__version__, "python": platform.python_version(), "head": head, "working": sorted(working)}


if __name__ == "__main__":
    given = json.load(sys.stdin)
    signal.alarm(round(given["timeout_s"]))  # Ray itself would try for many minutes
    with tempfile.TemporaryDirectory() as empty:  # a worker has none of the head's token files
        for name in [name for name in os.environ if name.startswith("RAY_AUTH_")]:
            del os.environ[name]
        os.environ.update(given["auth"], HOME=empty, RAY_USAGE_STATS_ENABLED="0")
        print("\n" + json.dumps(look(given)), flush=True)
