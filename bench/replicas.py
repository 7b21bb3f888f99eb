"""What routing by conversation saves, on four real llama.cpp replicas."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import requests

from bench.handover import SMOL, scratch_box
from bench.measure import at_least
from seatrial.base.verdict import Check
from seatrial.probes.prose import common_words

REPLICAS, USERS, CONVERSATIONS, TURNS = 4, 4, 12, 6
QUESTION_WORDS, ANSWER_WORDS = 30, 20
SHORT_SYSTEM_WORDS, LONG_SYSTEM_WORDS = 50, 400


def replay(url_for_next, system_words, seed):
    """Return the prompt tokens that came from a cache, and those that were computed."""
    words, lock = random.Random(seed), threading.Lock()
    system = {"role": "system", "content": common_words(system_words, words)}
    idle, order, counts = [[system] for _ in range(CONVERSATIONS)], random.Random(0), []

    def user():
        while True:
            with lock:
                if not idle:
                    return
                messages, url = idle.pop(order.randrange(len(idle))), url_for_next()
                messages.append({"role": "user", "content": common_words(QUESTION_WORDS, words)})
            reply = requests.post(f"{url}/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
            reply.raise_for_status()
            with lock:
                counts.append((reply.json()["timings"]["cache_n"], reply.json()["timings"]["prompt_n"]))
                messages.append({"role": "assistant", "content": common_words(ANSWER_WORDS, words)})
                idle.extend([messages] if len(messages) < 2 * TURNS else [])

    with ThreadPoolExecutor(USERS) as pool:
        for done in [pool.submit(user) for _ in range(USERS)]:
            done.result()
    assert len(counts) == CONVERSATIONS * TURNS
    return [sum(column) for column in zip(*counts, strict=True)]


def compare(box, system_words):
    in_turn = itertools.cycle(f"{box.url}/replicas/{number + 1}" for number in range(REPLICAS))
    cached, computed = replay(lambda: box.url, system_words, f"by conversation {system_words}")
    peer_cached, peer_computed = replay(in_turn.__next__, system_words, f"in turn {system_words}")
    figures = {"cached": cached, "peer_cached": peer_cached, "computed": computed, "peer_computed": peer_computed}
    return cached / peer_cached, figures | {"saved": 1 - computed / peer_computed}


def prefix_routing():
    """Four replicas of SmolLM2-135M with four slots each and llama.cpp's default prompt cache. Four users replay 12
    conversations of 6 turns in random order, each turn about 60 tokens, after one shared system prompt. Round robin
    goes through the same gateway, to each replica in turn, on other words. Hits are llama.cpp's own `cache_n`."""
    lane = SMOL | {"replicas": REPLICAS, "args": {"parallel": 4, "threads": 1}, "accept": {"needle_tokens": []}}
    sentence = "{value:.2f} times round robin's cached tokens ({cached:,} against {peer_cached:,}), and {saved:.0%} "
    sentence += "fewer tokens to compute"
    with scratch_box("process") as box:
        box.roll_out({"chat": lane})
        ratio, figures = compare(box, SHORT_SYSTEM_WORDS)
        label = f"Cache hits, with a system prompt of {SHORT_SYSTEM_WORDS} words"
        yield at_least("hits", label, ratio, 1.5, sentence + " (target: at least {target})", **figures)
        ratio, figures = compare(box, LONG_SYSTEM_WORDS)
        figures |= {"value": ratio, "label": f"With one of {LONG_SYSTEM_WORDS}, which any routing finds cached"}
        yield Check(
            "hits.long_system_prompt", "pass" if figures["saved"] > 0 else "fail", sentence.format(**figures), figures
        )


BENCHMARKS = [prefix_routing]
