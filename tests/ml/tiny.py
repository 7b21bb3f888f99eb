"""Randomly initialized models of real architectures, small enough to make in a test."""

import tokenizers
import torch
import transformers as tf

from seatrial.base import paths

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 4096}
HEADS = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**HEADS, num_hidden_layers=2),
    "qwen3": lambda: tf.Qwen3Config(**HEADS, num_hidden_layers=2),
    "gemma2": lambda: tf.Gemma2Config(**HEADS, num_hidden_layers=2, sliding_window=16),
    "gemma3": lambda: tf.Gemma3TextConfig(**HEADS, num_hidden_layers=2, sliding_window=16, sliding_window_pattern=2),
    "nemotron_h": lambda: tf.NemotronHConfig(**HEADS, **MAMBA, hybrid_override_pattern="M*-M*"),
    "qwen3_next": lambda: tf.Qwen3NextConfig(
        **HEADS, **LINEAR, num_hidden_layers=2, full_attention_interval=2, mlp_only_layers=[0, 1]
    ),
    "mamba": lambda: tf.MambaConfig(vocab_size=512, hidden_size=32, num_hidden_layers=1),
    "hybrid_without_attention": lambda: tf.NemotronHConfig(**HEADS, **MAMBA, hybrid_override_pattern="M-"),
}


def tokenizer(template=CHATML):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<|end|>", "<|im_start|>", "<|im_end|>"]
    trained.train([str(paths.packaged("sample_text.txt"))], vocab_size=512, special_tokens=special, show_progress=False)
    inner = tokenizers.Tokenizer.from_str(trained.to_str())
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>", chat_template=template)


def save(folder, kind="llama", seed=0, edit=None, template=CHATML, **changes):
    torch.manual_seed(seed)
    (config := CONFIGS[kind]()).update(changes)
    model = tf.AutoModelForCausalLM.from_config(config)
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)
