"""llama.cpp's server: its flags, log lines, metrics and request options."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base.errors import BadKey, raise_together, suggest
from seatrial.base.files import content_hash
from seatrial.engines.common import (
    BootFacts,
    CacheSettings,
    Failure,
    flags,
    last_numbers,
    managed_flag_mistakes,
    mount_local_model,
)
from seatrial.engines.llamacpp_models import adapter_to_gguf, fetch_gguf, gguf_path

if TYPE_CHECKING:
    from seatrial.spec.release import Adapter, Overlay
    from seatrial.spec.shape import LaneSpec

COMMAND = ["llama-server"]
CONTAINER_COMMAND = ["/app/llama-server"]

OVERHEAD_GIB = 0.2
CONTEXT_STEP = 256  # llama.cpp rounds each slot's window up to this

QUANTIZATIONS = [
    *("f32", "f16", "bf16", "q8_0", "q6_k", "q5_0", "q5_1", "q5_k_s", "q5_k_m", "q4_0", "q4_1", "q4_k_s", "q4_k_m"),
    *("q3_k_s", "q3_k_m", "q3_k_l", "q2_k", "iq4_nl", "iq4_xs", "iq3_s", "iq3_m"),
]

# Bytes a value. A quantized block holds 32 of them and a scale.
CACHE_TYPES = {"f32": 4, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32, "q4_0": 18 / 32}

MANAGED_FLAGS = {
    **dict.fromkeys(["model", "m", "hf-repo", "hf", "model-url"], "`model`"),
    **dict.fromkeys(["ctx-size", "c"], "`context`"),
    **dict.fromkeys(["alias", "a"], "the lane's name"),
    **dict.fromkeys(["embedding", "embeddings", "rerank", "reranking"], "`task`"),
    **dict.fromkeys(["spec-draft-hf", "hf-repo-draft", "hfd", "hfrd"], "`model-draft`, since a boot fetches nothing"),
    "metrics": "its need for them",
    "host": "the runtime",
    "port": "`port`",
}

ADAPTER_FLAGS = dict.fromkeys(["lora", "lora-scaled", "lora-init-without-apply"], "`adapter`")
METRICS = {
    "llamacpp:requests_processing": "running",
    "llamacpp:requests_deferred": "waiting",
    "llamacpp:prompt_tokens_total": "prompt_tokens",
    "llamacpp:tokens_predicted_total": "generation_tokens",
}
COUNTS_CACHED_TOKENS = False
COUNTER_DIGITS = 6  # it prints 1234567 as 1.23457e+06
TOKENIZE_KEY = "content"

FAILURES = [
    Failure(
        r"error: invalid argument|error while handling argument|error: unknown argument",
        "Fix the flag in the lane's args: `llama-server --help` lists them.",
    ),
    Failure(r"couldn't bind HTTP server socket", "Free the port, or set another `port` for the lane."),
    Failure(
        r"failed to allocate|out of memory|bad_alloc",
        "Lower context or parallel, use a smaller quantization, or free memory.",
        repeats=False,
    ),
    Failure(r"unknown model architecture", "This llama.cpp is too old for the model. Use a newer build."),
    Failure(
        r"invalid magic|failed to open GGUF file|error loading model:",
        "The model is not a whole GGUF file. Replace it, or delete it from the cache to fetch it again.",
    ),
]


def mistakes(lane: LaneSpec) -> Iterator[BadKey]:
    yield from managed_flag_mistakes(lane.args, MANAGED_FLAGS | (ADAPTER_FLAGS if lane.adapter else {}))
    if lane.memory_fraction is not None:
        yield BadKey("memory_fraction", "llama.cpp takes no fraction. Give `memory.resident_gib` instead.")
    if lane.kv_scales:
        yield BadKey("kv_scales", "this key is for vllm lanes. llama.cpp computes its own scales.")
    if lane.context % CONTEXT_STEP:
        nearest = max(1, round(lane.context / CONTEXT_STEP)) * CONTEXT_STEP
        yield BadKey("context", f"llama.cpp serves multiples of {CONTEXT_STEP}. Use {nearest}.")
    if type(lane.arg("parallel", "np") or 1) is not int:
        yield BadKey("args.parallel", "write a whole number: the size of the cache is computed from it.")
    if lane.quantization and lane.quantization.lower() not in QUANTIZATIONS:
        problem = f"{lane.quantization!r} is not a GGUF type. {suggest(lane.quantization, QUANTIZATIONS)}"
        yield BadKey("quantization", problem)
    if lane.quantization and lane.model.lower().endswith(".gguf"):
        yield BadKey("quantization", "a GGUF file is served as it is. Remove this key.")


def validate(lane: LaneSpec) -> None:
    raise_together(mistakes(lane))


def model_path(lane: LaneSpec, fingerprint: str) -> str:
    return str(gguf_path(lane, fingerprint))


def fetch_model(lane: LaneSpec, model: str) -> list[str]:
    return [fetch_gguf(lane, Path(model))]


def model_mounts(lane: LaneSpec, model: str, overlay: Overlay | None) -> tuple[str, list[tuple[str, str]]]:
    return mount_local_model(Path(model))


def adapter_path(folder: Path, model: str) -> Path:
    return folder / f"{content_hash(model)}.gguf"


def convert_adapter(folder: Path, model: str) -> None:
    if not adapter_path(folder, model).exists():
        adapter_to_gguf(folder, Path(model), adapter_path(folder, model))


def needs_scales(lane: LaneSpec) -> bool:
    return False  # it computes a scale for each block of its cache


def scales_warning(log: str) -> str | None:
    return None


def cache_tokens(lane: LaneSpec) -> int:
    """Return the cache's size in tokens. `context` is one request's window, and `parallel` slots divide the cache."""
    slots: int = lane.arg("parallel", "np") or 1
    return lane.context if lane.arg("kv-unified", "kvu") else lane.context * max(slots, 1)


def arguments(name: str, lane: LaneSpec, model: str, host: str, port: int, adapter: Adapter | None = None) -> list[str]:
    managed: dict[str, Any] = {
        "model": model,
        "alias": name,
        "host": host,
        "port": port,
        "ctx-size": cache_tokens(lane),
        "metrics": True,
        "lora": adapter and adapter.served,
        **lane.kind.flags.get("llamacpp", {}),
    }
    if lane.kind.is_pooled:
        # A pooled input must fit one batch, or the lane would refuse part of the context that it reports.
        for names in (("batch-size", "b"), ("ubatch-size", "ub")):
            managed[names[0]] = lane.context if lane.arg(*names) is None else None
    return [*flags(managed), *flags(lane.args)]


def companions(lane: LaneSpec) -> list[tuple[str, str | None]]:
    drafter = lane.arg("spec-draft-model", "model-draft", "md")
    return [(str(drafter), None)] if drafter else []


def cache(lane: LaneSpec, on_gpu: bool) -> CacheSettings:
    types = (lane.arg("cache-type-k", "ctk"), lane.arg("cache-type-v", "ctv"))
    value_bytes = sum(CACHE_TYPES.get(str(name), 2) for name in types) / 2
    smaller = ('cache-type-k = "q8_0", cache-type-v = "q8_0"', CACHE_TYPES["q8_0"]) if value_bytes >= 2 else None
    contexts = cache_tokens(lane) // lane.context
    return CacheSettings(contexts=contexts, value_bytes=value_bytes, smaller_type=smaller, batch_tokens=512)


def read_boot(log: str, lane: LaneSpec | None = None) -> BootFacts:
    log = log.rpartition("system_info: ")[2]  # the last boot
    buffers = [float(size) for size in re.findall(r"buffer size = +(\d+\.\d+) MiB", log)]  # in a verbose log
    mib = sum(last_numbers(r"projected to use # MiB of \w+ memory", log)) or sum(buffers)
    slots, window = last_numbers("n_slots = #", log), last_numbers("(?:new slot, n_ctx|n_ctx_slot) = #", log)
    # Some logs do not say that the slots share one cache, and then the lane's flag does.
    is_shared = re.search(r"kv_unified\s*= '?true", log) or (lane and lane.arg("kv-unified", "kvu"))
    tokens = round(window[0] * (1 if is_shared else slots[0])) if slots and window else None
    return BootFacts({"resident_gib": round(mib / 1024, 2)} if mib else {}, kv_tokens=tokens)


def environment(hub: str) -> dict[str, str]:
    return {}


def request_options(at_least: int, salt: str, warm: bool) -> dict[str, Any]:
    return {"cache_prompt": warm}


def health_command(url: str) -> list[str]:
    return ["curl", "--fail", "--silent", "--noproxy", "*", "--max-time", "5", url]
