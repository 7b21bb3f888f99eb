"""What Seatrial knows about families of models. Only what is listed here can have an exact cache size."""

import re
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Model types with full attention in every layer, by where vLLM takes the size of a head from.
DERIVED_HEAD = _names("""
    bloom cohere falcon gpt2 gpt_bigcode gpt_neox gptj granite granitemoe olmo olmo2 olmoe opt phi phi3 qwen2
    qwen2_moe qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text smollm3 stablelm starcoder2
""")  # hidden_size over the heads
STATED_HEAD = _names("""
    ernie4_5 gemma glm glm4 glm4_moe glm4v_moe_text minimax_m2 ministral3 qwen3 qwen3_vl_text qwen3_vl_moe_text seed_oss
""")  # head_dim
EITHER_HEAD = _names("arcee ernie4_5_moe llama mistral mixtral qwen3_moe")  # head_dim if there is one
PLAIN_TYPES = DERIVED_HEAD | STATED_HEAD | EITHER_HEAD
# These predate num_key_value_heads. They have a KV head for each query head, or one in all with multi_query.
BEFORE_GQA = _names("bloom falcon gpt2 gpt_bigcode gpt_neox gptj opt")
# Without that key, other types fall back on one particular model's count.
MULTI_HEAD = BEFORE_GQA | _names("llama phi phi3")
# Multimodal models that add no cache to their language model's.
WRAPPERS = _names("glm4v_moe idefics3 llava mistral3 qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe")
ARCHITECTURE_ENDS = re.compile(r"(ForCausalLM|LMHeadModel|Model|ForSequenceClassification|ForConditionalGeneration)$")
ENCODERS = _names("""
    albert bert camembert deberta deberta-v2 distilbert electra modernbert mpnet nomic_bert roberta xlm-roberta
""")

# What transformers assumes for keys that published configs leave out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "falcon": {"multi_query": True},
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
    },
    "gpt_bigcode": {"multi_query": True},
    "mistral": {"sliding_window": 4096},
}
# Where every Nth layer has full attention and the rest a sliding window, but the model's files do not say so.
IMPLIED_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "gemma3n": 5, "gpt-oss": 2, "gpt_oss": 2, "cohere2": 4}
IMPLIED_PERIODS |= dict.fromkeys(("afmoe", "exaone4", "exaone-moe", "llama4", "llama4_text", "olmo2", "olmo3"), 4)

# A key with one of these words may bear on the cache, unless it is one of those below.
CACHE_WORDS = re.compile(
    "kv|key_value|head|window|sliding|swa|attn|attention|layer|block|mamba|ssm|linear|conv|state|cache|latent|index"
    "|sparse|compress|chunk|loop|recur|causal|cross|query|hybrid|pattern|cla_|yoco"
)
PLAIN_KEYS = _names("""
    num_hidden_layers n_layer num_attention_heads n_head num_key_value_heads head_dim layer_types
    sliding_window use_sliding_window max_window_layers
""")
FALCON_KEYS = _names("multi_query num_kv_heads parallel_attn num_ln_in_parallel_attn")
HARMLESS_KEYS = re.compile(
    r".*(drop|dropout|bias|norm|norm_eps|norm_epsilon|token_index|_multiplier|softmax_in_fp32)|(no_rope|moe|mtp)_.*"
    r"|use_cache|mlp_only_layers|decoder_sparse_step|num_nextn_predict_layers|num_mtp_.*|scale_attn_.*"
    r"|do_layer_norm_before|layer_norm_elementwise_affine|_attn_implementation.*|_flash_attn_2_enabled"
    r"|vision_feature_layer|output_(attentions|hidden_states)"
)

# GGUF architectures for which llama.cpp keeps every token in every layer.
PLAIN_GGUF = _names("""
    apertus arcee baichuan bloom chatglm command-r dbrx deci ernie4_5 ernie4_5-moe exaone falcon gemma glm4 glm4moe
    gpt2 gptneox granite granitemoe hunyuan-dense hunyuan-moe internlm2 llama minicpm minimax-m2 mistral3 mpt nemotron
    olmo olmo2 olmoe phi2 phi3 phimoe qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3vl qwen3vlmoe refact seed_oss smollm3
    stablelm starcoder starcoder2
""")
MULTI_HEAD_GGUF = _names("bloom gpt2 gptneox mpt stablelm")
ENCODERS_GGUF = _names("""
    bert eurobert gemma-embedding jina-bert-v2 jina-bert-v3 modern-bert neo-bert nomic-bert nomic-bert-moe t5encoder
""")
# What llama.cpp assumes for keys that headers leave out.
DEFAULTS_GGUF = {
    "gemma2": {"attention.sliding_window": 4096},
    "llama4": {"attention.sliding_window": 8192},
}
KNOWN_KEYS_GGUF = re.compile(
    r"block_count|leading_dense_block_count|n_deepstack_layers|(interleave_)?moe_.*|(rope|expert)[._].*|.*_softcapping"
    r"|attention\.(head_count|head_count_kv|key_length|value_length|causal|scale|clamp_kqv|max_alibi_bias"
    r"|temperature_scale|layer_norm_epsilon|layer_norm_rms_epsilon)"
)
