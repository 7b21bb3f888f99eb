"""The base model, and its loss on the assistant's tokens. Importing this needs the `train` extra."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from seatrial.adapt.labels import Example, Labeller
from seatrial.base import extras
from seatrial.models import causal_lm
from seatrial.models.checkpoint import Checkpoint

PASS_TOKENS = 1024  # short examples share a pass up to this, which bounds its logits
OUT_OF_MEMORY = "Lower --max-tokens, add --qlora, or stop the live lanes."


def load_base(checkpoint: Checkpoint, device: torch.device, *, qlora: bool, trust_remote_code: bool) -> Any:
    options = {}
    if qlora:
        extras.require("train", "bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.float32 if device.type == "cpu" else torch.bfloat16,
        )
    model = causal_lm.load_model(checkpoint, device, trust_remote_code=trust_remote_code, **options)
    for module in model.modules():  # or on some CPUs bitsandbytes repacks for scoring, which not every size survives
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def load_labeller(checkpoint: Checkpoint, max_tokens: int, *, trust_remote_code: bool) -> Labeller:
    tokenizer = causal_lm.load_tokenizer(checkpoint, trust_remote_code=trust_remote_code)
    return Labeller(tokenizer, window(checkpoint, max_tokens))


def window(checkpoint: Checkpoint, asked: int) -> int:
    return min(asked, int(checkpoint.text_config.get("max_position_embeddings") or asked))


def passes(examples: Sequence[Example]) -> Iterator[list[int]]:
    """Yield the examples' indices, in groups of similar length."""
    group: list[int] = []
    for index in sorted(range(len(examples)), key=lambda i: len(examples[i].tokens)):
        if group and (len(group) + 1) * len(examples[index].tokens) > PASS_TOKENS:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def learnt_logits(model: Any, examples: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return, for each learnt token, the logits that predict it, the token, and its example's index."""
    tokens, learnt = (
        torch.nn.utils.rnn.pad_sequence([torch.from_numpy(array) for array in side], batch_first=True).to(model.device)
        for side in ([example.tokens for example in examples], [example.learnt for example in examples])
    )
    tokens, learnt = tokens.long(), learnt[:, 1:]  # the padding is on the right, where no real token looks
    kept = learnt.any(0).nonzero()[:, 0]
    logits = model(input_ids=tokens, logits_to_keep=kept, use_cache=False).logits
    logits = logits if logits.shape[1] == len(kept) else logits[:, kept]  # a model's own code may ignore it
    return logits[learnt[:, kept]].float(), tokens[:, 1:][learnt], learnt.nonzero()[:, 0]


def summed_losses(model: Any, examples: Sequence[Example]) -> torch.Tensor:
    """Return each example's loss, in nats."""
    logits, targets, owners = learnt_logits(model, examples)
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return losses.new_zeros(len(examples)).index_add(0, owners, losses)


def scored(model: Any, examples: Sequence[Example]) -> list[float]:
    losses = [0.0] * len(examples)
    with torch.no_grad():
        for group in passes(examples):
            for index, loss in zip(group, summed_losses(model, [examples[i] for i in group]).tolist(), strict=True):
                losses[index] = loss
    return losses


def learnt_count(examples: Sequence[Example]) -> int:
    return sum(int(example.learnt.sum()) for example in examples)
