"""What a wake adds to an engine's own boot, beside llama.cpp's router mode. The suite `watcher` runs it."""

import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import requests

from bench.measure import at_most
from bench.real_lanes import first_token_s, in_both_runtimes, lane, settled
from seatrial.base import paths, runner
from seatrial.base.files import GIB
from seatrial.box.state import load_state
from seatrial.client.local import is_healthy
from seatrial.engines import llamacpp_programs
from seatrial.render.store import load_release
from tests.support.servers import free_port, serving, wait_until
from tests.support.watching import states

WAKES = 9


def wake_time():
    """From a request to its first token, for SmolLM2-135M asleep, less the engine's own boot. That is the same time for
    a llama-server with the lane's flags that is polled every 5 ms: as a process, or under Compose from `docker start`
    of a container that exists already. A swap must first stop another lane. The peer is llama.cpp's router mode with
    --models-max 1, always as a process. Medians of nine, taken in turn."""
    for box in in_both_runtimes():
        room = {"on_demand": True, "memory": {"resident_gib": round(psutil.virtual_memory().available / GIB * 0.6, 1)}}
        box.roll_out({"a": lane(box, **room, idle_s=3), "b": lane(box, **room)})
        live = load_release(load_state().live)
        model, flags = live.models["a"], ["--ctx-size", "2048", "--parallel", "2", "--cache-ram", "0", "--metrics"]
        times = {key: [] for key in ("bare", "own", "wake", "swap", "router_wake", "router_swap")}
        with router_mode(model, flags) as router:
            for _ in range(WAKES):
                box.ask("a")
                wait_until(lambda: set(states(box).values()) == {"asleep"})  # noqa: B023
                for key, name in (("wake", "b"), ("swap", "a")):
                    settled()
                    times[key].append(first_token_s(box.url, name))
                wait_until(lambda: set(states(box).values()) == {"asleep"})  # noqa: B023
                settled()
                times["bare"].append(bare_s(model, flags))
                times["own"].append(in_container_s(live) if live.services["a"].image else times["bare"][-1])
                for key, name in (("router_wake", "b"), ("router_swap", "a")):
                    time.sleep(1)
                    times[key].append(first_token_s(router, name))
                requests.post(f"{router}/models/unload", json={"model": "a"}).raise_for_status()
        median = {key: statistics.median(values) for key, values in times.items()}
        for way, label in (("wake", "a wake"), ("swap", "a swap")):
            yield at_most(
                f"{box.runtime}.{way}",
                f"Time added to {label}: {box.runtime}",
                median[way] - median["own"],
                0.5,
                "{value:.2f} s (target: at most {target}), to the engine's own {own_s:.2f} s. Router mode adds "
                "{router_s:.2f} s to a process's {bare_s:.2f} s. In all, {ratio:.2f} times router mode's time",
                own_s=median["own"],
                bare_s=median["bare"],
                router_s=median[f"router_{way}"] - median["bare"],
                ratio=median[way] / median[f"router_{way}"],
                times_s=times[way],
            )


def bare_s(model, flags):
    port, began = free_port(), time.perf_counter()
    argv = [llamacpp_programs.program("llama-server"), "--model", model, *flags, "--port", str(port)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as engine:
        try:
            return until_first_token_s(f"http://127.0.0.1:{port}", began)
        finally:
            engine.kill()


def in_container_s(live):
    service = live.services["a"]
    mounts = [f"--volume={mount.source}:{mount.target}:ro" for mount in service.mounts]
    create = ["docker", "create", f"--network={paths.project()}_default", *mounts, service.image, *service.argv]
    container = runner.run(create).strip()
    try:
        began = time.perf_counter()
        runner.run(["docker", "start", container])
        address = runner.run(
            ["docker", "inspect", "-f", "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", container]
        )
        return until_first_token_s(f"http://{address.strip()}:{service.port}", began)
    finally:
        runner.run(["docker", "rm", "--force", container])


def until_first_token_s(url, began):
    while not is_healthy(f"{url}/health"):
        time.sleep(0.005)
    return time.perf_counter() - began + first_token_s(url, "a")


@contextmanager
def router_mode(model, flags):
    with tempfile.TemporaryDirectory() as folder:
        for name in "ab":
            Path(folder, f"{name}.gguf").symlink_to(model)
        argv = [llamacpp_programs.program("llama-server"), "--models-dir", folder, "--models-max", "1", *flags]
        with serving(
            *argv, env={"LLAMA_CACHE": folder}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as router:
            try:
                yield router.url
            finally:
                router.process.terminate()  # which ends its models too
                router.process.wait()
