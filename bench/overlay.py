"""Whether stock vLLM really loads an overlay. VLLM_PYTHON names the Python of a vLLM installation."""

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

from bench.calibration import MODELS
from bench.measure import at_least
from seatrial.base.verdict import Check, passes_if
from seatrial.models.scales import read_scales
from seatrial.scripts.kv_calibrate import CalibrateOptions, kv_calibrate

READER = """
import json, sys, vllm

def read(model):
    return [[each.kv_cache_dtype, each._k_scale_float, each._v_scale_float]
            for each in model.modules() if hasattr(each, "_k_scale_float")]

llm = vllm.LLM(sys.argv[1], max_model_len=256, enforce_eager=True, gpu_memory_utilization=0.15)
reply = llm.chat([{"role": "user", "content": "What is the capital of France?"}], vllm.SamplingParams(temperature=0))
print(json.dumps([vllm.__version__, llm.apply_model(read)[0], reply[0].outputs[0].text]))
"""
SETTINGS = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # for `apply_model`, which sends a function to its own worker
    "HF_HUB_OFFLINE": "1",
}


def scales_read_back_from_vllm():
    """vLLM loads SmolLM2-135M's overlay with no cache flag and answers a question. Then each attention layer's
    cache type and scales are read from the running model, and compared with kv_scales.json."""
    with tempfile.TemporaryDirectory() as out:
        with patch.dict(os.environ, SEATRIAL_EVIDENCE=out):
            made = kv_calibrate(
                MODELS["135M"], Path(out, "scales"), options=CalibrateOptions(context=256, max_tokens=512)
            )
        argv = [os.environ["VLLM_PYTHON"], "-c", READER, made.overlay]
        printed = subprocess.check_output(argv, env=os.environ | SETTINGS, text=True)
        scales = read_scales(made.scales)
    version, loaded, reply = json.loads(next(line for line in printed.splitlines() if line.startswith('["')))
    equal = [
        kind.startswith("fp8")
        and math.isclose(k, layer.k.fp8_scale, rel_tol=1e-6)
        and math.isclose(v, layer.v.fp8_scale, rel_tol=1e-6)
        for (kind, k, v), layer in zip(loaded, scales.layers.values(), strict=True)
    ]
    yield at_least(
        "scales_loaded",
        "Layers with their scales",
        sum(equal),
        len(equal),
        f"{{value}} of {{target}}, on vLLM {version}",
    )
    yield Check("answer", passes_if("Paris" in reply), repr(reply), {"label": "Its answer"})


BENCHMARKS = [scales_read_back_from_vllm]
