"""What a model is for, and how long an input it takes, told from its small files."""

import re

from seatrial.base.errors import BadInput
from seatrial.models.geometry_config import max_context
from seatrial.models.geometry_families import ENCODERS_GGUF
from seatrial.models.model_files import ModelFiles
from seatrial.spec.task_kinds import Task

SERVED = "A lane chats, embeds or reranks."
RERANKERS_NAME = re.compile(r"(?i)rerank[^/]*$")
EMBEDDERS_NAME = re.compile(r"(?i)embed[^/]*$")
RANK_POOLING = 4  # in a GGUF header


def task_of(files: ModelFiles) -> tuple[Task, str]:
    """Return the model's task and how it shows. Raise BadInput if no lane can serve it."""
    if not files.is_checkpoint:
        return _of_gguf(files)
    config = files.config
    if "adapter_config.json" in files.sizes and not config:
        raise BadInput(f"{files.model} is a LoRA adapter. Give its base model, and then set the lane's `adapter`.")
    architecture = "".join(map(str, config.get("architectures") or []))
    if architecture.endswith("ForSequenceClassification"):
        if len(config.get("id2label") or [0]) != 1:
            raise BadInput(f"{files.model} sorts text into classes. {SERVED}")
        return "rerank", "it gives one score for a pair of texts"
    if RERANKERS_NAME.search(files.model):
        example = "The built-in shape orin-associate has such a lane to copy"
        raise BadInput(f"{files.model} reranks through a prompt, which needs its own flags and template. {example}.")
    if "modules.json" in files.sizes:
        return "embed", "it is a sentence-transformers model"
    if named := task_by_name(files.model):
        return named, "by its name"
    if "params.json" in files.sizes or (files.chat_template and not config.get("is_encoder_decoder")):
        return "chat", "it has a chat template"
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        if re.match("deepseek_v(32|4)", str(config.get("model_type"))):  # vLLM has its chat format built in
            return "chat", "vLLM knows its chat format"
        raise BadInput(f"{files.model} has no chat template, so it is a base model. Choose its instruct version.")
    raise BadInput(f"{files.model} is {'a ' + architecture if architecture else 'of no known kind'}. {SERVED}")


def task_by_name(model: str) -> Task | None:
    return "rerank" if RERANKERS_NAME.search(model) else "embed" if EMBEDDERS_NAME.search(model) else None


def window_of(files: ModelFiles) -> int | None:
    """Return the longest input that the model takes, if its files say."""
    if not files.is_checkpoint:
        return max_context(files.gguf_keys) if files.gguf_models else None
    window, trained = max_context(files.config), files.table("sentence_bert_config.json").get("max_seq_length")
    if window and "roberta" in str(files.config.get("model_type")):
        window -= 2  # its first two positions are for padding
    return min(trained, window or trained) if isinstance(trained, int) and trained > 0 else window


def _of_gguf(files: ModelFiles) -> tuple[Task, str]:
    if not files.gguf_models:
        raise BadInput(f"{files.model} has no weights that an engine loads: neither safetensors nor GGUF.")
    architecture = files.gguf_keys.get("general.architecture")
    pooling = files.gguf_keys.get(f"{architecture}.pooling_type")
    if pooling == RANK_POOLING:
        return "rerank", "by its header"
    if named := task_by_name(files.model):
        return named, "by its name"
    if pooling or architecture in ENCODERS_GGUF:
        return "embed", "by its header"
    return "chat", "it is a language model"
