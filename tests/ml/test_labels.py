import re

import pytest

from seatrial.adapt import network
from seatrial.adapt.data import ChatRow
from seatrial.adapt.labels import Labeller
from seatrial.base.errors import BadInput
from tests.ml import tiny, toy

HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
LLAMA3 = (
    "<|begin_of_text|>{% for m in messages %}"
    + HEADER.format("{{ m.role }}")
    + "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}" + HEADER.format("assistant") + "{% endif %}"
)
GEMMA = (
    "<bos>{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
THINKING = tiny.CHATML.replace(  # as in Qwen3, only the last answer has its block
    "{{ m.content }}", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
)
LLAMA_MARKERS = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
STYLES = {
    "chatml": (toy.tokenizer, "<|im_end|>"),
    "llama3": (lambda: toy.tokenizer(LLAMA3, LLAMA_MARKERS, "<|eot_id|>"), "<|eot_id|>"),
    "llama3, always prompting": (
        lambda: toy.tokenizer(LLAMA3.replace("add_generation_prompt", "true"), LLAMA_MARKERS, "<|eot_id|>"),
        "<|eot_id|>",
    ),
    "gemma": (
        lambda: toy.tokenizer(GEMMA, ("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"), "<eos>"),
        "<end_of_turn>",
    ),
}
TURNS = [
    ("system", "Be brief."),
    ("user", "Say red"),
    ("assistant", "red"),
    ("user", "red"),
    ("assistant", "Señor é 日本"),
]
ROW = ChatRow([{"role": role, "content": content} for role, content in TURNS])


def learnt(labeller, row=ROW):
    return [text for each in labeller.examples(row) for text in re.findall("(?s)⟦(.*?)⟧", labeller.shown(each))]


@pytest.mark.parametrize("style", STYLES)
def test_only_the_answers_and_their_end_of_turn_are_learnt(style):
    make, end = STYLES[style]
    labeller = Labeller(make(), 1024)
    assert labeller.tokenizer.pad_token_id == labeller.tokenizer.eos_token_id
    assert learnt(labeller) == [f"red{end}", f"Señor é 日本{end}"]
    assert "Be brief." in labeller.shown(labeller.examples(ROW)[0])


def test_a_template_that_rewrites_earlier_turns_teaches_each_as_it_is_generated():
    labeller = Labeller(toy.tokenizer(THINKING), 1024)
    assert learnt(labeller) == ["red<|im_end|>", "Señor é 日本<|im_end|>"]
    assert all("<think></think>⟦" in labeller.shown(each) for each in labeller.examples(ROW))
    assert learnt(labeller, ChatRow(toy.chat("Say", "t")["messages"])) == ["t<|im_end|>"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_reasoning_is_learnt_under_the_key_that_the_template_reads(key):
    template = tiny.CHATML.replace("{{ m.content }}", f"{{{{ m.{key} }}}}{{{{ m.content }}}}")
    row = ChatRow([ROW.messages[1], ROW.messages[2] | {"reasoning_content": "blue, no: "}])
    assert learnt(Labeller(toy.tokenizer(template), 1024), row) == ["blue, no: red<|im_end|>"]


def test_a_turn_of_no_weight_is_not_learnt_and_tool_calls_need_a_template_that_shows_them():
    muted = ChatRow([*ROW.messages[:2], ROW.messages[2] | {"weight": 0}, *ROW.messages[3:]])
    assert learnt(Labeller(toy.tokenizer(), 1024), muted) == ["Señor é 日本<|im_end|>"]
    calling = ChatRow([ROW.messages[1], {"role": "assistant", "content": "", "tool_calls": ["f"]}])
    with_calls = tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | join }}")
    assert learnt(Labeller(toy.tokenizer(with_calls), 1024), calling) == ["f<|im_end|>"]
    with pytest.raises(BadInput, match="leaves out tool calls"):
        Labeller(toy.tokenizer(), 1024).examples(calling)


def test_a_template_without_an_end_of_turn_is_given_eos():
    bare = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    assert learnt(Labeller(toy.tokenizer(bare), 1024)) == ["red<|im_end|>", "Señor é 日本<|im_end|>"]


def test_a_long_row_loses_no_answer_token():
    row, words = ChatRow(toy.chat("7 " * 100, "1234567890" * 10)["messages"]), toy.tokenizer()
    windows = Labeller(words, 32).examples(row)
    assert "".join(learnt(Labeller(words, 32), row)) == "1234567890" * 10 + "<|im_end|>"
    assert all(len(each.tokens) <= 32 and each.learnt.argmax() >= 16 for each in windows)


def test_padding_changes_no_loss_and_the_loss_is_transformers_own(base):
    import torch
    import transformers

    model, labeller = transformers.AutoModelForCausalLM.from_pretrained(base), Labeller(toy.tokenizer(), 1024)
    examples = [*labeller.examples(ROW), *labeller.examples(ChatRow(toy.task([1])[0]["messages"]))]
    for example, loss in zip(examples, network.scored(model, examples), strict=True):
        tokens = torch.tensor(example.tokens[None]).long()
        theirs = model(tokens, labels=tokens.masked_fill(~torch.tensor(example.learnt[None]), -100)).loss.item()
        assert loss / example.learnt.sum() == pytest.approx(theirs, rel=1e-4)


def test_a_row_without_an_answer_or_a_model_without_a_template_is_refused():
    with pytest.raises(BadInput, match="line 3: no assistant turn"):
        Labeller(toy.tokenizer(), 64).examples(ChatRow(ROW.messages[:2], place="line 3"))
    with pytest.raises(BadInput, match="no chat template"):
        Labeller(toy.tokenizer(None), 64)
