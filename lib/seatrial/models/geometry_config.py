"""Read the size of a model's cache, and its longest context, from a config.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from seatrial.models.geometry_doubts import doubts, is_window_off
from seatrial.models.geometry_families import DEFAULTS, ENCODERS, IMPLIED_PERIODS, PLAIN_TYPES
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

Config = Mapping[str, Any]

HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model")
HEADS = ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "num_heads")
KV_HEADS = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num", "num_attention_groups")
LAYERS = ("decoder_layers", "num_decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers")
CONTEXTS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
RARE_CONTEXTS = ("max_sequence_length", "max_seq_length", "seq_len")
SWA_KEYS = ("num_key_value_heads", "head_dim", "v_head_dim")
PRESCALED_ROPES = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
KINDS = {
    name: kind
    for kind, names in {
        "full": "* attention full_attention",
        "sliding": "sliding_attention chunked_attention",
        "recurrent": "M mamba linear_attention conv",
        "both": "hybrid",
        "nothing": "- E mlp moe",
    }.items()
    for name in names.split()
}


def from_config(config: Config) -> Geometry:
    text, context = _language_model(config), max_context(config)
    if _is_encoder(config, text):
        return Geometry(max_context=context)
    if text.get("compress_ratios") or text.get("compress_rates"):
        raise ValueError("layers that compress their tokens")
    names = _layer_types(text)
    if not isinstance(names, str | list) or len(names) > MAX_LAYERS:
        raise ValueError("not a list of layer types")
    overrides = {int(index): keys for index, keys in (text.get("per_layer_config") or {}).items()}
    own_caches = len(names) - figure(text, "num_kv_shared_layers", limit=len(names))
    layers = [
        _layer({**text, **overrides.get(i, {})}, KINDS.get(name, "full"), i) if i < own_caches else LayerCache()
        for i, name in enumerate(names)
    ]
    if config.get("is_encoder_decoder"):
        layers = [replace(layer, head_values=2 * layer.head_values) for layer in layers]
    window = figure(text, "sliding_window", "attention_chunk_size")
    geometry = of_decoder(layers, window, bool(text.get("kv_lora_rank")), context)
    reasons = [f"Seatrial does not know the layer type {quoted(name)}" for name in names if name not in KINDS]
    if config.get("is_encoder_decoder"):
        reasons.append("cross-attention keeps a second cache, whose size depends on the input")
    if geometry.is_plain and not reasons:
        reasons += doubts(config, text)
        if len(set(layers)) > 1 or len(layers) != figure(text, *LAYERS):
            reasons.append("the layers are not all alike")
    return replace(geometry, why_estimated=reasons[0]) if reasons else geometry


def max_context(config: Config) -> int | None:
    """Return the longest context that the engine accepts for a config.json or a GGUF header, if it states one."""
    try:
        if "general.architecture" in config:
            return figure(config, f"{config['general.architecture']}.context_length") or None
        text = _language_model(config)
        stated = [figure(text, key) for key in (*CONTEXTS, *RARE_CONTEXTS)]
        longest = figure(text, "model_max_length") or min(filter(None, stated), default=0)
        factor = 1 if "gemma3" in str(config.get("model_type")) else _rope_factor(config)
        return max(count(int(longest * factor)), figure(config, "model_max_length")) or None
    except (ValueError, TypeError, AttributeError, ArithmeticError):
        return None


def _rope_factor(config: Config) -> float:
    text = _language_model(config)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    factor = 1.0
    for keys in [value for value in rope.values() if isinstance(value, dict)] or [rope]:  # by layer type, or one
        if (keys.get("rope_type") or keys.get("type")) not in PRESCALED_ROPES:
            factor = float(keys.get("factor") or factor)
    return factor


def _language_model(config: Config) -> Config:
    config = config.get("thinker_config") or config
    text = config.get("text_config") or config.get("llm_config") or config.get("language_config") or config
    return {**DEFAULTS.get(text.get("model_type") or "", {}), **text}


def _is_encoder(config: Config, text: Config) -> bool:
    names = " ".join(config.get("architectures") or []).lower()
    if text.get("is_decoder") or any(word in names for word in ("causal", "lmhead", "decoder", "generation")):
        return False
    return text["model_type"] in ENCODERS if text.get("model_type") else "bert" in names


def _layer_types(text: Config) -> Any:
    if listed := text.get("hybrid_override_pattern") or text.get("layer_types") or text.get("layers_block_type"):
        return listed
    layers, family = range(figure(text, *LAYERS, limit=MAX_LAYERS)), text.get("model_type") or ""

    def full_where(flags: Any, otherwise: str) -> list[str]:
        return ["attention" if flag else otherwise for flag in flags]

    if family == "falcon_h1":
        return ["hybrid"] * len(layers)
    if family in ("mamba", "mamba2", "falcon_mamba"):
        return ["mamba"] * len(layers)
    if period := figure(text, "attn_layer_period"):
        return full_where((i % period == figure(text, "attn_layer_offset") for i in layers), "mamba")
    if period := figure(text, "full_attention_interval"):
        return full_where(((i + 1) % period == 0 for i in layers), "mamba")
    if indices := text.get("full_attn_idxs") or text.get("attn_layer_indices"):
        return full_where((i in indices for i in layers), "mamba")
    if numbers := (text.get("linear_attn_config") or {}).get("full_attn_layers"):
        return full_where((i + 1 in numbers for i in layers), "mamba")
    if slides := text.get("hybrid_layer_pattern"):
        return full_where((not slides[i] for i in layers), "sliding_attention")
    if not figure(text, "sliding_window", "attention_chunk_size") or is_window_off(text):
        return ["attention"] * len(layers)
    if text.get("use_sliding_window"):
        return full_where((i < figure(text, "max_window_layers") for i in layers), "sliding_attention")
    pattern = text.get("sliding_window_pattern")  # EXAONE spells out its period, as "LLLG"
    period = len(pattern) if isinstance(pattern, str) else count(pattern or IMPLIED_PERIODS.get(family, 0))
    if not period and family and family not in PLAIN_TYPES:  # some layers may keep every token, so assume that all do
        return ["attention"] * len(layers)
    return full_where((period and (i + 1) % period == 0 for i in layers), "sliding_attention")


def _layer(text: Config, kind: str, index: int) -> LayerCache:
    state_bytes = _state_values(text) * STATE_BYTES if kind in ("recurrent", "both") else 0
    if kind in ("recurrent", "nothing"):
        return LayerCache(state_bytes=state_bytes)
    window = figure(text, "sliding_window", "attention_chunk_size") if kind == "sliding" else 0
    if kind == "sliding" and not window:
        raise ValueError("a sliding layer without a window")
    if kind == "sliding":  # MiMo gives its sliding layers figures of their own
        text = {**text, **{key: text[f"swa_{key}"] for key in SWA_KEYS if f"swa_{key}" in text}}
    if text.get("model_type") == "minicpm3":  # vLLM expands its latent vectors before it keeps them
        return LayerCache(figure(text, *HEADS), 2 * (count(text["qk_nope_head_dim"]) + count(text["qk_rope_head_dim"])))
    if rank := figure(text, "kv_lora_rank"):  # MLA keeps one latent vector, shared by K, V and all heads
        return LayerCache(1, rank + count(text["qk_rope_head_dim"]) + _indexer_values(text, index), window, state_bytes)
    heads = figure(text, *HEADS)
    size = figure(text, "head_dim", "attention_head_dim", "kv_channels", "d_kv") or figure(text, *HIDDEN) // heads
    if kind == "full":
        size = figure(text, "global_head_dim") or size
    if not (heads and size):
        raise ValueError("attention without heads")
    return LayerCache(_kv_heads(text, kind, index), size + (figure(text, "v_head_dim") or size), window, state_bytes)


def _kv_heads(text: Config, kind: str, index: int) -> int:
    heads = figure(text, *HEADS)
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        return 1
    if text.get("model_type") == "nemotron-nas":
        keys = text["block_configs"][index]["attention"]
        return 0 if keys.get("no_op") or keys.get("replace_with_linear") else heads // figure(keys, "n_heads_in_group")
    if kind == "full" and text.get("attention_k_eq_v") and (own := figure(text, "num_global_key_value_heads")):
        return own
    return figure(text.get("attn_config") or {}, "kv_n_heads") or figure(text, *KV_HEADS) or heads


def _indexer_values(text: Config, index: int) -> int:
    """Count what sparse attention's indexer keeps for a token, an fp8 key and its scale, in 16-bit values."""
    size, types = figure(text, "index_head_dim"), text.get("indexer_types")
    return (size + 4) // 2 if size and not (types and types[index] == "shared") else 0


def _state_values(text: Config) -> int:
    """Count the values of one recurrent layer's state, with its convolution's history."""
    history = (figure(text, "linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", "conv_L_cache") or 4) - 1
    if text.get("conv_L_cache"):  # LFM2 has only the convolution
        values = history * figure(text, *HIDDEN)
    elif heads := figure(text, "linear_num_value_heads"):  # gated delta net
        key_dim, width = figure(text, "linear_key_head_dim"), heads * figure(text, "linear_value_head_dim")
        values = width * key_dim + history * (2 * figure(text, "linear_num_key_heads") * key_dim + width)
    elif kimi := text.get("linear_attn_config"):
        size = figure(kimi, "head_dim")
        values = figure(kimi, "num_heads") * size * (size + 3 * history)
    else:
        inner = figure(text, "mamba_num_heads", "mamba_n_heads") * figure(text, "mamba_head_dim", "mamba_d_head")
        inner = inner or (figure(text, "mamba_expand", "expand") or 2) * figure(text, *HIDDEN)
        size = figure(text, "ssm_state_size", "mamba_d_state", "state_size")
        values = inner * size + history * (
            inner + 2 * figure(text, "n_groups", "mamba_n_groups", "mamba_ngroups") * size
        )
    if not values:
        raise ValueError("a recurrent layer without a state")
    return values
