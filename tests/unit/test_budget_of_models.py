"""The budget of today's models: their flags, several GPUs, and sizes read from the hub."""

import json
import os
from pathlib import Path

import gguf
import pytest
import tomlkit

from seatrial.box import budget_inputs
from seatrial.box.budget_plan import plan_budget
from seatrial.models import hub as hub_files
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.runtimes.compose_file import compose_document
from seatrial.runtimes.observed import Observed
from seatrial.scripts.plan_budget import learn
from tests.unit.test_budget import SMOL

GIB = 2**30
FALCON_7B = {"architectures": ["FalconForCausalLM"], "model_type": "falcon", "multi_query": True}
FALCON_7B |= {"hidden_size": 4544, "num_attention_heads": 71, "num_hidden_layers": 32}
QWEN3_235B = {"model_type": "qwen3_moe", "hidden_size": 4096, "num_hidden_layers": 94, "head_dim": 128}
QWEN3_235B |= {"num_attention_heads": 64, "num_key_value_heads": 4}
GLM = {"hidden_size": 6144, "num_attention_heads": 64, "num_hidden_layers": 78, "kv_lora_rank": 512}
GLM |= {"qk_rope_head_dim": 64, "layer_types": ["deepseek_sparse_attention"] * 78}
GEMMA4_31B = {"model_type": "gemma4_text", "hidden_size": 5376, "num_hidden_layers": 60, "num_attention_heads": 32}
GEMMA4_31B |= {"num_key_value_heads": 16, "head_dim": 256, "num_global_key_value_heads": 4, "global_head_dim": 512}
GEMMA4_31B |= {"attention_k_eq_v": True, "sliding_window": 1024}
GEMMA4_31B["layer_types"] = (["sliding_attention"] * 5 + ["full_attention"]) * 10
LLAMA_8B = ("llama", {"block_count": 32, "embedding_length": 4096, "head_count": 32, "head_count_kv": 8})
COMMAND_R7B = ("cohere2", LLAMA_8B[1] | {"sliding_window": 4096})
GEMMA4 = {"key_length": 512, "value_length": 512, "key_length_swa": 256, "value_length_swa": 256, "head_count": 8}
GEMMA4_E2B = GEMMA4 | {"block_count": 35, "head_count_kv": 1, "sliding_window": 512, "shared_kv_layers": 20}
GEMMA4_E2B = ("gemma4", GEMMA4_E2B | {"sliding_window_pattern": ([True] * 4 + [False]) * 7})
GEMMA4_26B = GEMMA4 | {"block_count": 30, "head_count_kv": ([8] * 5 + [2]) * 5, "sliding_window": 1024}
GEMMA4_26B = ("gemma4", GEMMA4_26B | {"sliding_window_pattern": ([True] * 5 + [False]) * 5})


def checkpoint(config, gib=0.001, folder="model"):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    with Path(folder, "model.safetensors").open("wb") as file:
        file.truncate(int(gib * GIB))
    return {"engine": "vllm", "model": f"./{folder}", "context": 4096}


def gguf_model(arch, keys, name="m.gguf"):
    writer = gguf.GGUFWriter(name, arch)
    for key, value in keys.items():
        group = "" if key in ("block_count", "embedding_length", "context_length") else "attention."
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{arch}.{group}{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return {"engine": "llamacpp", "model": f"./{name}", "context": 4096}


def release_of(board="cuda", runtime="", **lanes):
    Path("s.toml").write_text(tomlkit.dumps({"schema": 1, "board": board, "lanes": lanes}))
    return render_release(load_shape("s.toml"), runtime)


def budget(lane, total_gib=80, board="cuda"):
    return plan_budget(release_of(board, chat=lane), [], 0, total_gib)


def pinned(gib, **args):
    return {"args": {"kv-cache-memory-bytes": int(gib * GIB), **args}}


@pytest.mark.parametrize(
    ("config", "keys", "tokens", "is_exact"),
    [
        (FALCON_7B, pinned(1), 131_072, True),
        ({"text_config": GEMMA4_31B}, pinned(30) | {"context": 262_144}, 352_000, False),
        (GLM, pinned(1), GIB / 89_856, False),
        (QWEN3_235B, pinned(8.11, tp=4) | {"context": 131_072}, 180_928, True),  # that boot's log said 1.1% fewer
        (QWEN3_235B, pinned(8.11, tp=8) | {"context": 131_072}, 180_928, True),  # each GPU keeps at least one head
    ],
)
def test_vllms_pool(config, keys, tokens, is_exact):
    plan = budget(checkpoint(config) | keys)
    assert (plan.verdict, plan.warnings) == ("pass", [])
    assert plan.lanes["chat"].kv_tokens == pytest.approx(tokens, rel=0.002)
    assert ("its cache is an estimate, since" not in plan.text()) == is_exact


@pytest.mark.parametrize(
    ("model", "context", "args", "gib"),
    [
        (GEMMA4_E2B, 131_072, {}, 0.76),
        (GEMMA4_26B, 8192, {}, 0.45),
        (GEMMA4_26B, 8192, {"ubatch-size": 2048}, 0.74),
        (COMMAND_R7B, 31_232, {"swa-full": True}, 3.81),
    ],
)
def test_llamacpps_cache(model, context, args, gib):
    assert budget(gguf_model(*model) | {"context": context, "args": args}).lanes["chat"].kv_gib == gib


@pytest.mark.parametrize(
    ("args", "verdict", "fits"),
    [
        ({"ngl": 99}, "fail", False),
        ({"kv-offload": False}, "pass", True),
        ({"nkvo": True}, "pass", True),
        ({"ngl": 10}, "pass", False),
        ({"ctk": "turbo3"}, "pass", False),
    ],
)
def test_a_cache_of_16_gib_beside_a_gpu_of_12(args, verdict, fits):
    plan = budget(gguf_model(*LLAMA_8B) | {"context": 131_072, "args": args}, 12)
    assert (plan.verdict, plan.lanes["chat"].fits) == (verdict, fits)


def test_on_unified_memory_the_hosts_memory_is_the_gpus():
    lane = gguf_model(*LLAMA_8B) | {"context": 131_072, "args": {"kv-offload": False}}
    assert budget(lane, 12, "orin").verdict == "fail"


@pytest.mark.parametrize(
    ("config", "args", "verdict"),
    [
        (SMOL, {}, "fail"),
        (SMOL | {"quantization_config": {"quant_method": "modelopt"}}, {}, "pass"),
        (SMOL, {"hf-overrides": {"num_hidden_layers": 2}}, "pass"),
        (SMOL, {"kv-cache-dtype": "nvfp4"}, "pass"),
        (SMOL | {"model_type": "next_years"}, {}, "pass"),
        ({"model_type": "next_years"}, {}, "pass"),
    ],
)
def test_only_an_exact_size_refuses_and_any_other_says_what_it_is(config, args, verdict):
    plan = budget(checkpoint(config) | pinned(0.01, **args))
    assert plan.verdict == verdict
    assert ("since" in plan.lanes["chat"].note) == (verdict == "pass")


def test_a_table_that_was_learnt_at_another_context_is_an_estimate():
    sizes = "GPU KV cache size: 260,006 tokens, Maximum concurrency for 8,192 tokens per request: 31.74x"
    Path("boot.log").write_text(f"Available KV cache memory: 12.0 GiB\n{sizes}\n")
    memory = tomlkit.parse(learn(Path("boot.log")).text()).unwrap()["lanes"]["NAME"]["memory"]
    lane = checkpoint({}) | {"memory": memory}
    longer = budget(lane | pinned(12) | {"context": 262_144})
    assert (longer.verdict, "from a context of 8,192" in longer.text()) == ("pass", True)
    assert budget(lane | pinned(0.3) | {"context": 8192}).verdict == "fail"


REMOTE = {"engine": "vllm", "model": "org/m", "context": 4096}


def test_a_671b_model_is_refused_on_an_orin_from_its_sizes_alone(hub):
    shards = {f"model-{number:05}-of-00163.safetensors": 4 * GIB for number in range(1, 164)}
    hub.add("org/m", {"config.json": GLM, **shards})
    plan = plan_budget(release_of("orin", chat=REMOTE), [])
    assert plan.refusals == ["chat has 652.00 GiB of weights, and only 49.07 GiB to load them into"]
    assert (plan.remedies, plan.left_gib < 0, hub.downloads) == ([], True, ["org/m/config.json"])


@pytest.mark.parametrize("args", [{"quantization": "bitsandbytes"}, {"cpu-offload-gb": 20}, {"tp": 2}])
def test_weights_that_may_shrink_or_go_elsewhere_are_not_refused(args):
    lane = checkpoint(SMOL | {"torch_dtype": "bfloat16"}, 28)
    assert (budget(lane, 24).verdict, budget(lane | {"args": args}, 24).verdict) == ("fail", "pass")


def test_offline_the_size_is_unknown_and_no_fraction_is_a_remedy():
    plan = plan_budget(release_of("orin", chat=REMOTE), [])
    assert (plan.left_gib, plan.lanes["chat"].fits) == (None, None)
    assert "its size is unknown, since the hub cannot be reached" in plan.text()
    crowded = plan_budget(release_of("orin", chat=REMOTE | {"memory_fraction": 0.85}, other=REMOTE), [])
    assert (crowded.warnings != [], crowded.remedies) == (True, [])


def test_a_gguf_repository_is_sized_from_its_header_with_its_projector(hub):
    gguf_model(LLAMA_8B[0], LLAMA_8B[1] | {"context_length": 8192})
    parts = {"m-00001-of-00002.gguf": Path("m.gguf").read_bytes(), "m-00002-of-00002.gguf": 4 * GIB}
    hub.add("org/m", parts | {"mmproj-F16.gguf": GIB, "other.gguf": 9 * GIB})
    lane = REMOTE | {"engine": "llamacpp", "gguf_file": "m-00001-of-00002.gguf", "mmproj": "mmproj-F16.gguf"}
    plan = budget(lane | {"context": 16_384})
    assert (plan.lanes["chat"].kv_gib, plan.lanes["chat"].holds_gib) == (2, 7.2)
    assert "past its model's own of 8,192" in plan.warnings[0]


MISTRAL = ["config.json", "params.json", "consolidated.safetensors", "model.safetensors.index.json"]
MISTRAL += [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


def test_mistrals_two_copies_are_counted_once():
    assert hub_files.checkpoint_files(MISTRAL) == [*MISTRAL[:2], *MISTRAL[3:]]
    assert (
        hub_files.checkpoint_files(MISTRAL, consolidated=True) == hub_files.checkpoint_files(MISTRAL[:3]) == MISTRAL[:3]
    )
    lane = checkpoint(SMOL, 10) | pinned(1)
    alone = budget(lane).lanes["chat"].holds_gib
    Path("model/consolidated.safetensors").symlink_to("model.safetensors")
    assert budget(lane).lanes["chat"].holds_gib == alone == 13


@pytest.mark.parametrize(
    ("board", "keys", "warning"),
    [
        ("orin", {"context": 16_384}, "chat's context of 16,384 is past its model's own of 8,192"),
        ("orin", {"context": 16_384, "args": {"hf-overrides": {"rope_parameters": {"factor": 2}}}}, None),
        ("orin", {"args": {"tensor-parallel-size": 3}}, "take 3 GPUs, and it has 1"),
        ("orin", {"args": {"tp": 3, "nnodes": 3}}, None),
        ("cuda", {"args": {"tp": 3}, "gpus": [0, 1]}, "take 3 GPUs, and it has 2"),
        ("cuda", {"args": {"tp": 3}}, None),  # planned from elsewhere, so its cards were not counted
    ],
)
def test_what_the_model_or_the_box_lacks_is_a_warning(board, keys, warning):
    plan = budget(checkpoint(SMOL | {"max_position_embeddings": 8192}) | keys, board=board)
    assert (plan.verdict, len(plan.warnings)) == ("pass", bool(warning))
    assert (warning or "") in plan.text()
    assert (warning or "") in plan.finding().detail


@pytest.fixture
def two_cards(monkeypatch):
    cards = [(24, 1), (16, 0)]
    monkeypatch.setattr(budget_inputs, "can_act_as", lambda *_: True)
    monkeypatch.setattr(budget_inputs, "memory_by_pool", lambda board: cards)
    return cards


def test_each_gpu_has_its_own_budget(two_cards):
    lane = checkpoint(SMOL) | {"memory_fraction": 0.9, "memory": {"consumed_gib": 1}}
    apart = release_of(a=lane | {"gpus": [0]}, b=lane | {"gpus": [1]})
    plan = plan_budget(apart, [])
    assert (plan.verdict, plan.warnings, plan.left_by_gpu) == ("pass", [], [1.4, 1.6])
    together = plan_budget(release_of(a=lane | {"gpus": [1]}, b=lane | {"gpus": [1]}), [])
    assert together.refusals[0] == "on GPU 1, b needs 14.40 GiB free to start, and would find 1.60"
    assert (
        plan_budget(release_of(a=lane | {"args": {"tp": 2}, "gpus": [0, 1]}, b=lane | {"gpus": [1]}), []).verdict
        == "fail"
    )

    two_cards[:] = [(24, 22.6), (16, 14.4)]  # once they serve
    held = {"a": [21.6, 0], "b": [0, 14.4]}
    running = [Observed(name, "compose", "", running=True, held_by_gpu=gib) for name, gib in held.items()]
    assert plan_budget(apart, running).left_by_gpu == [1.4, 1.6]
    assert plan_budget(apart, [Observed("a", "compose", "", running=True, held_gib=21.6)]).verdict == "pass"


@pytest.mark.usefixtures("two_cards")
def test_llamacpp_spreads_over_the_cards_that_it_sees():
    lane = gguf_model(*LLAMA_8B) | {"context": 196_608}  # 24 GiB
    assert plan_budget(release_of(chat=lane), []).lanes["chat"].fits
    assert plan_budget(release_of(chat=lane | {"gpus": [1]}), []).verdict == "fail"


def test_a_lane_is_given_only_its_cards():
    lane = REMOTE | {"gpus": [1, 3]}
    in_compose = compose_document(release_of(chat=lane), "p")["services"]["chat"]
    assert in_compose["deploy"]["resources"]["reservations"]["devices"] == [
        {"driver": "nvidia", "device_ids": ["1", "3"], "capabilities": ["gpu"]}
    ]
    assert release_of("cuda", "process", chat=lane).services["chat"].env["CUDA_VISIBLE_DEVICES"] == "1,3"
    assert release_of(chat=lane).hash != release_of(chat=REMOTE | {"gpus": [1]}).hash


@pytest.mark.parametrize("args", [{}, {"quantization": "modelopt"}, {"load-format": "fastsafetensors"}])
def test_a_copied_memory_table_does_not_hide_a_larger_model(args):
    lane = checkpoint(SMOL | {"quantization_config": {}}, 130) | {"args": args, "memory": {"consumed_gib": 24.55}}
    plan = budget(lane, 61, "orin")
    assert (plan.verdict, "memory table is too small" in plan.text()) == ("fail", True)


def test_a_gguf_that_must_be_whole_on_the_gpu():
    lane = gguf_model(*LLAMA_8B)
    os.truncate("m.gguf", 380 * GIB)
    verdicts = [
        budget(lane | {"args": args}, 61, "orin").verdict for args in ({"ngl": 99}, {"ngl": 99, "cmoe": True}, {})
    ]
    assert verdicts == ["fail", "pass", "pass"]


def test_a_model_that_is_there_whole_and_in_shards_counts_once(hub):
    shards = {f"model-0000{number}-of-00002.safetensors": 16 * GIB for number in (1, 2)}
    hub.add("org/m", {"config.json": SMOL, "model.safetensors": 32 * GIB, "mtp.safetensors": GIB, **shards})
    assert budget(REMOTE | pinned(1)).lanes["chat"].holds_gib == 36


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({"gpus": [1]}, "fail"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}}, "fail"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "1"}}, "pass"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "GPU-8932f937"}}, "pass"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "100000"}}, "pass"),
        ({"env": {"NVIDIA_VISIBLE_DEVICES": "1"}}, "pass"),
    ],
)
@pytest.mark.usefixtures("two_cards")
def test_a_lane_whose_card_is_not_certain_only_warns(keys, verdict):
    plan = plan_budget(release_of(chat=checkpoint(SMOL | {"dtype": "bfloat16"}, 30) | keys), [])
    assert (plan.verdict, bool(plan.refusals or plan.warnings)) == (verdict, True)
