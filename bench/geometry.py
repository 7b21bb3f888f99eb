"""Whether real vLLM keeps the caches that Seatrial reads from a config. VLLM_PYTHON names its Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

from bench.overlay import SETTINGS
from seatrial.base.verdict import Check, passes_if
from seatrial.models.geometry import geometry_of
from seatrial.models.geometry_sizes import STATE_BYTES

MODELS = Path(__file__).parents[1] / "tests/data/cache-sizes.jsonl"
# The stored configs have only what bears on the cache. vLLM needs these as well to build some of the models.
FILLERS = {
    "chatglm": {"padded_vocab_size": 1024, "ffn_hidden_size": 256, "tie_word_embeddings": False, "original_rope": True},
    "glm4v_moe_text": {"use_qk_norm": False},
    "lfm2": {"block_dim": 2560, "block_ff_dim": 256, "conv_dim": 2560},
    "mimo_v2_flash": {"layernorm_epsilon": 1e-5},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid"},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
}


def expand(value):
    """Write out the lists that the data file keeps as their distinct items and a repeating order."""
    if not isinstance(value, dict):
        return value
    if "order" in value:
        return [value["items"][int(value["order"][i % len(value["order"])])] for i in range(value["length"])]
    return {key: expand(inner) for key, inner in value.items()}


def read_models():
    return [expand(json.loads(line)) for line in MODELS.read_text().splitlines()]


def buildable(config):
    if config["model_type"] == "gemma4":  # its vision tower cannot be left out
        return config["text_config"] | {"architectures": ["Gemma4ForCausalLM"]}
    text = {"text_config": buildable(config["text_config"])} if "text_config" in config else {}
    return FILLERS.get(config["model_type"], {}) | config | text


def ask_vllm(configs):
    given = {name: buildable(config) for name, config in configs.items()}
    argv = [os.environ["VLLM_PYTHON"], "-P", Path(__file__).with_name("geometry_oracle.py")]
    output = subprocess.check_output(argv, input=json.dumps(given), env=os.environ | SETTINGS, text=True)
    return dict(json.loads(line.removeprefix("caches ")) for line in output.splitlines() if line.startswith("caches "))


def differs(geometry, theirs):
    ours = {"full_values": geometry.full_values, "sliding_values": geometry.sliding_values}
    ours["state_values"] = geometry.state_bytes // STATE_BYTES
    if geometry.max_context:
        ours["max_context"] = geometry.max_context
    if geometry.is_plain:
        ours["split_values"] = geometry.on_one_gpu(4, 3).full_values
    return any(theirs[key] != value for key, value in ours.items())


def cache_sizes_against_vllms_own_layers():
    """vLLM builds each stored config's model without weights, and each layer reports the cache that it needs. The sums
    are compared with Seatrial's, and so are the longest context and, for exact sizes, the share of one GPU in twelve.
    That is before vLLM pads and groups the layers."""
    configs = {model["name"]: model["keys"] for model in read_models() if "model_type" in model["keys"]}
    ours = {name: geometry for name, config in configs.items() if (geometry := geometry_of(config))}
    theirs = ask_vllm({name: configs[name] for name in ours})
    for kind, label, is_exact in (("exact", "Exact sizes", True), ("estimates", "Estimates", False)):
        names = [name for name in ours if ours[name].is_plain == is_exact]
        unbuilt = [name for name in names if "error" in theirs[name]]
        wrong = [name for name in names if name not in unbuilt and differs(ours[name], theirs[name])]
        for name in wrong + unbuilt:
            print(name, theirs[name], file=sys.stderr)
        built = len(names) - len(unbuilt)
        detail = f"{built - len(wrong)} of {built} agree with vLLM, which could not build {len(unbuilt)} more"
        yield Check(kind, passes_if(built > 0 and not wrong), "; ".join([detail, *wrong]), {"label": label})


BENCHMARKS = [cache_sizes_against_vllms_own_layers]
