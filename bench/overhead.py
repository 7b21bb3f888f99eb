"""What Seatrial itself costs: the gateway, the command's start, and a rollout."""

import http.client
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import requests

from bench.measure import at_most, peak_mib, wall_s
from seatrial.base import paths
from seatrial.gateway.body import MAX_BODY_BYTES
from tests.support.servers import fake_engine, free_port, gateway

INVOKE = str(Path(sys.executable).with_name("invoke"))
CHAT = "/v1/chat/completions"
BODY = {"messages": [{"role": "user", "content": "word " * 512}], "model": "chat", "stream": True}


def ttft_ms(connection):
    began = time.perf_counter()
    connection.request("POST", CHAT, json.dumps(BODY).encode())
    reply = connection.getresponse()
    while b"Hello" not in reply.readline():
        pass
    elapsed_ms = (time.perf_counter() - began) * 1000
    reply.read()
    return elapsed_ms


def gateway_cost():
    """500 streamed requests straight to a scripted engine (first token after 20 ms), alternating with 500 through
    the gateway. Then the gateway's peak memory, after 256 streams at once and four 64 MiB bodies at once."""
    with fake_engine(ttft_s=0.02) as engine, gateway({"chat": {"url": engine.url}}) as front:
        connections = [http.client.HTTPConnection(each.url.removeprefix("http://")) for each in (engine, front)]
        direct, through = map(median, zip(*([ttft_ms(each) for each in connections] for _ in range(500)), strict=True))
        yield at_most(
            "gateway.added_ttft",
            "Time that the gateway adds to the first token",
            through - direct,
            2,
            "{value:.1f} ms (target: at most {target:g})",
            direct_ms=direct,
            through_ms=through,
        )

        engine.script(ttft_s=2)
        large = json.dumps({"pad": "x" * (MAX_BODY_BYTES - 4096), **BODY}).encode()
        with ThreadPoolExecutor(256) as pool:
            for bodies in ([json.dumps(BODY)] * 256, [large] * 4):
                for reply in pool.map(lambda body: requests.post(front.url + CHAT, data=body), bodies):
                    reply.raise_for_status()
        yield at_most(
            "gateway.peak_memory",
            "Gateway's peak memory",
            peak_mib(front.process.pid),
            60,
            "{value:.0f} MiB (target: at most {target:g})",
        )


def listing_tasks():
    """The median of 20 runs of `invoke --list`, alternating with 20 of `invoke --version`."""
    runs = [[wall_s([INVOKE, flag]) for flag in ("--list", "--version")] for _ in range(20)]
    listing, version = map(median, zip(*runs, strict=True))
    yield at_most(
        "invoke.list",
        "Listing the tasks",
        listing / version,
        2,
        "{value:.2f} times as long as printing the version (target: at most {target:g})",
        list_s=listing,
        version_s=version,
    )


def cached_rollout():
    """`invoke rollout` of cpu-small onto an empty box with a full cache: the whole command's wall time, less the
    lane's boot step and the accept step. The gateway's boot counts as overhead. The median of five."""
    with tempfile.TemporaryDirectory() as scratch:
        shape = Path(scratch, "cpu-small.toml")
        shape.write_text(paths.packaged("shapes/cpu-small.toml").read_text().replace("8001", str(free_port())))
        overheads = []
        for number in range(6):
            evidence = Path(scratch, str(number))
            env = os.environ | {"SEATRIAL_HOME": scratch, "SEATRIAL_EVIDENCE": str(evidence)}
            try:
                total = wall_s([INVOKE, "rollout", "--shape", shape], env=env)
            finally:
                wall_s([INVOKE, "down", "--yes"], env=env)
            steps = json.loads(next(evidence.glob("*.json")).read_text())["steps"]
            overheads.append(total - sum(step["seconds"] for step in steps if step["name"] in ("boot chat", "accept")))
    yield at_most(
        "rollout.overhead",
        "A rollout's own overhead",
        median(overheads[1:]),
        3,
        "{value:.1f} s (target: at most {target:g})",
    )  # the first run fills the cache


BENCHMARKS = [gateway_cost, listing_tasks, cached_rollout]
