"""Run by vLLM's Python: build each config's model without weights, and print the caches that its layers ask for."""

import bisect
import json
import math
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.utils.torch_utils import set_default_torch_dtype

SETTINGS = {"dtype": "bfloat16", "skip_tokenizer_init": True, "enforce_eager": True, "language_model_only": True}


def caches(arguments, device):
    config = arguments.create_engine_config()
    found = {"full_values": 0, "sliding_values": 0, "state_values": 0}
    with set_current_vllm_config(config):
        with set_default_torch_dtype(torch.bfloat16), torch.device(device):
            initialize_model(config)
        for layer in config.compilation_config.static_forward_context.values():
            if getattr(layer, "kv_sharing_target_layer_name", None) or not hasattr(layer, "get_kv_cache_spec"):
                continue
            if isinstance(layer, MambaBase):
                found["state_values"] += sum(math.prod(shape) for shape in layer.get_state_shape())
            elif spec := layer.get_kv_cache_spec(config):
                slides = getattr(spec, "sliding_window", None) or getattr(spec, "attention_chunk_size", None)
                found["sliding_values" if slides else "full_values"] += spec.page_size_bytes // spec.block_size // 2
    return found


def longest_context(model):
    def is_refused(context):
        try:
            return not model.get_and_verify_max_len(context)
        except ValueError:
            return True

    return bisect.bisect_left(range(1, 2**26), True, key=is_refused) if is_refused(2**26) else None


def on_fullest_gpu(model, ranks, stages):
    """Return the values of a token by vLLM's summary of a model, which takes every layer for plain attention."""
    sizes = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
    gpus = [SimpleNamespace(rank=stage * ranks, **sizes) for stage in range(stages)]
    return max(model.get_num_layers(gpu) * model.get_num_kv_heads(gpu) * 2 * model.get_head_size() for gpu in gpus)


def describe(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    if (name := config["model_type"]) not in CONFIG_MAPPING and name not in _CONFIG_REGISTRY:
        AutoConfig.register(name, type("Config", (PreTrainedConfig,), {"model_type": name}))  # for its remote code
    found = {}
    try:
        arguments = EngineArgs(str(folder), **SETTINGS)
        model = arguments.create_model_config()
        found["max_context"] = longest_context(model)
        found["split_values"] = on_fullest_gpu(model, 4, 3)
        try:
            return found | caches(arguments, "meta")
        except RuntimeError as error:
            if "meta tensor" not in str(error):
                raise
            return found | caches(arguments, "cpu")  # weights that are never written take no memory
    except Exception as error:
        return found | {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        registry._run_in_subprocess = lambda inspect: inspect()  # or each architecture costs a new Python
        with set_current_vllm_config(VllmConfig()):
            init_distributed_environment(1, 0, f"file://{root}/rendezvous", 0, "gloo")
            initialize_model_parallel()
        for number, (name, config) in enumerate(json.load(sys.stdin).items()):
            (folder := Path(root, str(number))).mkdir()
            print("\ncaches", json.dumps([name, describe(config, folder)]), flush=True)
