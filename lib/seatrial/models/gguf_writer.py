"""Safetensors checkpoints as GGUF, one tensor in memory at a time.

llama.cpp loads a wrong conversion without complaint and then answers a little worse. So whatever this module
does not know for certain, an architecture, a RoPE scaling or a tokenizer, it refuses.
"""

from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, which safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from seatrial.base.errors import BadInput
from seatrial.base.files import read_json

ARCHITECTURES = {"LlamaForCausalLM": gguf.MODEL_ARCH.LLAMA, "BertModel": gguf.MODEL_ARCH.BERT}
UNUSED_TENSORS = ("embeddings.position_ids", "pooler.dense.weight", "pooler.dense.bias", "rotary_emb.inv_freq")
REMEDY = "Name a GGUF repository or a .gguf file as the lane's model instead."


def check_convertible(folder: Path) -> gguf.MODEL_ARCH:
    """Check from config.json alone that the model can be converted, before its weights are downloaded."""
    config = _json(folder / "config.json")
    name = (config.get("architectures") or ["an unnamed architecture"])[0]
    if name not in ARCHITECTURES:
        raise BadInput(f"Seatrial converts {' and '.join(ARCHITECTURES)} to GGUF, not {name}. {REMEDY}")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default" or "quantization_config" in config:
        raise BadInput(f"Seatrial does not convert a model with scaled RoPE or quantized weights. {REMEDY}")
    return ARCHITECTURES[name]


def write_gguf(folder: Path, out: Path) -> None:
    arch, config = check_convertible(folder), _json(folder / "config.json")
    writer = gguf.GGUFWriter(out, gguf.MODEL_ARCH_NAMES[arch], use_temp_file=False)
    try:
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        (_describe_llama if arch == gguf.MODEL_ARCH.LLAMA else _describe_bert)(writer, folder, config)
        _write_tensors(writer, folder, arch, config)
    except (KeyError, SafetensorError) as error:
        raise BadInput(f"{folder}: not a whole checkpoint ({type(error).__name__}: {error}).") from None
    finally:
        writer.close()


def interleave_rotary(weight: NDArray[Any], heads: int) -> NDArray[Any]:
    """Reorder rows for llama.cpp, which rotates neighbours. Transformers rotates row i of a head with row i + dim/2."""
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def _describe_llama(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base((config.get("rope_parameters") or config).get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = _json(folder / "tokenizer.json")
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != ["Digits", "ByteLevel"] or tokenizer.get("normalizer"):
        raise BadInput(f"Seatrial converts the SmolLM tokenizer, and this model has another. {REMEDY}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens, kinds = _vocabulary(tokenizer, config["vocab_size"])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _describe_bert(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])
    pooling = _json(folder / "1_Pooling" / "config.json")
    by_mean = pooling.get("pooling_mode_mean_tokens")
    tokenizer = _json(folder / "tokenizer.json")
    lowercase = (tokenizer.get("normalizer") or {}).get("lowercase")  # llama.cpp's WordPiece always does so
    if not (lowercase and (by_mean or pooling.get("pooling_mode_cls_token"))):
        raise BadInput(f"Seatrial converts uncased BERT embedders with mean or CLS pooling. {REMEDY}")
    writer.add_pooling_type(gguf.PoolingType.MEAN if by_mean else gguf.PoolingType.CLS)

    tokens, kinds = _vocabulary(tokenizer, config["vocab_size"])
    writer.add_tokenizer_model("bert")
    # WordPiece marks where a word goes on, and llama.cpp where one starts.
    writer.add_token_list(
        [
            token if kind != gguf.TokenType.NORMAL else token[2:] if token.startswith("##") else f"\u2581{token}"
            for token, kind in zip(tokens, kinds, strict=True)
        ]
    )
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder).add_to_gguf(writer, quiet=True)


def _vocabulary(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[gguf.TokenType]]:
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [gguf.TokenType.UNUSED] * size
    for token, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = token, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    return tokens, kinds


def _write_tensors(writer: gguf.GGUFWriter, folder: Path, arch: gguf.MODEL_ARCH, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])
    heads = config["num_attention_heads"]
    rotary_heads = {"q_proj": heads, "k_proj": config.get("num_key_value_heads") or heads}
    tensors = []
    for shard in sorted(folder.glob("model*.safetensors")):
        file: Any = safe_open(shard, framework="numpy")
        for name in file.keys():  # noqa: SIM118  (not a dict)
            if name.endswith(UNUSED_TENSORS):
                continue
            target = names.get_name(name.removeprefix("bert."), try_suffixes=(".weight", ".bias"))
            if target is None:
                raise BadInput(f"{shard}: llama.cpp has no place for the tensor {name}. {REMEDY}")
            shape = file.get_slice(name).get_shape()
            # llama.cpp adds norms, biases and BERT's small tables in float32.
            exact = len(shape) == 1 or target.startswith(("position_embd", "token_types"))
            dtype = np.dtype(np.float32 if exact else np.float16)
            writer.add_tensor_info(target, shape, dtype, int(np.prod(shape)) * dtype.itemsize)
            tensors.append((file, name, dtype))
    if not tensors:
        raise BadInput(f"{folder}: holds no model*.safetensors file. {REMEDY}")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for file, name, dtype in tensors:
        tensor = file.get_tensor(name).astype(dtype)
        count = rotary_heads.get(name.split(".")[-2])
        writer.write_tensor_data(interleave_rotary(tensor, count) if count else tensor)


def _json(path: Path) -> dict[str, Any]:
    return read_json(path, limit_mib=256)
