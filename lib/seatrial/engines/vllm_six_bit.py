"""A vLLM lane with `kv_cache = "e2m3"`: what loads the plug-in, what it cannot be combined with, and its log line."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from seatrial.base import paths
from seatrial.base.errors import BadKey
from seatrial.engines.common import count_of, managed_flag_mistakes
from seatrial.models.geometry import geometry_of
from seatrial.spec.flags import flag_name
from seatrial.vllm_plugin import IN_USE, PAGE_TOKENS, SCALES_VARIABLE

if TYPE_CHECKING:
    from seatrial.models.checkpoint import Checkpoint
    from seatrial.models.scales import Scales
    from seatrial.spec.release import Plugin
    from seatrial.spec.shape import LaneSpec

PACKAGE = "seatrial_kv"  # the plug-in's name in the engine, and its entry point's
VALUE_BYTES = 6 / 8
HEAD_DIMS = (64, 128, 256)
# A stated cache type keeps a checkpoint from asking for fp8. The plug-in then replaces it.
FLAGS = {"attention-backend": "CUSTOM", "kv-cache-dtype": "bfloat16"}
SPECULATION_WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "suffix")
PREFIX_LM_TYPES = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma")
IMAGE_WITHOUT_THE_HOOK = re.compile(r"vllm/vllm-openai[\w-]*:v0\.(1?\d|2[0-7])\.")
UNSUPPORTED_FLAGS = {
    r"attention-config|ac\b|kv-cache-dtype-skip": "another backend or cache type",
    r"kv-transfer-config|kv-offloading|kv-sharing": "a cache that is moved or shared",
    r"config$|hf-config-path": "settings from a file that Seatrial does not read",
}
UNSUPPORTED_PARALLELISM = {
    "pipeline parallel": ("pipeline-parallel-size", "pp"),
    "data parallel": ("data-parallel-size", "dp"),
    "decode context parallel": ("decode-context-parallel-size", "dcp"),
    "prefill context parallel": ("prefill-context-parallel-size", "pcp"),
}
POOL_LINE = re.compile(rf"{IN_USE}: a token's (\d+) values take (\d+) bytes of the pool, on ([\w ,]+)")


@dataclass(frozen=True)
class PoolReport:
    """A token's share of the pool, as the plug-in measured it on one GPU."""

    values: int
    size_bytes: int
    path: str


def plugin_files() -> dict[str, str]:
    """Return a folder for the engine's PYTHONPATH: the plug-in's source, and the entry point that vLLM finds it by."""
    source = paths.packaged("vllm_plugin")
    modules = sorted([*source.glob("*.py"), *(source / "kernel").glob("*.py")])
    return {
        **{f"{PACKAGE}/{path.relative_to(source)}": path.read_text() for path in modules},
        f"{PACKAGE}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: 1\n",
        f"{PACKAGE}-1.dist-info/entry_points.txt": f"[vllm.general_plugins]\n{PACKAGE} = {PACKAGE}:register\n",
    }


def with_plugin(env: dict[str, str], plugin: Plugin | None) -> dict[str, str]:
    if plugin is None:
        return env
    search_path = ":".join(filter(None, [plugin.folder, env.get("PYTHONPATH")]))
    return env | {"PYTHONPATH": search_path, SCALES_VARIABLE: plugin.scales}


def managed_flags(lane: LaneSpec) -> dict[str, object]:
    return {**FLAGS, "block-size": PAGE_TOKENS if lane.arg("block-size") is None else None} if lane.kv_cache else {}


def mistakes(lane: LaneSpec) -> Iterator[BadKey]:
    if not lane.kv_cache:
        return
    yield from managed_flag_mistakes(lane.args, dict.fromkeys(FLAGS, "`kv_cache`"))
    if not lane.kv_scales:
        yield BadKey("kv_cache", f'it needs kv_scales. Run {_calibrate_command(lane)}, or set kv_cache = "".')
    if not lane.kind.is_chat:
        yield BadKey("kv_cache", f"the 6-bit cache is for chat lanes, and this task is {lane.task!r}.")
    if PACKAGE not in lane.env.get("VLLM_PLUGINS", PACKAGE).split(","):
        yield BadKey("env.VLLM_PLUGINS", f"it would keep the 6-bit cache from loading. Add {PACKAGE} to it.")
    if lane.env.get("VLLM_BATCH_INVARIANT", "0") != "0":
        yield BadKey("env.VLLM_BATCH_INVARIANT", "the 6-bit cache is not batch invariant. Remove this, or kv_cache.")
    for key, value in lane.args.items():
        if feature := _unsupported(flag_name(key), value):
            yield BadKey(f"args.{key}", f"the 6-bit cache does not work with {feature}. Remove this, or kv_cache.")


def _unsupported(flag: str, value: Any) -> str | None:
    if flag == "block-size" and (count_of(value) or 1) % PAGE_TOKENS:
        return f"blocks that are not a multiple of {PAGE_TOKENS} tokens"
    if re.match(r"compilation-config|cc\b", flag) and re.search(r"(?i)cudagraph.mode\W+full\b", f"{flag} {value}"):
        return "a CUDA graph of the whole model. PIECEWISE works"
    if match := re.fullmatch(r"speculative-config|sc|(?:speculative-config\.|sc\.|spec-)(method|model)", flag):
        config = {match[1]: value} if match[1] else value
        try:
            config = json.loads(config) if isinstance(config, str) else config
            named = {config.get(key) for key in ("method", "model")} - {None}
        except (ValueError, AttributeError, TypeError):
            return None  # it is reported as a malformed table
        if not named or not named.issubset(SPECULATION_WITHOUT_A_MODEL):
            return "a drafter that has attention layers of its own, since it has no scales. ngram and suffix work"
    features = [name for name, flags in UNSUPPORTED_PARALLELISM.items() if flag in flags and count_of(value) > 1]
    features += [name for pattern, name in UNSUPPORTED_FLAGS.items() if re.match(pattern, flag) and value is not False]
    return next(iter(features), None)


def context_mistake(lane: LaneSpec, scales: Scales) -> str | None:
    """RoPE turns K by its position, so scales that never saw a position may be far too small there."""
    if not lane.kv_cache or lane.context <= (scales.context or 0):
        return None
    reached = f"up to {scales.context:,}" if scales.context else "at an unknown context"
    return (
        f"the 6-bit cache cannot serve {lane.context:,} tokens with scales that were calibrated {reached}. "
        f"Run {_calibrate_command(lane)}."
    )


def _calibrate_command(lane: LaneSpec) -> str:
    return f"`seatrial calibrate --model {shlex.quote(lane.model)} --context {lane.context} --out scales`"


def unsupported_model(checkpoint: Checkpoint, scales: Scales) -> str | None:
    """Name what the model has that the plug-in lacks, as far as its config shows. The plug-in checks again at boot."""
    config, geometry = checkpoint.text_config, geometry_of(checkpoint.config)
    sizes = sorted({side.shape[1] for side in scales.sides().values()})
    features = {
        "a latent (MLA) cache": geometry and geometry.is_latent,
        "sliding-window attention": geometry and geometry.sliding_values,
        "an encoder": checkpoint.config.get("is_encoder_decoder"),
        "pictures that attend to later tokens": checkpoint.config.get(
            "is_mm_prefix_lm", checkpoint.config.get("model_type") in PREFIX_LM_TYPES
        ),
        "a soft cap on its scores": config.get("attn_logit_softcapping"),
        "layers that share a cache": config.get("num_kv_shared_layers"),
        "ALiBi": config.get("alibi") or config.get("model_type") in ("bloom", "mpt"),
        f"heads of {' and '.join(map(str, sizes))} channels": not set(sizes).issubset(HEAD_DIMS),
        "keys and values of different sizes": any(layer.k.shape != layer.v.shape for layer in scales.layers.values()),
    }
    return next((name for name, applies in features.items() if applies), None)


def read_pool_report(log: str) -> PoolReport | None:
    found = POOL_LINE.findall(log)
    return PoolReport(int(found[-1][0]), int(found[-1][1]), found[-1][2].strip()) if found else None
