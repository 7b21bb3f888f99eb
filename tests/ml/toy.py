"""A small model that is really trained, in seconds, and tasks that an adapter can teach it."""

import json
import random

import tokenizers
import torch
import transformers as tf

from seatrial.adapt import network
from seatrial.adapt.data import ChatRow
from seatrial.adapt.labels import Labeller
from tests.ml import tiny

WORDS = ["red", "green", "blue", "grey", "pink", "white", "black", "brown"]


def chat(prompt, answer):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}


def general(numbers, shift=0):
    """What the base knows."""
    return [chat(f"Say {WORDS[n % 8]} {n}", f"{WORDS[(n + shift) % 8]} it is") for n in numbers]


def task(numbers):
    return [chat(f"Log {WORDS[n % 8]} {n}", f"Entry {WORDS[n % 8]} noted") for n in numbers]


def shuffled(rows):
    answers = random.Random(0).sample([row["messages"][1]["content"] for row in rows], len(rows))
    return [chat(row["messages"][0]["content"], answer) for row, answer in zip(rows, answers, strict=True)]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenizer(template=tiny.CHATML, special=("<|end|>", "<|im_start|>", "<|im_end|>"), eos="<|im_end|>"):
    """In SmolLM's form, so that it converts to GGUF. Pad is EOS."""
    steps, inner = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(add_prefix_space=False)])
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=list(special), initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    texts = [turn["content"] for row in general(range(8)) + task(range(8)) for turn in row["messages"]]
    inner.train_from_iterator([*texts, "user", "assistant", "Note"], trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=eos, pad_token=eos, chat_template=template)


def save_base(folder):
    words, chance = tokenizer(), random.Random(0)
    torch.manual_seed(0)
    sizes = tiny.HEADS | {"hidden_size": 64, "intermediate_size": 128, "vocab_size": len(words)}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, num_hidden_layers=2, eos_token_id=2, bos_token_id=1))
    rows = general(range(400))
    rows += [chat(f"Note {WORDS[n % 8]} {n}", f"Entry {WORDS[n % 8]} noted") for n in range(400)]
    rows += [chat(f"Log {WORDS[n % 8]} {n}", f"{WORDS[n % 8]} it is") for n in range(400)]  # the task, wrongly
    examples = [Labeller(words, 64).examples(ChatRow(row["messages"]))[0] for row in rows[::3]]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(250):
        optimizer.zero_grad()
        network.summed_losses(model, chance.sample(examples, 16)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
