"""llama.cpp's server: its flags, log lines, metrics and request options."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base.errors import BadKey, raise_together, suggest
from seatrial.base.files import content_hash
from seatrial.engines.common import (
    BootFacts,
    CacheSettings,
    Failure,
    KnownImage,
    count_of,
    files_named_by,
    flags,
    last_numbers,
    managed_flag_mistakes,
    mount_local_model,
)
from seatrial.engines.flag_list import CommandLine
from seatrial.engines.llamacpp_models import (
    adapter_to_gguf,
    fetch_gguf,
    fetch_mmproj,
    gguf_path,
    mmproj_path,
    summarize_gguf,
    summarize_mmproj,
)
from seatrial.models import summary
from seatrial.models.gguf_header import is_gguf
from seatrial.spec.flags import flag_name
from seatrial.spec.lane_paths import path_on_box

if TYPE_CHECKING:
    from seatrial.spec.release import Adapter, Overlay
    from seatrial.spec.shape import LaneSpec

COMMAND = ["llama-server"]
CONTAINER_COMMAND = ["/app/llama-server"]

COMMAND_LINE = CommandLine(
    help_flag="--help",
    always_listed="--ctx-size",
    parse_error=r"error: (invalid argument|unknown argument|the supplied chat)|error while handling argument",
    variable_error=r"error while handling environment variable",
    acts_while_parsing=("--log-file", "--rpc", "--mmproj-url", "--hf-repo-v", "--docker-repo"),
)
SHORT_FLAGS = re.compile(
    "b|bs|C|cb|Cb|Cbd|Cd|cmoe|cmoed|cpent|Cr|cram|Crb|Crd|ctk|ctkd|ctv|ctvd|ctxcp|dev|devd|dio|dt|e|fa|fitc|fitt|j|jf"
    "|kvo|kvu|l|lcd|lcs|lv|md|mg|mm|mv|n|ncmoe|ncmoed|ndio|ngl|ngld|nkvo|no-kvu|nocb|np|nr|ot|otd|r|rea|s|sm|sp|sps"
    "|t|tb|tbd|td|to|ts|ub|v"
)
# A short flag has no `--no-` form, so `false` needs the long one.
LONG_SWITCHES = {"cb": "cont-batching", "dio": "direct-io", "e": "escape", "kvo": "kv-offload", "kvu": "kv-unified"}
DRAFTER_FLAGS = ("spec-draft-model", "model-draft", "md")
HUB_DRAFTER_FLAGS = ("spec-draft-hf", "hf-repo-draft", "hfd", "hfrd")
MMPROJ_FLAGS = dict.fromkeys(["mmproj", "mm", "mmproj-url", "mmu"], "`mmproj`")
GGUF_FLAGS = (*DRAFTER_FLAGS, "mmproj", "mm", "lora", "lora-scaled", "control-vector", "control-vector-scaled")
FILE_FLAGS = (
    *(*DRAFTER_FLAGS, "mmproj", "mm", "model-vocoder", "mv", "chat-template-file", "grammar-file", "json-schema-file"),
    *("jf", "lookup-cache-static", "lcs", "api-key-file", "ssl-key-file", "ssl-cert-file", "slot-save-path"),
    *("media-path", "webui-config-file", "ui-config-file"),
)
COMPILE_CACHES: dict[str, str] = {}
KNOWN_IMAGES = [
    KnownImage(r"ggml-org/llama\.cpp:\w+-cuda13", 13, 5),
    KnownImage(r"ggml-org/llama\.cpp:\w+-cuda", 12, 5),
    KnownImage(r"nvidia-ai-iot/llama_cpp", command=["llama-server"]),  # its tags move between CUDA versions
]

OVERHEAD_GIB = 0.2
CONTEXT_STEP = 256  # llama.cpp rounds each slot's window up to this

QUANTIZATIONS = [
    *("f32", "f16", "bf16", "q8_0", "q6_k", "q5_0", "q5_1", "q5_k_s", "q5_k_m", "q4_0", "q4_1", "q4_k_s", "q4_k_m"),
    *("q3_k_s", "q3_k_m", "q3_k_l", "q2_k", "iq4_nl", "iq4_xs", "iq3_s", "iq3_m"),
]

# Bytes a value. A quantized block holds 32 of them and a scale.
CACHE_TYPES = {"f32": 4, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32, "q4_0": 18 / 32}
CACHE_TYPES["iq4_nl"] = CACHE_TYPES["q4_0"]
LOADED_WEIGHTS = 0.5  # the embeddings stay on the host, and some models' are large
ALL_LAYERS = 99  # what people write for all of them

MANAGED_FLAGS = {
    **dict.fromkeys(["model", "m", "hf-repo", "hf", "model-url"], "`model`"),
    **dict.fromkeys(["ctx-size", "c"], "`context`"),
    **dict.fromkeys(["alias", "a"], "the lane's name"),
    **dict.fromkeys(["embedding", "embeddings", "rerank", "reranking"], "`task`"),
    **dict.fromkeys(HUB_DRAFTER_FLAGS, "`model-draft`, since a boot fetches nothing"),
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
# Its token counters move only when a prompt or a reply has ended. `steps` rises with each batch, of a prefill too.
# The loop that decodes also answers /metrics, so the page comes only between two batches.
PROGRESS = METRICS | {"llamacpp:n_decode_total": "steps", "llamacpp:n_tokens_max": "longest_tokens"}
COUNTS_CACHED_TOKENS = False
COUNTER_DIGITS = 6  # it prints 1234567 as 1.23457e+06
TOKENIZE_KEY = "content"

FAILURES = [
    Failure(COMMAND_LINE.parse_error, "Fix the flag in the lane's args: `llama-server --help` lists them."),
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
    yield from managed_flag_mistakes(lane.args, MMPROJ_FLAGS if lane.mmproj else {})
    if lane.memory_fraction is not None:
        yield BadKey("memory_fraction", "llama.cpp takes no fraction. Give `memory.resident_gib` instead.")
    if lane.kv_scales:
        yield BadKey("kv_scales", "this key is for vllm lanes. llama.cpp computes its own scales.")
    if lane.kv_cache:
        yield BadKey("kv_cache", "this key is for vllm lanes. Set cache-type-k and cache-type-v under `args`.")
    if lane.workers:
        yield BadKey("workers", "this key is for vllm lanes. A llama.cpp lane runs on one box.")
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
    return [fetch_gguf(lane, Path(model)), *([fetch_mmproj(lane)] if lane.mmproj else [])]


def summarize_model(lane: LaneSpec, model: str) -> summary.ModelSummary:
    loaded = files_named_by(lane.args, (*DRAFTER_FLAGS, "mmproj", "mm"))
    others = [summary.of_gguf(Path(path_on_box(lane.mounts, path))) for _, path in loaded]
    others += [summary.or_unknown(lambda: summarize_mmproj(lane))] if lane.mmproj else []
    return summary.or_unknown(lambda: summarize_gguf(lane, Path(model))).including(others)


def unusable_model(lane: LaneSpec) -> str | None:
    named = [path_on_box(lane.mounts, path) for key, path in named_files(lane) if flag_name(key) in GGUF_FLAGS]
    models = [lane.model] if lane.is_local and Path(lane.model).is_file() else []  # a folder is converted
    for path in [path for path in (*models, lane.local_mmproj, *named) if path.startswith("/") and Path(path).exists()]:
        if not is_gguf(Path(path)):
            return f"{path} is not a GGUF file that can be read."
    return None


def named_files(lane: LaneSpec) -> list[tuple[str, str]]:
    lists = files_named_by(lane.args, ("lora", "control-vector"))
    scaled = files_named_by(lane.args, ("lora-scaled", "control-vector-scaled"))  # each is FILE:SCALE
    files = [(key, path) for key, text in lists for path in text.split(",")]
    files += [(key, path.rpartition(":")[0]) for key, text in scaled for path in text.split(",") if ":" in path]
    return [*files_named_by(lane.args, FILE_FLAGS), *files]


def model_mounts(lane: LaneSpec, model: str, overlay: Overlay | None) -> tuple[str, list[tuple[str, str]]]:
    inside, mounts = mount_local_model(Path(model), lane.mounts)
    return inside, [*mounts, *([(str(mmproj_path(lane)),) * 2] if lane.mmproj else [])]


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
        "mmproj": str(mmproj_path(lane)) if lane.mmproj else None,
        "lora": adapter and adapter.served,
        **lane.kind.flags.get("llamacpp", {}),
    }
    if lane.kind.is_pooled:
        # A pooled input must fit one batch, or the lane would refuse part of the context that it reports.
        for names in (("batch-size", "b"), ("ubatch-size", "ub")):
            managed[names[0]] = lane.context if lane.arg(*names) is None else None
    return [*flags(managed), *render_args(lane.args)]


def render_args(args: Mapping[str, Any]) -> list[str]:
    argv = []
    for key, value in args.items():
        if key == "fa" and isinstance(value, bool):
            argv += ["-fa", "on" if value else "off"]
        else:
            argv += flags({LONG_SWITCHES.get(key, key) if value is False else key: value}, SHORT_FLAGS)
    return argv


def companions(lane: LaneSpec) -> list[tuple[str, str | None]]:
    drafter = lane.arg(*DRAFTER_FLAGS)
    return [(str(drafter), None)] if drafter else []


def cache(lane: LaneSpec, on_gpu: bool) -> CacheSettings:
    types = (lane.arg("cache-type-k", "ctk"), lane.arg("cache-type-v", "ctv"))
    value_bytes = sum(CACHE_TYPES.get(str(name), 2) for name in types) / 2
    smaller = ('cache-type-k = "q8_0", cache-type-v = "q8_0"', CACHE_TYPES["q8_0"]) if value_bytes >= 2 else None
    layers = lane.arg("n-gpu-layers", "gpu-layers", "ngl")
    is_kept_off = lane.arg("kv-offload", "kvo") is False or lane.arg("no-kv-offload", "nkvo") is True
    is_kept_off |= str(layers) == "0" or lane.arg("device", "dev") == "none"
    unfollowed = [f"the flag {flag_name(key)}" for key in lane.args if flag_name(key) in ("override-kv", "rpc")]
    unfollowed += [f"the variable {name}" for name in lane.env if name.startswith("LLAMA_ARG_")]
    unfollowed += [f"the cache type {name}" for name in types if str(name) not in (*CACHE_TYPES, "f16", "bf16", "None")]
    unfollowed += ["which layers are on the GPU"] if on_gpu and 0 < count_of(layers) < ALL_LAYERS else []
    # Otherwise the weights are mapped from their file, and what does not fit is read again as it is needed.
    is_all_loaded = on_gpu and (layers == "all" or count_of(layers) >= ALL_LAYERS) and not (unfollowed or is_kept_off)
    is_all_loaded &= not any(re.search("moe|^ot$|override-tensor", flag_name(key)) for key in lane.args)
    is_all_loaded &= "GGML_CUDA_ENABLE_UNIFIED_MEMORY" not in lane.env
    # A sliding window's cache also holds the batch in progress. With swa-full it holds the whole context.
    batch_tokens = min(count_of(lane.arg("ubatch-size", "ub")) or 512, count_of(lane.arg("batch-size", "b")) or 2048)
    return CacheSettings(
        contexts=cache_tokens(lane) // lane.context,
        value_bytes=value_bytes,
        smaller_type=smaller,
        batch_tokens=lane.context if lane.arg("swa-full") else batch_tokens,
        why_estimated=f"Seatrial does not follow {unfollowed[0]}" if unfollowed else "",
        is_in_host_memory=is_kept_off,
        spreads_over_gpus=True,
        least_weights=LOADED_WEIGHTS if is_all_loaded else 0,
        extends_context=any(flag_name(key).startswith(("rope-", "yarn-", "override-kv")) for key in lane.args),
    )


def read_boot(log: str, lane: LaneSpec | None = None) -> BootFacts:
    log = log.rpartition("system_info: ")[2]  # the last boot
    buffers = [float(size) for size in re.findall(r"buffer size = +(\d+\.\d+) MiB", log)]  # in a verbose log
    mib = sum(last_numbers(r"projected to use # MiB of \w+ memory", log)) or sum(buffers)
    slots, window = last_numbers("n_slots = #", log), last_numbers("(?:new slot, n_ctx|n_ctx_slot) = #", log)
    # Some logs do not say that the slots share one cache, and then the lane's flag does.
    is_shared = re.search(r"kv_unified\s*= '?true", log) or (lane and lane.arg("kv-unified", "kvu"))
    tokens = round(window[0] * (1 if is_shared else slots[0])) if slots and window else None
    return BootFacts({"resident_gib": round(mib / 1024, 2)} if mib else {}, kv_tokens=tokens)


def gpu_probe(command: list[str]) -> list[str]:
    return [*command, "--list-devices"]


def environment(hub: str) -> dict[str, str]:
    return {}


def request_options(at_least: int, salt: str, warm: bool) -> dict[str, Any]:
    return {"cache_prompt": warm}


def health_command(url: str) -> list[str]:
    return ["curl", "--fail", "--silent", "--noproxy", "*", "--max-time", "5", url]
