"""vLLM's memory: what a lane's flags ask for, and what its boot log says that it got."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from seatrial.base.files import GIB
from seatrial.engines.common import BootFacts, CacheSettings, count_of, last_numbers
from seatrial.engines.vllm_nodes import parallel_size
from seatrial.engines.vllm_six_bit import VALUE_BYTES as SIX_BIT_BYTES
from seatrial.spec.flags import flag_name
from seatrial.vllm_plugin import PAGE_TOKENS

if TYPE_CHECKING:
    from seatrial.spec.shape import LaneSpec

# Always rendered, because some versions read an unset fraction as the whole board.
DEFAULT_MEMORY_FRACTION = 0.8
# Flags that change the cache's size in ways that the budget does not follow. A config file may hold any of them.
CHANGES_CACHE = re.compile(
    r"config$|hf-config-path|hf-overrides|speculative-config|sc\b|(de|pre)\w+-context-parallel|[dp]cp$|mamba-"
    r"|num-gpu-blocks-override|disable-sliding-window|disable-hybrid|kv-cache-dtype-skip|kv-sharing|kv-offloading"
)
KEEPS_WEIGHTS_ELSEWHERE = re.compile(r"config$|.*offload|language-model-only|hf-overrides|dp$|data-par")
LOADED_WEIGHTS = 0.8  # a checkpoint may hold layers that are not loaded, such as those of its own drafter
WHOLE_LOADERS = (None, "auto", "hf", "mistral", "safetensors", "fastsafetensors", "runai_streamer", "instanttensor")


def memory_fraction(lane: LaneSpec) -> float:
    return lane.memory_fraction or DEFAULT_MEMORY_FRACTION


def kv_cache_type(lane: LaneSpec) -> str:
    return str(lane.kv_cache or lane.arg("kv-cache-dtype") or ("fp8" if lane.kv_scales else "auto"))


def cache(lane: LaneSpec, on_gpu: bool) -> CacheSettings:
    pinned = parse_size(lane.arg("kv-cache-memory-bytes", "kv-cache-memory"))
    if not on_gpu:
        pinned = parse_size(lane.env.get("VLLM_CPU_KVCACHE_SPACE")) * GIB or pinned
    kv_type, model_type = kv_cache_type(lane), str(lane.arg("dtype") or "auto")
    chosen = model_type if kv_type == "auto" else kv_type
    is_quantized = re.match("fp8|int[48]|nvfp4|turboquant|ultraquant", chosen)  # those of four bits take less still
    value_bytes = SIX_BIT_BYTES if lane.kv_cache else 1 if is_quantized else 4 if chosen in ("float32", "float") else 2
    names = [flag_name(key) for key in lane.args]
    unfollowed = [f"the flag {name}" for name in names if CHANGES_CACHE.match(name)]
    unfollowed += [f"the cache type {chosen}"] if is_quantized and not re.fullmatch(r"fp8(_e\dm\d)?", chosen) else []
    tensor, pipeline, data = (parallel_size(lane, kind) for kind in ("tensor", "pipeline", "data"))
    is_all_loaded = lane.arg("load-format") in WHOLE_LOADERS and not any(map(KEEPS_WEIGHTS_ELSEWHERE.match, names))
    return CacheSettings(
        fraction=memory_fraction(lane) if on_gpu or not pinned else None,
        pinned_gib=pinned / GIB or None,
        value_bytes=value_bytes,
        is_type_set=kv_type in ("bfloat16", "float16") or value_bytes != 2,  # a checkpoint may ask for fp8 by itself
        smaller_type=('kv-cache-dtype = "fp8"', 1) if value_bytes > 1 else None,
        block_tokens=int(parse_size(lane.arg("block-size")))
        or (PAGE_TOKENS if lane.kv_cache else 16 if on_gpu else 128),
        batch_tokens=int(parse_size(lane.arg("max-num-batched-tokens"))) or 2048,
        why_estimated=f"Seatrial does not follow {unfollowed[0]}" if unfollowed else "",
        tensor_parallel=tensor,
        pipeline_parallel=pipeline,
        gpu_count=max(tensor * pipeline * data // (count_of(lane.arg("nnodes", "n")) or len(lane.workers) + 1), 1),
        least_weights=LOADED_WEIGHTS if is_all_loaded else 0,
        may_quantize=bool(lane.arg("quantization", "q", "quantization-config")),
        may_use_other_boxes=lane.arg("distributed-executor-backend") not in (None, "mp", "uni")
        or any(re.match("data-parallel-size-local|data-parallel-(rank|backend)|dp[lnb]$", name) for name in names),
        extends_context=any(re.search(r"rope[_-]|max_position", f"{key} {value}") for key, value in lane.args.items()),
    )


def parse_size(value: object) -> float:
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
