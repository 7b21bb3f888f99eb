"""`init --model`: each choice, against a hub of the test's own."""

from pathlib import Path

import pytest

from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.box import budget_inputs
from seatrial.box.budget_plan import plan_budget
from seatrial.models.hub_lookup import HubRepository
from seatrial.spec.board import Machine
from tests.support.importing import Written
from tests.unit.test_budget_of_models import LLAMA_8B, gguf_model

GIB = 2**30
CONFIG = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16", "head_dim": 128}
CONFIG |= {
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
BERT = {"architectures": ["BertModel"], "model_type": "bert", "max_position_embeddings": 512}
RERANKER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
GGUF_GIB = {"BF16": 15, "UD-Q8_K_XL": 10, "Q8_0": 8, "Q5_K_M": 5.3, "Q4_K_M": 3.5, "Q2_K": 2}


def checkpoint(hub, gib=16, template="{{ messages }}", config=CONFIG, **files):
    tokenizer = {"chat_template": template} if template else {}
    hub.add(
        "org/m",
        {"config.json": config, "tokenizer_config.json": tokenizer, "model.safetensors": int(gib * GIB), **files},
    )


@pytest.fixture
def gguf_repository(hub, monkeypatch):
    """Each file has a real header, and the size of a real model."""
    header = Path(gguf_model("llama", LLAMA_8B[1] | {"context_length": 131072})["model"]).read_bytes()
    monkeypatch.setattr(HubRepository, "read", lambda self, name, most: header[:most])
    hub.add("org/m", {f"m-{name}.gguf": int(gib * GIB) for name, gib in GGUF_GIB.items()} | {"imatrix.gguf": 9})
    return hub.repositories["org/m"]


def fitting(model="org/m", board="orin"):
    """The written shape, whose budget must have no refusal and no warning."""
    written = Written(model=model, board=board)
    budget = plan_budget(written.release(), [])
    assert (budget.verdict, budget.warnings) == ("pass", [])
    written.budget = budget.lanes[written.name]
    return written


@pytest.mark.parametrize(
    ("gib", "board", "context", "fraction"),
    [(2, "spark", 131072, 0.89), (16, "orin", 65536, 0.83), (43, "orin", 8192, 0.83)],
)
def test_the_context_is_the_longest_that_the_budget_allows(hub, gib, board, context, fraction):
    checkpoint(hub, gib)
    written = fitting(board=board)
    assert (written.lane["engine"], written.lane["context"], written.lane["memory_fraction"]) == (
        "vllm",
        context,
        fraction,
    )
    assert written.budget.kv_tokens >= context
    assert "org/m/model.safetensors" not in hub.downloads


def test_a_small_model_leaves_the_rest_of_the_board_and_each_choice_has_its_reason(hub):
    checkpoint(hub, 4, config=CONFIG | {"max_position_embeddings": 8192})
    written = fitting(board="spark")
    assert 4 <= written.budget.kv_tokens / 8192 < 5
    chosen = [
        line
        for line in written.text.splitlines()
        if line.split(" ")[0] in ("engine", "task", "context", "memory_fraction")
    ]
    assert len(chosen) == 4
    assert all("  # " in line for line in chosen)


@pytest.mark.parametrize(
    ("gib", "remedy"),
    [
        (64, "An FP8 checkpoint of it would fit"),
        (140, "A 4-bit checkpoint"),
        (220, "A Q2_K GGUF"),
        (900, "No quantization"),
    ],
)
def test_a_model_that_cannot_fit_gets_the_reason_and_a_quantization_that_would(hub, tmp_path, gib, remedy):
    checkpoint(hub, gib)
    with pytest.raises(CheckFailed, match=rf"weights take {gib}.0 GiB.*52.5 of the 61.3 GiB.\n{remedy}"):
        Written(model="org/m", board="orin")
    assert not list(tmp_path.glob("*.toml"))


def test_a_model_of_four_bits_is_not_offered_eight(hub):
    checkpoint(hub, 60, config=CONFIG | {"quantization_config": {"quant_method": "awq", "bits": 4}})
    with pytest.raises(CheckFailed, match="A Q3_K_M GGUF"):
        Written(model="org/m", board="orin")


def test_a_model_too_large_for_one_card_takes_two(hub, monkeypatch):
    monkeypatch.setattr(budget_inputs, "read_machine", lambda: Machine(gpus=("card",) * 4))
    monkeypatch.setattr(budget_inputs, "memory_by_pool", lambda board: [(24, 0.5)] * 4)
    checkpoint(hub, 28)
    assert fitting(board="cuda").lane["args"] == {"tensor-parallel-size": 2}


@pytest.mark.parametrize(
    ("model", "board", "file", "context"),
    [
        ("org/m", "orin", "Q8_0", 131072),
        ("org/m", "orin-nano", "Q4_K_M", 8192),
        ("org/m:q5_k_m", "orin", "Q5_K_M", 131072),
        ("https://huggingface.co/org/m/blob/main/m-BF16.gguf", "orin", "BF16", 131072),
    ],
)
def test_the_gguf_file_is_the_best_that_fits_or_the_one_that_was_named(gguf_repository, model, board, file, context):
    lane = fitting(model, board).lane
    assert (lane["engine"], lane["gguf_file"], lane["context"]) == ("llamacpp", f"m-{file}.gguf", context)
    assert lane["args"]["n-gpu-layers"] == 999


def test_a_named_file_that_cannot_fit_gets_one_that_would(gguf_repository):
    with pytest.raises(
        CheckFailed, match=r"as m-Q8_0.gguf its weights take 8.0 GiB.*\nIts file m-Q4_K_M.gguf would fit"
    ):
        Written(model="org/m:Q8_0", board="orin-nano")


def test_a_projector_is_loaded_and_counted(gguf_repository):
    gguf_repository["mmproj-F16.gguf"] = GIB
    lane = fitting(board="orin-nano").lane
    assert (lane["gguf_file"], lane["mmproj"]) == ("m-Q2_K.gguf", "mmproj-F16.gguf")


def test_a_local_file_is_named_from_the_shapes_folder():
    gguf_model("llama", LLAMA_8B[1] | {"context_length": 131072})
    lane = Written(model="m.gguf", board="orin").lane
    assert (lane["model"], lane["context"]) == ("./m.gguf", 131072)


@pytest.mark.parametrize(
    ("model_type", "template", "tools", "reasoning"),
    [
        ("qwen3", "<tool_call> add_generation_prompt enable_thinking", "hermes", "qwen3"),
        ("qwen3_moe", "<tool_call> '</think>' <think> add_generation_prompt assistant", "hermes", None),
        ("qwen3_5", "<tool_call><function= add_generation_prompt <think>", "qwen3_coder", "qwen3"),
        ("qwen2", "add_generation_prompt <\uff5cAssistant\uff5c><think>", None, "deepseek_r1"),
        ("gpt_oss", "channels", "openai", "openai_gptoss"),
        ("llama", "Environment: ipython", "llama3_json", None),
        ("llama", "no tools here", None, None),
    ],
)
def test_the_parsers_follow_the_family_and_its_template(hub, model_type, template, tools, reasoning):
    checkpoint(hub, 1, template, CONFIG | {"model_type": model_type})
    lane = Written(model="org/m").release().shape.lanes["chat"]
    assert (lane.arg("tool-call-parser"), lane.arg("reasoning-parser")) == (tools, reasoning)
    assert lane.accept.tool_calls == bool(tools) == bool(lane.arg("enable-auto-tool-choice"))


@pytest.mark.parametrize(
    ("config", "files", "task", "context"),
    [
        (BERT, {"modules.json": [], "sentence_bert_config.json": {"max_seq_length": 128}}, "embed", 128),
        (CONFIG, {"modules.json": []}, "embed", 8192),
        (RERANKER, {}, "rerank", 512),
        (RERANKER | {"model_type": "xlm-roberta", "max_position_embeddings": 514}, {"modules.json": []}, "rerank", 512),
    ],
)
def test_embedders_and_rerankers(hub, config, files, task, context):
    checkpoint(hub, 1, config=config, **files)
    written = fitting()
    assert (written.name, written.lane["task"], written.lane["context"]) == (task, task, context)
    assert written.lane["memory_fraction"] < 0.3
    assert "args" not in written.lane


@pytest.mark.parametrize(
    ("config", "board", "cause"),
    [
        (CONFIG, "orin", "base model"),
        (BERT | {"architectures": ["BertForMaskedLM"]}, "orin", "is a BertForMaskedLM"),
        (RERANKER | {"id2label": {"0": "no", "1": "yes"}}, "orin", "into classes"),
        (RERANKER, "orin-nano", "no image of vllm.*llama.cpp needs it as GGUF"),
    ],
)
def test_a_model_that_no_lane_can_serve_is_refused(hub, config, board, cause):
    checkpoint(hub, 1, "", config)
    with pytest.raises(BadInput, match=cause):
        Written(model="org/m", board=board)


def test_a_wrong_name_is_bad_input(hub):
    for name, cause in {"org/gone": "does not give out", "a b": "ORG/NAME", "./gone": "does not exist"}.items():
        with pytest.raises(BadInput, match=cause):
            Written(model=name)


def test_without_the_hub_nothing_is_guessed():
    with pytest.raises(CouldNotRun, match="cannot be reached"):
        Written(model="org/m")
