"""Why the cache size that was read from a config.json may not be the one that vLLM allocates."""

from collections.abc import Iterator, Mapping
from typing import Any

from seatrial.models import geometry_families as families
from seatrial.models.geometry_sizes import figure, quoted


def doubts(whole: Mapping[str, Any], text: Mapping[str, Any]) -> Iterator[str]:
    """Yield the reasons not to trust a config that reads as plain attention. `text` is its language model's part."""
    outer, family = whole.get("model_type"), text.get("model_type")
    if family is not None and family not in families.PLAIN_TYPES:
        yield f"Seatrial has not verified the model type {quoted(family)}"
    if outer != family and (family is None or outer not in families.WRAPPERS):
        yield f"Seatrial has not verified the model type {quoted(outer)}"
    # vLLM chooses its code by the architecture, so a Llama config may be that of a drafter or an encoder.
    stems = {name.replace("_", "") for name in ([outer] if outer else families.EITHER_HEAD)}
    for name in whole.get("architectures") or []:
        if families.ARCHITECTURE_ENDS.sub("", name).replace("_", "").lower() not in stems:
            yield f"Seatrial has not verified the architecture {quoted(name)}"
    for keys in (text, whole):
        if key := _unknown_key(keys, family):
            yield f"Seatrial does not know how {quoted(key)} bears on the cache"
        if _sets_cache_type(keys.get("quantization_config")):
            yield "the checkpoint sets its own type for the cache"
    if text.get("sliding_window") and not is_window_off(text):
        yield "the config has a sliding window that no layer seems to use"
    if _are_kv_heads_unsure(text, family):
        yield "the config leaves the number of KV heads in doubt"
    if _is_head_size_unsure(text, family):
        yield "the config leaves the size of a head in doubt"


def is_window_off(text: Mapping[str, Any]) -> bool:
    """Whether the config has a switch for its window, and it is off. Only Qwen's code reads that switch."""
    family = str(text.get("model_type") or "")
    if family.startswith("qwen"):
        return not text.get("use_sliding_window")
    return text.get("use_sliding_window") is False and family not in families.PLAIN_TYPES


def _unknown_key(keys: Mapping[str, Any], family: str | None) -> str | None:
    known = families.PLAIN_KEYS | (families.FALCON_KEYS if family in ("falcon", "gpt_bigcode") else set())
    for key, value in keys.items():
        is_set = value is False if "causal" in key else bool(value)
        if (
            is_set
            and key not in known
            and families.CACHE_WORDS.search(key)
            and not families.HARMLESS_KEYS.fullmatch(key)
        ):
            return key
    return None


def _sets_cache_type(quantization: Any) -> bool:
    if not quantization:
        return False
    keys = {**quantization, **(quantization.get("quantization") or {})}
    return any(value for key, value in keys.items() if key.startswith("kv_"))


def _are_kv_heads_unsure(text: Mapping[str, Any], family: str | None) -> bool:
    stated, heads = figure(text, "num_key_value_heads"), figure(text, "num_attention_heads", "n_head")
    if family not in families.BEFORE_GQA:
        return not stated and family not in families.MULTI_HEAD
    if text.get("new_decoder_architecture"):
        return bool(stated) or family != "falcon"
    if text.get("multi_query"):
        return stated > 1
    return bool({stated, figure(text, "num_kv_heads")} - {0, heads})


def _is_head_size_unsure(text: Mapping[str, Any], family: str | None) -> bool:
    stated, heads = figure(text, "head_dim"), figure(text, "num_attention_heads", "n_head")
    if not stated:
        return family in families.STATED_HEAD
    return family in families.DERIVED_HEAD and stated * heads != figure(text, "hidden_size", "n_embd")
