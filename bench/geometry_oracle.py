"""Run by vLLM's Python: build each config's model on the meta device, and print the caches that its layers ask for."""

import json
import math
import sys
import tempfile
from pathlib import Path

import torch
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype



def caches(model):
    config = VllmConfig(model_config=model)
    with set_current_vllm_config(config):
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            initialize_model(config)
        found = {"full_values": 0, "sliding_values": 0, "window": 0, "state_values": 0}
        for layer in config.compilation_config.static_forward_context.values():
            if getattr(layer, "kv_sharing_target_layer_name", None) or not hasattr(layer, "get_kv_cache_spec"):
                continue
            if isinstance(layer, MambaBase):
                found["state_values"] += sum(math.prod(shape) for shape in layer.get_state_shape())
            elif spec := layer.get_kv_cache_spec(config):
                window = getattr(spec, "sliding_window", None) or getattr(spec, "attention_chunk_size", None)
                found["sliding_values" if window else "full_values"] += spec.page_size_bytes // spec.block_size // 2
                found["window"] = window or found["window"]
    return found


def describe(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    found = {}
    try:
        model = ModelConfig(
            str(folder), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, language_model_only=True
        )
        found["max_context"] = model.max_model_len
        return found | caches(model)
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
