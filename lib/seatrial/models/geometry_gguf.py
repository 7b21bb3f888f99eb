"""Read the size of the cache that llama.cpp keeps from a GGUF header."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from seatrial.models import geometry_families as families
from seatrial.models.geometry_config import max_context
from seatrial.models.geometry_sizes import (
    MAX_LAYERS,
    STATE_BYTES,
    Geometry,
    LayerCache,
    count,
    figure,
    of_decoder,
    quoted,
)

Keys = Mapping[str, Any]

GEMMA3N_CACHES = 20  # llama.cpp shares the caches of all later layers, whatever the header says


def from_gguf(header: Keys) -> Geometry:
    arch, context = header["general.architecture"], max_context(header)
    if arch in families.ENCODERS_GGUF:
        return Geometry(max_context=context)
    own = {key.removeprefix(f"{arch}."): value for key, value in header.items() if key.startswith(f"{arch}.")}
    own = families.DEFAULTS_GGUF.get(arch, {}) | own
    if arch == "phi3":  # llama.cpp ignores its window
        own.pop("attention.sliding_window", None)
    if own.get("attention.compress_ratios"):
        raise ValueError("layers that compress their tokens")
    blocks = figure(own, "block_count", limit=MAX_LAYERS)
    blocks -= figure(own, "nextn_predict_layers", limit=blocks)
    own_caches = (
        GEMMA3N_CACHES if arch == "gemma3n" else blocks - figure(own, "attention.shared_kv_layers", limit=blocks)
    )
    layers = [_layer(arch, own, index) if index < own_caches else LayerCache() for index in range(blocks)]
    window, is_latent = figure(own, "attention.sliding_window"), bool(own.get("attention.kv_lora_rank"))
    geometry = of_decoder(layers, window, is_latent, context)
    return replace(geometry, why_estimated=next(_doubts(arch, own, layers), "")) if geometry.is_plain else geometry


def _doubts(arch: str, own: Keys, layers: list[LayerCache]) -> Iterator[str]:
    if arch not in families.PLAIN_GGUF:
        yield f"Seatrial has not verified the architecture {quoted(arch)}"
    for key, value in own.items():
        if value and families.CACHE_WORDS.search(key) and not families.KNOWN_KEYS_GGUF.fullmatch(key):
            yield f"Seatrial does not know how {quoted(key)} bears on the cache"
    if own.get("attention.causal") is False:
        yield "a model that is not causal may keep no cache"
    if "attention.head_count_kv" not in own and arch not in families.MULTI_HEAD_GGUF:
        yield "the header does not give the number of KV heads"
    if len(set(layers)) > 1:  # without flash attention, llama.cpp pads the values to the widest layer's
        yield "the layers are not all alike"


def _layer(arch: str, own: Keys, index: int) -> LayerCache:
    def here(key: str) -> int:
        value = own.get(key, 0)
        return count(value[index] if isinstance(value, list) else value)

    kv_heads = here("attention.head_count_kv" if "attention.head_count_kv" in own else "attention.head_count")
    if "attention.recurrent_layers" in own:
        kv_heads = 0 if own["attention.recurrent_layers"][index] else kv_heads
    elif (period := figure(own, "full_attention_interval")) and (index + 1) % period:
        kv_heads = 0
    if not kv_heads:
        # Nemotron-H also has layers with neither attention nor a state. They alone list a feed-forward width.
        is_bare = arch.startswith("nemotron_h") and isinstance(own.get("feed_forward_length"), list)
        return LayerCache() if is_bare and here("feed_forward_length") else LayerCache(state_bytes=_state_bytes(own))
    window = figure(own, "attention.sliding_window") if _slides(arch, own, index) else 0
    # Files from before llama.cpp had MLA list every head, and it keeps them all.
    if (rank := figure(own, "attention.kv_lora_rank")) and (kv_heads == 1 or "attention.key_length" not in own):
        return LayerCache(
            1, rank + count(own["rope.dimension_count"]) + figure(own, "attention.indexer.key_length"), window
        )
    sizes = [
        figure(own, f"attention.{part}_length{'_swa' if window else ''}", f"attention.{part}_length")
        or figure(own, "embedding_length") // here("attention.head_count")
        for part in ("key", "value")
    ]
    if not all(sizes):
        raise ValueError("attention without heads")
    return LayerCache(kv_heads, sum(sizes), window, _state_bytes(own) if arch == "falcon-h1" else 0)


def _slides(arch: str, own: Keys, index: int) -> bool:
    pattern = own.get("attention.sliding_window_pattern") or families.IMPLIED_PERIODS.get(arch, 1)
    return bool(pattern[index] if isinstance(pattern, list) else (index + 1) % count(pattern))


def _state_bytes(own: Keys) -> int:
    width, history = figure(own, "embedding_length"), (figure(own, "ssm.conv_kernel") or 4) - 1
    if kernel := figure(own, "shortconv.l_cache"):
        return (kernel - 1) * width * STATE_BYTES
    if size := figure(own, "wkv.head_size"):
        return (size + (figure(own, "token_shift_count") or 2)) * width * STATE_BYTES
    if size := figure(own, "kda.head_dim"):
        return figure(own, "attention.head_count") * size * (size + 3 * history) * STATE_BYTES
    inner, size = figure(own, "ssm.inner_size"), figure(own, "ssm.state_size")
    return (inner * size + history * (inner + 2 * figure(own, "ssm.group_count") * size)) * STATE_BYTES
