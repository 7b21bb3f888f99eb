"""A deployment's life on a real Kubernetes of one node, with real llama.cpp. It needs root."""

import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from bench.handover import CHANGED, FIRST, REJECTED, lane, prompt_tokens
from bench.measure import at_most
from seatrial.base.verdict import Check, passes_if
from seatrial.render.shapefile import load_shape
from seatrial.scripts.fetch_shape import fetch_shape
from tests.support.box import failed
from tests.support.cluster import ClusterBox, cluster
from tests.support.users import Users

KILLED = 5


def held(name, label, is_so, detail):
    return Check(name, passes_if(is_so), detail, {"label": label})


def life(box):
    began = time.monotonic()
    first = box.roll_out({"chat": lane(box, FIRST)})
    took = f"{len(first['checks'])} checks passed in {time.monotonic() - began:.0f} s, with the model's copy"
    yield held("rollout", "First rollout", "Paris" in box.ask(), took)
    with Users(box.url, long_tokens=60) as users:
        unmarked = prompt_tokens(users.settle()) - FIRST

        def serving():
            return prompt_tokens(users.settle()) - unmarked

        second = box.roll_out({"chat": lane(box, CHANGED)})
        yield held("change", "Change under load", serving() == CHANGED, "users moved to the new release")

        wrong = {"known_answers": [{"prompt": "What is the capital of France?", "expect": "Lyon"}]}
        rejected = box.roll_out({"chat": lane(box, REJECTED, **wrong)}, code=1)
        is_kept = (rejected["live"], serving(), len(box.names("deployments"))) == (second["release"], CHANGED, 2)
        yield held(
            "rejected", "Rejected release", is_kept, f"{', '.join(failed(rejected))} failed, and its pod is gone"
        )

        driver = box.start("rollout", "--shape", box.shape({"chat": lane(box, KILLED)}))
        next(line for line in driver.stderr if "healthy after" in line)
        driver.kill()
        driver.communicate()
        is_seen = bool(box.run("status", code=1)["interrupted"]) and serving() == CHANGED
        recovered = box.run("rollback")
        is_back = (recovered["live"], box.status()["drift"]) == (second["release"], [])
        yield held("killed", "Killed driver", is_seen and is_back, "status showed it, and a rollback cleaned up")

        is_back = (box.run("rollback")["live"], serving()) == (first["release"], FIRST)
        yield held("rollback", "Rollback", is_back, "users moved back to the first release")
    marks = {prompt_tokens(reply) - unmarked for reply in users.replies if reply.is_whole}
    sentence = "{value} of {requests:,} requests failed (target: {target})"
    yield at_most("failed", "Through all of that", len(users.failed()), 0, sentence, requests=len(users.replies))
    yield held("accepted", "Who answered", marks == {FIRST, CHANGED}, f"{len(marks)} releases, of 2 accepted and 2 not")
    box.run("down")
    left = box.names("all,networkpolicies")
    yield held("down", "Down", not left, f"{len(left)} pods, Deployments and Services are left")


def on_kubernetes():
    """Kubernetes 1.34 on one node, as an operator with only the example's Role. SmolLM2-135M on llama.cpp is copied
    onto a claim. From the change to the rollback, three clients send all the time through the gateway's Service, and
    never retry. Each release has a chat template of another length, which tells who answered."""
    fetch_shape(load_shape("cpu-small"))  # the cluster's network has no way out
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, SEATRIAL_HOME=f"{scratch}/home", SEATRIAL_EVIDENCE=f"{scratch}/evidence"),
        cluster() as node,
    ):
        checks = list(life(ClusterBox(Path(scratch), node, "llm")))
    yield from checks


BENCHMARKS = [on_kubernetes]
