"""vLLM: its flags, log lines, metrics and request options."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base.errors import BadKey, raise_together
from seatrial.engines import vllm_nodes, vllm_six_bit
from seatrial.engines.common import (
    Failure,
    KnownImage,
    flags,
    managed_flag_mistakes,
    python_health_command,
)
from seatrial.engines.flag_list import CommandLine
from seatrial.engines.vllm_memory import cache as cache
from seatrial.engines.vllm_memory import kv_cache_type, memory_fraction
from seatrial.engines.vllm_memory import read_boot as read_boot
from seatrial.engines.vllm_models import companions as companions
from seatrial.engines.vllm_models import fetch_model as fetch_model
from seatrial.engines.vllm_models import model_mounts as model_mounts
from seatrial.engines.vllm_models import model_path as model_path
from seatrial.engines.vllm_models import named_files as named_files
from seatrial.engines.vllm_models import summarize_model as summarize_model
from seatrial.engines.vllm_models import unusable_model as unusable_model
from seatrial.vllm_plugin import CANNOT_SERVE

if TYPE_CHECKING:
    from seatrial.spec.release import Adapter
    from seatrial.spec.shape import LaneSpec

COMMAND = CONTAINER_COMMAND = ["vllm", "serve"]

OVERHEAD_GIB = 2.0
COMMAND_LINE = CommandLine(
    help_flag="--help=all",
    always_listed="--max-model-len",
    parse_error=r"error: (unrecognized arguments|argument |ambiguous option)",
    is_argparse=True,
    needs_gib=1.5,
    is_quick=False,
)
SHORT_FLAGS = re.compile(r"(ac|cc|dc|sc)(\..*)?|asc|dcp|dp[abehlmnpr]?|ep|n|pcp|pp|q|r|tp|O[0-3]?")
COMPILE_CACHES = {
    "VLLM_CACHE_ROOT": ".cache/vllm",
    "FLASHINFER_WORKSPACE_BASE": ".cache/flashinfer",
    "TRITON_CACHE_DIR": ".triton",
}
KNOWN_IMAGES = [
    KnownImage(r"vllm/vllm-openai:.*cu12", 12, 25),
    KnownImage(r"vllm/vllm-openai:.*cu13", 13, 25),
    KnownImage(r"vllm/vllm-openai:v0\.1?\d\.", 12, 25),
    KnownImage(r"vllm/vllm-openai(:(v|latest|nightly)|$|@sha256:(8bd082c2|3fb023cc))", 13, 25),
    KnownImage(r"vllm/vllm-openai[:@]", None, 25),
]
# It runs a kernel, since an image can see a GPU that it has no code for.
GPU_PROBE = "import torch; torch.ones(8, device='cuda').sum().item(); print('CUDA0:', torch.cuda.get_device_name(0))"

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
DETAILS_FLAG = "enable-prompt-tokens-details"
MANAGED_FLAGS = {
    "model": "`model`",
    "revision": "`revision`",
    "max-model-len": "`context`",
    "gpu-memory-utilization": "`memory_fraction`",
    "device-memory-utilization": "`memory_fraction`",
    "served-model-name": "the lane's name",
    "host": "the runtime",
    "port": "`port`",
}

ADAPTER_FLAGS = dict.fromkeys(["enable-lora", "lora-modules", "max-lora-rank"], "`adapter`")
METRICS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "generation_tokens",
    "vllm:request_success_total": "requests",  # aborts and errors too
    "vllm:prefix_cache_queries_total": "prefix_cache_queries",
    "vllm:prefix_cache_hits_total": "prefix_cache_hits",
    "vllm:external_prefix_cache_hits_total": "prefix_cache_hits",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_drafts_total": "spec_drafts",
    "vllm:spec_decode_num_draft_tokens_total": "spec_draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "spec_accepted_tokens",
    "vllm:spec_decode_num_accepted_tokens_per_pos_total": "spec_accepted_at",
    "vllm:cache_config_info": "cache_config",
    "vllm:prompt_tokens_created": "started",
    "process_start_time_seconds": "started",
}
# A prompt is counted only with its first token. But the scheduler takes cache blocks for each chunk of a prefill, and
# reports the cache's use after every step.
PROGRESS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:generation_tokens_total": "generation_tokens",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:kv_cache_usage_perc": "cache_use",
    "vllm:gpu_cache_usage_perc": "cache_use",
}
COUNTS_CACHED_TOKENS = True
COUNTER_DIGITS = 15
TOKENIZE_KEY = "prompt"

SCALED_CACHES = ("fp8", "fp8_e4m3")
SCALES_NOT_LOADED = re.compile(r"Using KV cache scaling factor 1\.0|[kv]_scale is not loaded")

FAILURES = [
    Failure(f"{CANNOT_SERVE}: ", "Remove the lane's kv_cache, and it serves an fp8 cache on the same scales."),
    Failure(
        r"Free memory on device .* is less than (desired|the engine's budget)",
        "Boot this lane earlier, lower its memory_fraction, or free memory on the box.",
        is_of_free_memory=True,
    ),
    Failure(r"Available memory on node .* is less than", "Lower memory_fraction or VLLM_CPU_KVCACHE_SPACE."),
    Failure(
        r"No available memory for the cache blocks",
        "The weights fill the lane. Raise memory_fraction.",
        is_of_free_memory=True,
    ),
    Failure(
        r"To serve at least one request",
        "The KV pool is smaller than one context. Lower context, raise memory_fraction or use an fp8 cache.",
        is_of_free_memory=True,
    ),
    Failure(
        r"exceeds available Mamba cache blocks", "Lower max-num-seqs, or raise memory_fraction.", is_of_free_memory=True
    ),
    Failure(
        r"is greater than the derived(?!.*json\)\. VLLM_ALLOW_LONG)",  # not the warning of a boot that allows it
        'Lower context to the model\'s window, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN = "1" in its env.',
    ),
    Failure(
        r"Error in memory profiling",
        "Another process changed its memory use during the boot. Set kv-cache-memory-bytes to skip profiling.",
        repeats=False,
    ),
    Failure(r"must be divisible by tensor parallel size", "Choose a tensor-parallel-size that divides them."),
    Failure(COMMAND_LINE.parse_error, "Fix the flag in the lane's args."),
    Failure(r"CUDA out of memory|OutOfMemoryError", "Lower memory_fraction, or free memory.", repeats=False),
    Failure(r"Address already in use", "Free the port, or set another `port` for the lane."),
]


def mistakes(lane: LaneSpec) -> Iterator[BadKey]:
    yield from managed_flag_mistakes(lane.args, MANAGED_FLAGS | (ADAPTER_FLAGS if lane.adapter else {}))
    for key in [key for key in ("quantization", "gguf_file", "mmproj") if getattr(lane, key)]:
        yield BadKey(key, "this key is for llamacpp lanes. vLLM's own flags go under `args`.")
    yield from (*vllm_six_bit.mistakes(lane), *vllm_nodes.mistakes(lane))
    if lane.kv_scales and not lane.kv_cache and kv_cache_type(lane) not in SCALED_CACHES:
        yield BadKey(
            "args.kv-cache-dtype", 'with kv_scales, set "fp8" or nothing. For six bits, set kv_cache = "e2m3".'
        )
    if lane.kv_scales and (
        lane.arg("hf-config-path") or lane.arg("load-format", "config-format") in ("dummy", "mistral")
    ):
        yield BadKey("kv_scales", "hf-config-path, or this load or config format, would bypass the scales. Remove it.")
    if lane.kv_scales and re.search("rope|rotary|quantization", str(lane.arg("hf-overrides"))):
        yield BadKey("args.hf-overrides", "the scales were measured without it. Put it in the model's config.json.")
    if lane.arg("enable-auto-tool-choice") is True and not lane.arg("tool-call-parser", "config"):
        yield BadKey("args.enable-auto-tool-choice", "vLLM does not start with this alone. Set tool-call-parser too.")
    try:
        companions(lane)
    except (ValueError, AttributeError, TypeError):
        yield BadKey("args.speculative-config", 'write a table, like { method = "...", model = "..." }.')


def validate(lane: LaneSpec) -> None:
    raise_together(mistakes(lane))


def adapter_path(folder: Path, model: str) -> Path:
    return folder


def convert_adapter(folder: Path, model: str) -> None:
    """Do nothing: vLLM reads a PEFT folder as it is."""


def needs_scales(lane: LaneSpec) -> bool:
    return kv_cache_type(lane) in SCALED_CACHES


def scales_warning(log: str) -> str | None:
    return match[0] if (match := SCALES_NOT_LOADED.search(log)) else None


def arguments(name: str, lane: LaneSpec, model: str, host: str, port: int, adapter: Adapter | None = None) -> list[str]:
    names = list(dict.fromkeys([name, lane.model_id]))
    managed: dict[str, Any] = {
        "served-model-name": names,
        "host": host,
        "port": port,
        "revision": lane.revision,
        "max-model-len": lane.context,
        "gpu-memory-utilization": memory_fraction(lane),
        "kv-cache-dtype": kv_cache_type(lane) if lane.kv_scales and lane.arg("kv-cache-dtype") is None else None,
        **vllm_six_bit.managed_flags(lane),
        **vllm_nodes.managed_flags(lane),
        **{flag: value for flag, value in lane.kind.flags.get("vllm", {}).items() if lane.arg(flag) is None},
        # Each reply then proves by itself that it was cold, even while other clients use the lane.
        DETAILS_FLAG: True if lane.kind.is_chat and lane.arg(DETAILS_FLAG) is None else None,
    }
    if adapter:  # vLLM applies one only to requests that name it, so it takes the lane's names
        managed |= {
            "served-model-name": f"{name}.base",
            "enable-lora": True,
            "lora-modules": [f"{alias}={adapter.served}" for alias in names],
            "max-lora-rank": next((rank for rank in LORA_RANKS if rank >= adapter.rank), adapter.rank),
        }
    return [model, *flags(managed), *render_args(lane.args)]


def render_args(args: Mapping[str, Any]) -> list[str]:
    argv = []
    for key, value in args.items():
        rendered = flags({"enable-expert-parallel" if key == "ep" and value is False else key: value}, SHORT_FLAGS)
        # argparse would read a separate value that starts with a dash as the next flag.
        argv += ["=".join(rendered)] if isinstance(value, str) and value.startswith("-") else rendered
    return argv


def gpu_probe(command: list[str]) -> list[str]:
    return ["python3", "-c", GPU_PROBE]


def environment(hub: str) -> dict[str, str]:
    # Offline, because all was fetched before anything stopped: a boot must not depend on the network.
    return {"HF_HUB_CACHE": hub, "HF_HUB_OFFLINE": "1"}


def request_options(at_least: int, salt: str, warm: bool) -> dict[str, Any]:
    return {"cache_salt": salt, "min_tokens": at_least}


health_command = python_health_command
