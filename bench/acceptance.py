"""Whether the checks pass real models that work, every time, and reject one that does not. It runs on llama.cpp."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tomlkit

from bench.measure import at_least, at_most
from seatrial.base import paths
from tests.support.servers import free_port

ROLLOUTS = 20
MINILM = {"engine": "llamacpp", "model": "sentence-transformers/all-MiniLM-L6-v2", "context": 512}


def built_in(name):
    return tomlkit.parse(paths.packaged(f"shapes/{name}.toml").read_text()).unwrap()


def roll_out_repeatedly(shape, *, boots_each_time):
    """Return each rollout's result."""
    with tempfile.TemporaryDirectory() as scratch:
        path, env = Path(scratch, "shape.toml"), os.environ | {"SEATRIAL_HOME": scratch, "SEATRIAL_EVIDENCE": scratch}
        path.write_text(tomlkit.dumps(shape | {"gateway": {"port": free_port()}}))

        def run(*argv):
            command = [sys.executable, "-m", "seatrial", *argv, "--yes", "--json"]
            return json.loads(subprocess.run(command, env=env, capture_output=True).stdout)

        results = []
        try:
            for _ in range(ROLLOUTS):
                results.append(run("rollout", "--shape", path))
                if boots_each_time:
                    run("down")
        finally:
            run("down")
    return results


def ranked_right(results, name):
    return [check["figures"]["right"] for result in results for check in result["checks"] if check["name"] == name]


def all_pass(name, label, results, ranking_checks):
    checks = [check for result in results for check in result["checks"]]
    return at_least(
        name,
        label,
        sum(result["verdict"] == "pass" for result in results),
        ROLLOUTS,
        "{value} of {target} pass, with {checks} checks in all. The worst ranking has {least_right} of 16 right",
        checks=len(checks),
        least_right=min((right for check in ranking_checks for right in ranked_right(results, check)), default=0),
        problems=[f"{check['name']}: {check['detail']}" for check in checks if check["verdict"] != "pass"],
    )


def sound_lanes():
    """20 rollouts onto an empty box: cpu-small's SmolLM2-135M, with all-MiniLM-L6-v2 as an embedder."""
    shape = built_in("cpu-small")
    shape["lanes"]["embed"] = MINILM | {"task": "embed"}
    results = roll_out_repeatedly(shape, boots_each_time=True)
    yield all_pass("sound.llamacpp", "Rollouts of sound lanes on llama.cpp", results, ["embed.embed"])


def embedder_as_a_reranker():
    """20 rollouts of all-MiniLM-L6-v2 with task = "rerank". It has no classifier, so it ranks at about chance."""
    shape = {"schema": 1, "board": "cpu", "lanes": {"rerank": MINILM | {"task": "rerank"}}}
    results = roll_out_repeatedly(shape, boots_each_time=False)
    right = ranked_right(results, "rerank.rerank")
    assert len(right) == ROLLOUTS, "a rollout failed before its ranking was judged"
    yield at_most(
        "broken.rerank",
        "Rollouts of an embedder served as a reranker",
        sum(result["verdict"] == "pass" for result in results),
        0,
        "{value} of {rollouts} pass. The best ranking has {most_right} of 16 right",
        rollouts=ROLLOUTS,
        most_right=max(right),
    )


BENCHMARKS = [sound_lanes, embedder_as_a_reranker]
