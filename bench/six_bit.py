"""The 6-bit cache in a lane of real vLLM for the CPU. `vllm` must be on the PATH."""

import json
from pathlib import Path

import requests

from bench.handover import scratch_box
from bench.measure import at_least, at_most
from seatrial.base import paths
from seatrial.scripts.kv_calibrate import CalibrateOptions, kv_calibrate
from tests.vllm.simulation import distances, means, medians_at_the_start

MODEL, CONTEXT, NEEDLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, [400, 1000, 3000]
ENV = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
}
LANE = {"engine": "vllm", "model": MODEL, "context": CONTEXT, "memory_fraction": 0.15, "env": ENV}


def pool_tokens(rollout):
    return json.loads(Path(rollout["record"]).read_text())["services"]["chat"]["memory"]["measured"]["kv_tokens"]


def scored(box, prompt):
    body = {"model": "chat", "prompt": prompt, "max_tokens": 32, "temperature": 0, "ignore_eos": True}
    reply = requests.post(
        f"{box.url}/v1/completions", json=body | {"echo": True, "logprobs": 0, "return_token_ids": True}
    )
    reply.raise_for_status()
    (choice,) = reply.json()["choices"]
    return {
        "tokens": choice["prompt_token_ids"] + choice["token_ids"],
        "logprobs": choice["logprobs"]["token_logprobs"][1:],
    }


def served():
    """SmolLM2-135M is rolled out with 1 GiB of cache, first in bf16 and then in e2m3 with float32 weights. The
    log-probabilities are those of each token of eight prompts and of their replies, against `kv_calibrate`'s own
    simulation of the same tokens. Over 30 layers, one value that rounds to the other code makes many more do so. So the
    yardstick for a whole text is the simulation itself, with its K and V nudged by one part in a million."""
    with scratch_box("process") as box:
        scales = kv_calibrate(MODEL, box.folder / "scales", options=CalibrateOptions(CONTEXT)).scales
        plain = LANE | {"args": {"dtype": "bfloat16", "enforce-eager": True}, "accept": {"needle_tokens": []}}
        bf16_tokens = pool_tokens(box.roll_out({"chat": plain}))
        six_bit = LANE | {"kv_cache": "e2m3", "kv_scales": str(scales), "accept": {"needle_tokens": NEEDLES}}
        six_bit["args"] = {"dtype": "float32", "enforce-eager": True, "max-num-batched-tokens": 512}
        tokens = pool_tokens(rollout := box.roll_out({"chat": six_bit}))
        sentence = "{value:.2f} times bf16's (target: at least {target:g}): {tokens:,} tokens against {bf16:,}"
        yield at_least(
            "pool", "The engine's pool", tokens / bf16_tokens, 2.6, sentence, tokens=tokens, bf16=bf16_tokens
        )

        found = sum(".needle." in check["name"] and check["verdict"] == "pass" for check in rollout["checks"])
        sentence = "{value} of {target} found, plain and streamed, at up to {longest:,} tokens"
        yield at_least("needles", "Needles", found, 2 * len(NEEDLES), sentence, longest=max(NEEDLES))

        paragraphs = paths.packaged("sample_text.txt").read_text().split("\n\n")[3::4]  # those that were held out
        replies = [scored(box, prompt) for prompt in (*paragraphs[:7], "\n\n".join(paragraphs))]
        found = distances(MODEL, scales, replies)
        first, mean = medians_at_the_start(found, 4), means(found)
        sentence = (
            "A median of {engine:.5f} from the simulation's, where the unquantized model is {unquantized:.3f} from them"
            " (target: at most {target:g} times that)"
        )
        title = "Log-probabilities of each prompt's first four tokens"
        yield at_most("logprobs.first", title, first["engine"] / first["unquantized"], 0.1, sentence, **first)
        sentence = (
            "A mean of {engine:.3f} from the simulation's. The nudged simulation is {nudged:.3f} from them (target: at"
            " most {target:g} times that), and the unquantized model {unquantized:.3f}"
        )
        title = "Log-probabilities of all tokens"
        yield at_most("logprobs.all", title, mean["engine"] / mean["nudged"], 1.2, sentence, **mean)


BENCHMARKS = [served]
