"""A box that keeps itself serving, on real llama.cpp and real models. The Compose half needs Docker."""

import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import psutil
import requests
import tomlkit

from bench.handover import SMOL
from bench.measure import at_most
from bench.real_lanes import first_token_s, in_both_runtimes, lane, settled
from bench.wake_time import wake_time
from seatrial.base.files import GIB, MIB
from seatrial.box.watcher import watcher_status
from seatrial.runtimes import RUNTIMES
from tests.support.servers import wait_until
from tests.support.users import Users
from tests.support.watching import happened, is_served, states

HUNG_AFTER_S = 5
IDLE_S = 120
MODELS = {
    "small": SMOL | {"quantization": "f16"},
    "large": SMOL | {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "embed": {"engine": "llamacpp", "task": "embed", "model": "sentence-transformers/all-MiniLM-L6-v2", "context": 512},
}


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
        budget = budget_at_rest(box, lanes)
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
            sum(not is_right for is_right, _ in replies),
            0,
            "{value} of 200 (target: {target}), over {wakes} wakes. The slowest reply took {slowest_s:.1f} s",
            wakes=len(happened("woke")),
            slowest_s=max(took_s for _, took_s in replies),
        )
        label, text = f"Most of them awake at once: {box.runtime}", "{value} (target: at most {target})"
        yield at_most(f"{box.runtime}.three_models.awake", label, memory.most_awake, 2, text)
        label, text = f"Their peak memory: {box.runtime}", "{value:.2f} GiB (target: at most {target:.2f})"
        yield at_most(f"{box.runtime}.three_models.memory", label, memory.peak_gib, room_gib, text)


def budget_at_rest(box, lanes):
    """Memory that was just freed counts as used while Linux keeps it on its per-CPU lists. That can be more than half
    the smallest lane, and a board sized by it would have room for all three."""
    budgets = []
    for _ in range(8):
        time.sleep(5)
        budgets.append(box.run("plan", "--shape", box.shape(lanes))["budget"])
    return min(budgets, key=lambda budget: budget["host_used_gib"])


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


BENCHMARKS = [idle_cost, kills, hangs, long_prefill, three_models, wake_time]
