"""The expected sizes in the data file are what vLLM or llama.cpp reported, or arithmetic where neither could."""

import io
import json
import random
from pathlib import Path

import gguf
import pytest

from bench.geometry import read_models
from seatrial.models.geometry import Geometry, geometry_of, read_geometry
from seatrial.models.geometry_config import max_context
from seatrial.models.gguf_header import gguf_header

MODELS = read_models()
LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8}
QWEN_235B = {"model_type": "qwen3_moe", "hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64}
QWEN_235B |= {"num_key_value_heads": 4, "head_dim": 128}
FALCON = {"model_type": "falcon", "hidden_size": 4544, "num_attention_heads": 71, "num_hidden_layers": 32}
MLA = {"num_hidden_layers": 78, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
GEMMA4 = {"model_type": "gemma4_text", "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256}
GEMMA4 |= {"num_global_key_value_heads": 4, "global_head_dim": 512, "attention_k_eq_v": True, "sliding_window": 1024}
GEMMA4 |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10}
GEMMA4_E2B = {"block_count": 35, "head_count_kv": 1, "key_length": 512, "value_length": 512, "key_length_swa": 256}
GEMMA4_E2B |= {"value_length_swa": 256, "sliding_window": 512, "shared_kv_layers": 20}
GEMMA4_E2B |= {"sliding_window_pattern": ([True] * 4 + [False]) * 7}
GEMMA4_26B = GEMMA4_E2B | {"block_count": 30, "head_count_kv": ([8] * 5 + [2]) * 5, "shared_kv_layers": 0}
GEMMA4_26B |= {"sliding_window": 1024, "sliding_window_pattern": ([True] * 5 + [False]) * 5}
SSM = {"ssm.inner_size": 16, "ssm.state_size": 4, "ssm.conv_kernel": 2}


def header(arch, block_count=32, others=None, **attention):
    keys = {f"attention.{key}": value for key, value in ({"head_count": 32, "head_count_kv": 8} | attention).items()}
    keys |= {"block_count": block_count, "embedding_length": 4096} | (others or {})
    return {"general.architecture": arch} | {f"{arch}.{key}": value for key, value in keys.items() if value is not None}


@pytest.mark.parametrize("model", MODELS, ids=[model["name"] for model in MODELS])
def test_public_models(model):
    geometry = geometry_of(model["keys"])
    if model["kind"] == "unknown":
        assert geometry is None
        return
    assert [geometry.full_values, geometry.sliding_values, geometry.state_bytes // 4] == model["values"]
    assert geometry.is_plain == (model["kind"] == "exact")
    assert bool(geometry.why_estimated) == (model["kind"] == "estimate")
    assert geometry.max_context == max_context(model["keys"]) == model["max_context"]
    if "split_values" in model:
        assert geometry.on_one_gpu(4, 3).full_values == model["split_values"]


@pytest.mark.parametrize(
    ("keys", "sizes", "why"),
    [
        (FALCON | {"multi_query": True, "new_decoder_architecture": False}, Geometry(4096), ""),
        (QWEN_235B, Geometry(96_256), ""),
        ({"model_type": "gemma4", "text_config": GEMMA4}, Geometry(40_960, 409_600, 1024), "sliding-window"),
        (MLA | {"layer_types": ["deepseek_sparse_attention"] * 78}, Geometry(44_928, is_latent=True), "layer type"),
        (header("llama"), Geometry(65_536), ""),
        (header("gemma4", **GEMMA4_E2B), Geometry(3072, 6144, 512), "sliding-window"),
        (header("gemma4", **GEMMA4_26B), Geometry(10_240, 102_400, 1024), "sliding-window"),
        (header("cohere2", sliding_window=4096), Geometry(16_384, 49_152, 4096), "sliding-window"),
        (header("llama4"), Geometry(16_384, 49_152, 8192), "sliding-window"),
        (header("gemma3n", sliding_window=512), Geometry(8192, 32_768, 512), "sliding-window"),
        (header("phi3", sliding_window=2047), Geometry(65_536), ""),
        (header("glm4moe", 33, {"nextn_predict_layers": 1}), Geometry(65_536), "nextn_predict_layers"),
        (header("falcon-h1", 1, SSM), Geometry(2048, state_bytes=320), "recurrent"),
        (header("qwen35", 4, SSM | {"full_attention_interval": 4}), Geometry(2048, state_bytes=960), "recurrent"),
        (header("lfm2", 2, {"shortconv.l_cache": 3}, head_count_kv=[0, 8]), Geometry(2048, 0, 0, 32_768), "recurrent"),
    ],
)
def test_sizes(keys, sizes, why):
    geometry = geometry_of(keys)
    assert (geometry, geometry.is_plain) == (sizes, not why)
    assert why in geometry.why_estimated


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        (LLAMA | {"model_type": "next_year"}, "model type 'next_year'"),
        (LLAMA | {"model_type": "\x1b[2J" * 99}, r"model type '\x1b[2J"),
        ({"model_type": "mllama", "text_config": LLAMA}, "model type 'mllama'"),
        (LLAMA | {"architectures": ["LlamaBidirectionalModel"]}, "architecture"),
        (LLAMA | {"kv_share_factor": 2}, "'kv_share_factor'"),
        (LLAMA | {"is_causal": False}, "'is_causal'"),
        (LLAMA | {"multi_query": True}, "'multi_query'"),
        (LLAMA | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, "its own type"),
        (LLAMA | {"layer_types": ["full_attention"] * 31}, "not all alike"),
        (LLAMA | {"layer_types": ["full_attention"] * 32, "sliding_window": 9}, "sliding window"),
        (LLAMA | {"model_type": "mistral"}, "sliding-window"),
        (LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9}, "sliding-window"),
        (LLAMA | {"model_type": "qwen2", "num_key_value_heads": None}, "KV heads"),
        (LLAMA | {"model_type": "gpt2"}, "KV heads"),
        (FALCON | {"multi_query": False, "num_kv_heads": 1}, "KV heads"),
        (LLAMA | {"model_type": "qwen3"}, "size of a head"),
        (LLAMA | {"model_type": "phi", "head_dim": 80}, "size of a head"),
        (header("next_year"), "architecture 'next_year'"),
        (header("llama", kv_source_map=[1]), "kv_source_map"),
        (header("llama", causal=False), "not causal"),
        (header("llama", head_count_kv=None), "KV heads"),
        (header("deci", 2, head_count_kv=[8, 0]), "not all alike"),
    ],
)
def test_what_is_not_understood_is_an_estimate(keys, why):
    geometry = geometry_of(keys)
    assert not geometry.is_plain
    assert why in geometry.why_estimated


@pytest.mark.parametrize(
    "keys",
    [
        *(None, [], "general.architecture", 3, {}, {"general.architecture": "llama"}),
        *(LLAMA | {"num_hidden_layers": layers} for layers in (0, -1, 10**9, "32", 1.5, True, [32])),
        LLAMA | {"layer_types": ["mlp"]},
        LLAMA | {"num_kv_shared_layers": 32},
        LLAMA | {"hidden_size": 1},
        {"architectures": ["BertLMHeadModel"]},
        header("llama", 10**9),
        header("llama", head_count_kv=0),
        header("deepseek4", compress_ratios=[4, 128]),
    ],
)
def test_unknown(keys):
    assert geometry_of(keys) is None


@pytest.mark.parametrize(
    ("keys", "gpus", "full_values", "is_exact"),
    [
        (QWEN_235B, (1, 1), 96_256, True),
        (QWEN_235B, (4, 1), 24_064, True),
        (QWEN_235B, (8, 1), 24_064, True),
        (QWEN_235B, (4, 2), 12_032, True),
        (QWEN_235B, (3, 1), 48_128, False),
        (QWEN_235B, (1, 4), 24 * 1024, False),
        (QWEN_235B, (1, 10**9), 1024, False),
        (MLA, (8, 1), 44_928, False),
        (GEMMA4, (8, 1), 10_240, False),
    ],
)
def test_the_share_of_one_gpu(keys, gpus, full_values, is_exact):
    share = geometry_of(keys).on_one_gpu(*gpus)
    assert (share.full_values, share.is_plain, not share.why_estimated) == (full_values, is_exact, is_exact)


def test_sizes_without_layers_divide_as_an_estimate():
    share = Geometry(1024).on_one_gpu(2, 2)
    assert (share, share.is_plain) == (Geometry(256), False)


@pytest.mark.parametrize(
    ("keys", "longest"),
    [
        ({"n_positions": 1024}, 1024),
        ({"max_position_embeddings": 4096, "seq_length": 2048}, 2048),
        ({"max_position_embeddings": 8192, "model_max_length": 131_072}, 131_072),
        ({"max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 4.0}}, 16_384),
        ({"max_position_embeddings": 4096, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, 4096),
        ({"seq_len": 10, "rope_parameters": {"full_attention": {"rope_type": "dynamic", "factor": 2}}}, 20),
        ({"max_position_embeddings": 4096, "rope_scaling": {"factor": float("inf")}}, None),
        ({"max_position_embeddings": "long"}, None),
        ({}, None),
    ],
)
def test_the_longest_context_needs_no_cache_size(keys, longest):
    assert max_context(keys) == longest


def test_a_cache_type_beside_the_config_makes_an_estimate():
    Path("config.json").write_text(json.dumps(LLAMA))
    assert read_geometry(Path()).is_plain
    Path("hf_quant_config.json").write_text(json.dumps({"quantization": {"kv_cache_quant_algo": "FP8"}}))
    assert "its own type" in read_geometry(Path()).why_estimated


def test_the_start_of_a_gguf_file_is_enough():
    writer = gguf.GGUFWriter("m.gguf", "llama")
    for key, value in list(header("llama").items())[1:]:
        writer.add_uint32(key, value)
    writer.add_token_list(["token"] * 1000)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert gguf_header(io.BytesIO(Path("m.gguf").read_bytes()[:1000])) == header("llama")


JUNK = [None, True, False, 0, -1, 1, 3, 10**9, 10**400, 0.5, float("nan"), "", "8", [], [None], [[1]], {}, {"a": None}]


def damaged(keys, names, rng):
    if isinstance(keys.get("text_config"), dict) and rng.random() < 0.8:
        return keys | {"text_config": damaged(keys["text_config"], names, rng)}
    return keys | {rng.choice(rng.choice([names, list(keys)])): rng.choice(JUNK) for _ in range(rng.randint(1, 3))}


def test_junk_never_raises_and_never_empties_a_decoder():
    rng = random.Random(0)
    decoders = [model["keys"] for model in MODELS if model["kind"] != "encoder"]
    names = sorted({key for keys in decoders for key in (*keys, *keys.get("text_config", ()))})
    for _ in range(1500):
        keys = damaged(rng.choice(decoders), names, rng)
        assert (max_context(keys) or 1) > 0
        if geometry := geometry_of(keys):
            for share in (geometry, geometry.on_one_gpu(rng.randint(1, 8), rng.randint(1, 8))):
                sizes = (share.full_values, share.sliding_values, share.state_bytes)
                assert min(sizes) >= 0 < max(sizes), keys
                assert share.is_plain != bool(share.why_estimated), keys
