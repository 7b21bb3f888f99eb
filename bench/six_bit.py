"""The 6-bit cache in a lane of real vLLM for the CPU. `vllm` must be on the PATH."""

import json
from pathlib import Path

import requests

from bench.handover import scratch_box
from bench.measure import at_least, at_most
from seatrial.base import paths
from seatrial.scripts.kv_calibrate import CalibrateOptions, kv_calibrate
from tests.vllm.simulation import distances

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
    simulation of the same tokens."""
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
        simulated, unquantized = distances(MODEL, scales, replies)
        yield at_most(
            "logprobs",
            "Log-probabilities",
            simulated / unquantized,
            0.5,
            "{simulated:.4f} from the simulation's on average, and {unquantized:.4f} from the unquantized model's"
            " (target: at most {target:g} times that)",
            simulated=simulated,
            unquantized=unquantized,
        )


BENCHMARKS = [served]
