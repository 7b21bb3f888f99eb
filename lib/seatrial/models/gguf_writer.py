"""Safetensors checkpoints as GGUF, one tensor in memory at a time. gguf_support.py says which it takes."""

from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, which safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from seatrial.base.errors import BadInput
from seatrial.base.files import read_json
from seatrial.models import gguf_support
from seatrial.models.gguf_support import REMEDY, CheckpointFiles

ARCHITECTURES = {"LlamaForCausalLM": gguf.MODEL_ARCH.LLAMA, "BertModel": gguf.MODEL_ARCH.BERT}
UNUSED_TENSORS = ("embeddings.position_ids", "pooler.dense.weight", "pooler.dense.bias", "rotary_emb.inv_freq")


def check_convertible(folder: Path) -> gguf.MODEL_ARCH:
    """Return the architecture, or raise BadInput if config.json alone shows that the model cannot be converted."""
    return ARCHITECTURES[gguf_support.architecture(_json(folder / "config.json"))]


def write_gguf(folder: Path, out: Path) -> None:
    gguf_support.require_convertible(CheckpointFiles.in_folder(folder))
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
    except (LookupError, SafetensorError) as error:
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
    writer.add_rope_freq_base(gguf_support.rope_theta(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = _json(folder / "tokenizer.json")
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
    by_mean = gguf_support.pooling(CheckpointFiles.in_folder(folder)) == "mean"
    writer.add_pooling_type(gguf.PoolingType.MEAN if by_mean else gguf.PoolingType.CLS)

    tokens, kinds = _vocabulary(_json(folder / "tokenizer.json"), config["vocab_size"])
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
    tensors, targets = [], set()
    for shard in (folder / name for name in gguf_support.weight_files(CheckpointFiles.in_folder(folder))):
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
            targets.add(target)
    _require_every_tensor(folder, targets, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for file, name, dtype in tensors:
        tensor = file.get_tensor(name).astype(dtype)
        count = rotary_heads.get(name.split(".")[-2])
        writer.write_tensor_data(interleave_rotary(tensor, count) if count else tensor)


def _require_every_tensor(folder: Path, targets: set[str], config: dict[str, Any]) -> None:
    """Require the same tensors in each layer, and an output layer unless it is tied. llama.cpp would tie it itself."""
    kinds = {target.split(".", 2)[2] for target in targets if target.startswith("blk.")} or {"attn_q.weight"}
    needed = {f"blk.{layer}.{kind}" for layer in range(config["num_hidden_layers"]) for kind in kinds}
    if config["architectures"][0] == gguf_support.LLAMA and not config.get("tie_word_embeddings"):
        needed.add("output.weight")
    if missing := sorted(needed - targets):
        raise BadInput(f"{folder}: not a whole checkpoint, since it has no tensor for {missing[0]}.")


def _json(path: Path) -> dict[str, Any]:
    return read_json(path, limit_mib=256)
