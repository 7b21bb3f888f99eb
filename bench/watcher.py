"""A box that keeps itself serving, on real llama.cpp and real models. The Compose half needs Docker."""

import random
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import psutil
import requests
import tomlkit

from bench.handover import SMOL, require_docker, scratch_box
from bench.measure import at_most
from seatrial.base import paths, runner
from seatrial.base.files import GIB, MIB
from seatrial.box.lock import lock_holder
from seatrial.box.state import load_state
from seatrial.box.watcher import watcher_status
from seatrial.client.local import is_healthy
from seatrial.engines import llamacpp_programs
from seatrial.render.store import load_release
from seatrial.runtimes import RUNTIMES
from tests.support.servers import free_port, serving, wait_until
from tests.support.users import Users
from tests.support.watching import happened, is_served, states

RUNTIME_NAMES = ("process", "compose")
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "stream": True}
HUNG_AFTER_S = 5
IDLE_S = 120
WAKES = 9
MODELS = {
    "small": SMOL | {"quantization": "f16"},
    "large": SMOL | {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "embed": {"engine": "llamacpp", "task": "embed", "model": "sentence-transformers/all-MiniLM-L6-v2", "context": 512},
}


def lane(box, model=SMOL, **keys):
    quick = {} if "task" in model else {"accept": {"needle_tokens": []}}
    return model | box.llamacpp_keys() | quick | {"args": {"cache-ram": 0, "parallel": 2}} | keys


def in_both_runtimes():
    require_docker()
    for runtime in RUNTIME_NAMES:
        with scratch_box(runtime) as box:
            box.watch = None
            yield box


def settled():
    time.sleep(1)
    wait_until(lambda: not lock_holder())


def first_token_s(url, model):
    began = time.perf_counter()
    with requests.post(f"{url}/v1/chat/completions", json=HELLO | {"model": model}, stream=True) as reply:
        reply.raise_for_status()
        lines = reply.iter_lines(chunk_size=None)
        next(line for line in lines if b'"content":"' in line)
        took_s = time.perf_counter() - began
        list(lines)
    return took_s


def seconds_until(kind, since):
    return datetime.fromisoformat(happened(kind)[-1].time.removesuffix("Z") + "+00:00").timestamp() - since


def idle_cost():
    """The watcher of three lanes, two of them awake, for two minutes with no request. That is after it has restarted a
    lane and woken one, and with both limits set. Memory is its resident set, and CPU includes what it starts."""
    for box in in_both_runtimes():
        lanes = {"on": lane(box), "a": lane(box, on_demand=True, idle_s=1), "b": lane(box, on_demand=True)}
        box.roll_out(
            lanes,
            "--waive=limits.temperature",
            "--reason=no sensor",
            limits={"min_available_mib": 128, "max_temp_c": 105},
        )
        box.signal("on", signal.SIGKILL)
        wait_until(lambda: happened("restarted") and states(box)["a"] == "asleep")  # noqa: B023
        box.ask("a")
        time.sleep(5)
        watcher = psutil.Process(watcher_status().pid)
        before = sum(watcher.cpu_times()[:4])
        time.sleep(IDLE_S)
        share, mib = (sum(watcher.cpu_times()[:4]) - before) / IDLE_S, watcher.memory_info().rss / MIB
        runtime = box.runtime
        yield at_most(
            f"{runtime}.memory", f"Idle memory: {runtime}", mib, 45, "{value:.1f} MiB (target: at most {target})"
        )
        text = "{value:.2%} of a core (target: at most {target:.1%})"
        yield at_most(f"{runtime}.cpu", f"Idle CPU: {runtime}", share, 0.005, text)


def kills():
    """SmolLM2-135M is killed with SIGKILL three times while three clients send without pause or retry, and then the
    gateway is. A request is new if it was sent after the kill. A stream that the lane had begun is cut."""
    for box in in_both_runtimes():
        box.roll_out({"chat": lane(box)})
        killed_at = []
        with Users(box.url, long_tokens=40) as users:
            for turn in range(1, 4):
                users.settle()
                box.signal("chat", signal.SIGKILL)
                killed_at.append(time.monotonic())
                first_token_s(box.url, "chat")
                wait_until(lambda: len(happened("restarted")) == turn)  # noqa: B023
                time.sleep(2)
        cut = [r for r in users.failed() if r.status == 200 and any(r.began < at < r.ended + 0.5 for at in killed_at)]
        settled()
        box.signal("gateway", signal.SIGKILL)
        began = time.monotonic()
        wait_until(lambda: is_served(box))  # noqa: B023
        yield at_most(
            f"{box.runtime}.kills",
            f"New requests that fail after kill -9 of a lane: {box.runtime}",
            len(users.failed()) - len(cut),
            0,
            "{value} of {requests} (target: {target}). {cut} streams were cut. "
            "A killed gateway served again in {gateway_s:.1f} s",
            requests=len(users.replies),
            cut=len(cut),
            gateway_s=time.monotonic() - began,
        )


def hangs():
    """With hung_after_s = 5, SmolLM2-135M gets SIGSTOP, idle and then with a request. For a hang behind a good /health,
    only the thread that decodes is stopped, by ptrace. The figure is the longest time from the fault until the lane is
    taken out. The restart after it is as after a kill."""
    for box in in_both_runtimes():
        box.roll_out({"chat": lane(box)}, watch={"hung_after_s": HUNG_AFTER_S})
        found_s, restart_s = [], []
        for turn, fault in enumerate(("idle", "busy", "decoder"), 1):
            settled()
            with broken(box, fault):
                began = time.time()
                assert fault == "idle" or "Paris" in box.ask()
                wait_until(lambda: len(happened("restarted")) == turn)  # noqa: B023
            found_s.append(seconds_until("hung", began))
            restart_s.append(seconds_until("restarted", began) - found_s[-1])
        yield at_most(
            f"{box.runtime}.hangs",
            f"Time to find a hang: {box.runtime}",
            max(found_s),
            HUNG_AFTER_S,
            "{value:.1f} s (target: at most {target}). The boot and its checks then took {restart_s:.1f} s",
            found_s=found_s,
            restart_s=max(restart_s),
        )


@contextmanager
def broken(box, fault):
    if fault != "decoder":
        box.signal("chat", signal.SIGSTOP)
        yield
        return
    seize_and_interrupt = (
        "import ctypes, os, sys; pid, ptrace = int(sys.argv[1]), ctypes.CDLL(None).ptrace\n"
        "assert ptrace(0x4206, pid, 0, 0) == ptrace(0x4207, pid, 0, 0) == 0\n"
        "print(flush=True)\n"
        "while os.WIFSTOPPED(os.waitpid(pid, 0x40000000)[1]): pass"
    )
    pid = RUNTIMES[box.runtime].observe("chat")["chat"].pid
    with subprocess.Popen(["python3", "-c", seize_and_interrupt, str(pid)], stdout=subprocess.PIPE) as tracer:
        assert tracer.stdout.readline() and requests.get(f"{box.url}/ready").ok
        yield


def long_prefill():
    """A cold prompt of 6,000 tokens to SmolLM2-135M, with hung_after_s = 5 and llama.cpp's default batch of 2,048. So
    even one batch, during which no metric moves, outlasts hung_after_s."""
    for box in in_both_runtimes():
        box.roll_out({"chat": lane(box, context=8192)}, watch={"hung_after_s": HUNG_AFTER_S})
        began, body = time.monotonic(), {"prompt": "hello there friend " * 2000, "max_tokens": 1}
        is_answered = requests.post(f"{box.url}/v1/completions", json=body).ok
        times = (time.monotonic() - began) / HUNG_AFTER_S
        assert times >= 5, "this machine needs a longer prompt"
        yield at_most(
            f"{box.runtime}.prefill",
            f"Restarts during a long prefill: {box.runtime}",
            len(happened("hung")) + (not is_answered),
            0,
            "{value} (target: {target}), in a prefill of {times:.0f} times hung_after_s",
            times=times,
        )


def three_models():
    """SmolLM2-135M in f16, SmolLM2-360M in Q8_0 and all-MiniLM-L6-v2, on demand. The board has the memory of the host's
    own use, of the two larger lanes' budgets and of half the third's, so any two fit and three do not. 8 clients send
    200 requests, each to a lane drawn at random. The engines' resident memory is read ten times a second."""
    for box in in_both_runtimes():
        lanes = {name: lane(box, model, on_demand=True) for name, model in MODELS.items()}
        box.roll_out(lanes)
        box.run("down")
        time.sleep(5)
        budget = box.run("plan", "--shape", box.shape(lanes))["budget"]
        held = sorted(sized["holds_gib"] for sized in budget["lanes"].values())
        room_gib = sum(held) - held[0] / 2
        board = {"schema": 1, "memory_gib": budget["host_used_gib"] + room_gib}
        (box.folder / "board.toml").write_text(tomlkit.dumps(board))
        box.roll_out(lanes, board="./board.toml")
        picks = random.Random(0).choices(list(lanes), k=200)
        with EngineMemory() as memory, ThreadPoolExecutor(8) as clients:
            replies = list(clients.map(lambda name: mixed_request(box, name), picks))  # noqa: B023
        yield at_most(
            f"{box.runtime}.three_models",
            f"Failed requests, with three models in the room of two: {box.runtime}",
            sum(not is_right for is_right, _ in replies) + (memory.most_awake > 2 or memory.peak_gib > room_gib),
            0,
            "{value} of 200 (target: {target}), over {wakes} wakes. At most {awake} were awake, in {peak_gib:.2f} of "
            "{room_gib:.2f} GiB. The slowest reply took {slowest_s:.1f} s",
            wakes=len(happened("woke")),
            awake=memory.most_awake,
            peak_gib=memory.peak_gib,
            room_gib=room_gib,
            slowest_s=max(took_s for _, took_s in replies),
        )


def mixed_request(box, name):
    began = time.monotonic()
    try:
        if "task" in MODELS[name]:
            reply = requests.post(f"{box.url}/v1/embeddings", json={"model": name, "input": "A ship"})
            is_right = len(reply.json()["data"][0]["embedding"]) == 384
        else:
            is_right = "Paris" in box.ask(name)
    except (requests.RequestException, KeyError):
        is_right = False
    return is_right, time.monotonic() - began


class EngineMemory(threading.Thread):
    """Of every llama-server on the machine, in a container or not. This benchmark runs alone."""

    most_awake, peak_gib, has_ended = 0, 0.0, False

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.has_ended = True
        self.join()

    def run(self):
        while not self.has_ended:
            found = [
                p.info["memory_info"]
                for p in psutil.process_iter(["name", "memory_info"])
                if p.info["name"] == "llama-server"
            ]
            sizes = [usage.rss for usage in found if usage and usage.rss]
            self.most_awake, self.peak_gib = max(self.most_awake, len(sizes)), max(self.peak_gib, sum(sizes) / GIB)
            time.sleep(0.1)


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


BENCHMARKS = [idle_cost, kills, hangs, long_prefill, three_models, wake_time]
