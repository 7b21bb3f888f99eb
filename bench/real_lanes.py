"""Scratch boxes with a watcher and real llama.cpp lanes, for its benchmarks."""

import time

import requests

from bench.handover import SMOL, require_docker, scratch_box
from seatrial.box.lock import lock_holder
from tests.support.servers import wait_until

RUNTIME_NAMES = ("process", "compose")
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "stream": True}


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
