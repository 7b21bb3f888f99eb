"""vLLM: its flags, log lines, metrics and request options."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base import paths
from seatrial.base.errors import BadKey, raise_together
from seatrial.base.files import GIB
from seatrial.engines.common import (
    CONTAINER_HUB,
    BootFacts,
    CacheSettings,
    Failure,
    flags,
    last_numbers,
    managed_flag_mistakes,
    mount_local_model,
    python_health_command,
)
from seatrial.models import hub

if TYPE_CHECKING:
    from seatrial.spec.release import Adapter, Overlay
    from seatrial.spec.shape import LaneSpec

COMMAND = CONTAINER_COMMAND = ["vllm", "serve"]

# Always rendered, because some versions read an unset fraction as the whole board.
DEFAULT_MEMORY_FRACTION = 0.8
OVERHEAD_GIB = 2.0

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
COUNTS_CACHED_TOKENS = True
COUNTER_DIGITS = 15
TOKENIZE_KEY = "prompt"

SCALED_CACHES = ("fp8", "fp8_e4m3")
SCALES_NOT_LOADED = re.compile(r"Using KV cache scaling factor 1\.0|[kv]_scale is not loaded")

FAILURES = [
    Failure(
        r"Free memory on device .* is less than (desired|the engine's budget)",
        "Boot this lane earlier, lower its memory_fraction, or free memory on the box.",
    ),
    Failure(r"Available memory on node .* is less than", "Lower memory_fraction or VLLM_CPU_KVCACHE_SPACE."),
    Failure(r"No available memory for the cache blocks", "The weights fill the lane. Raise memory_fraction."),
    Failure(
        r"To serve at least one request",
        "The KV pool is smaller than one context. Lower context, raise memory_fraction or use an fp8 cache.",
    ),
    Failure(r"exceeds available Mamba cache blocks", "Lower max-num-seqs, or raise memory_fraction."),
    Failure(
        r"is greater than the derived",
        'Lower context to the model\'s window, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN = "1" in its env.',
    ),
    Failure(
        r"Error in memory profiling",
        "Another process changed its memory use during the boot. Set kv-cache-memory-bytes to skip profiling.",
        repeats=False,
    ),
    Failure(r"error: (unrecognized arguments|argument )", "Fix the flag in the lane's args."),
    Failure(r"CUDA out of memory|OutOfMemoryError", "Lower memory_fraction, or free memory.", repeats=False),
    Failure(r"Address already in use", "Free the port, or set another `port` for the lane."),
]


def mistakes(lane: LaneSpec) -> Iterator[BadKey]:
    yield from managed_flag_mistakes(lane.args, MANAGED_FLAGS | (ADAPTER_FLAGS if lane.adapter else {}))
    if lane.quantization or lane.gguf_file:
        key = "quantization" if lane.quantization else "gguf_file"
        yield BadKey(key, "this key is for llamacpp lanes. vLLM's own flags go under `args`.")
    if lane.kv_scales and kv_cache_type(lane) not in SCALED_CACHES:
        yield BadKey("args.kv-cache-dtype", 'kv_scales are for an "fp8" cache. Set that, or leave it out.')
    if lane.kv_scales and (
        lane.arg("hf-config-path") or lane.arg("load-format", "config-format") in ("dummy", "mistral")
    ):
        yield BadKey("kv_scales", "hf-config-path, or this load or config format, would bypass the overlay. Remove it.")
    if lane.kv_scales and re.search("rope|rotary|quantization", str(lane.arg("hf-overrides"))):
        yield BadKey("args.hf-overrides", "the scales were measured without it. Put it in the model's config.json.")
    try:
        companions(lane)
    except (ValueError, AttributeError, TypeError):
        yield BadKey("args.speculative-config", 'write a table, like { method = "...", model = "..." }.')


def validate(lane: LaneSpec) -> None:
    raise_together(mistakes(lane))


def model_path(lane: LaneSpec, fingerprint: str) -> str:
    return lane.model


def fetch_model(lane: LaneSpec, model: str) -> list[str]:
    return [
        repo if repo.startswith("/") else f"{repo}@{hub.fetch_snapshot(repo, revision).name}"
        for repo, revision in [(model, lane.revision), *companions(lane)]
    ]


def model_mounts(lane: LaneSpec, model: str, overlay: Overlay | None) -> tuple[str, list[tuple[str, str]]]:
    mounts = [(str(paths.hub()), CONTAINER_HUB)]
    if overlay:  # its links are absolute, so what they lead to is mounted where the box has it
        linked = model if lane.is_local else str(paths.hub())
        return overlay.folder, [*mounts, (linked, linked), (overlay.folder, overlay.folder)]
    inside, local = mount_local_model(Path(model)) if lane.is_local else (model, [])
    return inside, [*mounts, *local]


def adapter_path(folder: Path, model: str) -> Path:
    return folder


def convert_adapter(folder: Path, model: str) -> None:
    """Do nothing: vLLM reads a PEFT folder as it is."""


def needs_scales(lane: LaneSpec) -> bool:
    return kv_cache_type(lane) in SCALED_CACHES


def scales_warning(log: str) -> str | None:
    return match[0] if (match := SCALES_NOT_LOADED.search(log)) else None


def memory_fraction(lane: LaneSpec) -> float:
    return lane.memory_fraction or DEFAULT_MEMORY_FRACTION


def kv_cache_type(lane: LaneSpec) -> str:
    return str(lane.arg("kv-cache-dtype") or ("fp8" if lane.kv_scales else "auto"))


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
    argv = [model, *flags(managed)]
    for key, value in lane.args.items():
        rendered = flags({key: value})
        # argparse would read a separate value that starts with a dash as the next flag.
        argv += ["=".join(rendered)] if isinstance(value, str) and value.startswith("-") else rendered
    return argv


def companions(lane: LaneSpec) -> list[tuple[str, str | None]]:
    drafter = lane.arg("speculative-config", "sc") or {
        "model": lane.arg("speculative-config.model"),
        "revision": lane.arg("speculative-config.revision"),
    }
    drafter = json.loads(drafter) if isinstance(drafter, str) else drafter
    named = [(drafter.get("model"), drafter.get("revision")), (lane.arg("tokenizer"), lane.arg("tokenizer-revision"))]
    return [(model, revision) for model, revision in named if model and "/" in model]  # "ngram" is no model


def cache(lane: LaneSpec, on_gpu: bool) -> CacheSettings:
    pinned = _size(lane.arg("kv-cache-memory-bytes", "kv-cache-memory"))
    if not on_gpu:
        pinned = _size(lane.env.get("VLLM_CPU_KVCACHE_SPACE")) * GIB or pinned
    kv_type, model_type = kv_cache_type(lane), str(lane.arg("dtype") or "auto")
    chosen = model_type if kv_type == "auto" else kv_type
    is_quantized = re.match("fp8|int[48]|nvfp4|turboquant|ultraquant", chosen)  # those of four bits take less still
    value_bytes = 1 if is_quantized else 4 if chosen in ("float32", "float") else 2
    return CacheSettings(
        fraction=memory_fraction(lane) if on_gpu or not pinned else None,
        pinned_gib=pinned / GIB or None,
        value_bytes=value_bytes,
        is_type_set=kv_type in ("bfloat16", "float16") or value_bytes != 2,  # a checkpoint may ask for fp8 by itself
        smaller_type=('kv-cache-dtype = "fp8"', 1) if value_bytes > 1 else None,
        block_tokens=int(_size(lane.arg("block-size"))) or (16 if on_gpu else 128),
        batch_tokens=int(_size(lane.arg("max-num-batched-tokens"))) or 2048,
    )


def _size(value: object) -> float:
    """Read a size as vLLM does: 8k is 8,000 and 8K is 8,192. Return zero if it is unset or invalid."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", str(value))
    if match is None:
        return 0
    base = 1024 if match[2].isupper() else 1000
    return float(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1 if match[2] else 0))


def read_boot(log: str, lane: LaneSpec | None = None) -> BootFacts:
    memory, kv_gib = {}, None
    if older := last_numbers("is # GiB for weight, # GiB for peak activation, # GiB for non-torch memory", log):
        memory = {"consumed_gib": round(older[0] + older[2], 2), "activation_gib": older[1]}
    if usage := last_numbers(r"is # GiB for consumed memory [^,]*, # GiB for peak activation", log):
        memory = {"consumed_gib": usage[0], "activation_gib": usage[1]}
    if graphs := last_numbers("and # GiB for CUDAGraph memory", log):
        memory["cuda_graph_gib"] = graphs[0]
    if (share := last_numbers(r"utilization is \(#, # GiB\)", log)) and "consumed_gib" in memory:
        kv_gib = round(share[1] - memory["consumed_gib"] - memory["activation_gib"], 2)
    stated = last_numbers("Available KV cache memory: # GiB", log) or last_numbers(r"\(#/#\) GiB for KV cache", log)
    tokens, context = next(iter(last_numbers("PU KV cache size: # tokens", log)), None), None
    if concurrency := last_numbers("concurrency for # tokens per request: #x", log):
        context, requests = concurrency
        # The first figure is finer, but some versions print it far too low for a hybrid model.
        tokens = tokens if tokens and abs(tokens / context - requests) < 0.011 else context * requests
    return BootFacts(memory, stated[0] if stated else kv_gib, round(tokens or 0) or None, round(context or 0) or None)


def environment(hub: str) -> dict[str, str]:
    # Offline, because all was fetched before anything stopped: a boot must not depend on the network.
    return {"HF_HUB_CACHE": hub, "HF_HUB_OFFLINE": "1"}


def request_options(at_least: int, salt: str, warm: bool) -> dict[str, Any]:
    return {"cache_salt": salt, "min_tokens": at_least}


health_command = python_health_command
