"""The boots here are those that lobes-cli published for its boards, and one of vLLM on a CPU."""

import json
from pathlib import Path

import gguf
import pytest
import tomlkit

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.box import budget_inputs
from seatrial.box.budget import MemoryPool, evictions
from seatrial.box.budget_demands import read_demands
from seatrial.box.budget_inputs import parse_meminfo, read_pool
from seatrial.box.budget_plan import plan_budget
from seatrial.models.geometry import Geometry, from_config, read_geometry
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.runtimes.observed import Observed
from seatrial.scripts.plan_budget import learn, main

DATA = Path(__file__).parents[1] / "data"
SMOL = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576}
ORIN_BOOT = """\
Free memory on device (55.66/61.34 GiB) on startup. Desired GPU memory utilization is (0.7, 42.94 GiB). Actual usage \
is 24.55 GiB for consumed memory (weights + non-torch), 0.98 GiB for peak activation, and 0.4 GiB for CUDAGraph memory.
INFO Available KV cache memory: 17.40 GiB
INFO GPU KV cache size: 2,899,067 tokens
INFO Maximum concurrency for 1,048,576 tokens per request: 2.76x
"""


def edited(name="orin-associate", lane=None, **keys):
    data = tomlkit.parse(paths.packaged(f"shapes/{name}.toml").read_text()).unwrap() | keys
    data["lanes"]["associate"] |= lane or {}
    data.pop("arms", None)
    Path("s.toml").write_text(tomlkit.dumps(data))
    return render_release(load_shape("s.toml"))


def local(config, board="cpu", weights=10**6, **lane):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config))
    with Path("model/model.safetensors").open("wb") as file:
        file.truncate(weights)
    lanes = {"chat": {"engine": "vllm", "model": "./model", "context": 4096, **lane}}
    Path("s.toml").write_text(tomlkit.dumps({"schema": 1, "board": board, "lanes": lanes}))
    return render_release(load_shape("s.toml"))


def budget(release, host_used_gib=5.8, total_gib=None):
    return plan_budget(release, [], host_used_gib, total_gib or release.board.memory_gib or 24)


NO_DRAFTER = {"context": 128_000, "accept": {}}
NO_DRAFTER["memory"] = {
    "consumed_gib": 18.6,
    "activation_gib": 0.99,
    "kv_bytes_per_token": 6144,
    "state_bytes": 57_000_000,
}


@pytest.mark.parametrize(
    ("release", "kv_gib", "kv_tokens"),
    [
        (edited, 17.40, 2_899_067),
        # That boot's consumed memory was not published. It is set to give its KV size, so this tests the pool alone.
        (lambda: edited(lane=NO_DRAFTER), 23.35, 3_806_000),
        (lambda: edited("thor-associate"), 60.21, 18_346_666),
        (lambda: local(SMOL, env={"VLLM_CPU_KVCACHE_SPACE": "1"}, args={"dtype": "float32"}), 1.00, 23_296),
    ],
)
def test_it_reproduces_real_boots(release, kv_gib, kv_tokens):
    lane = next(iter(budget(release()).lanes.values()))
    assert (lane.kv_gib, lane.kv_tokens) == pytest.approx((kv_gib, kv_tokens), rel=0.002)


def test_the_orin_reference_fits_an_idle_host():
    plan = budget(edited())
    assert (plan.verdict, plan.estimated, plan.left_gib, plan.warnings) == ("pass", False, 2.03, [])


def test_small_lanes_first_are_refused_on_a_busy_host_with_what_would_fit():
    plan = budget(edited(boot_order=["embed", "rerank", "associate"]), 8.3)
    assert plan.verdict == "fail"
    assert plan.refusals[0] == "associate needs 42.94 GiB free to start, and would find 42.87"
    assert [lane.fits for lane in plan.lanes.values()] == [True, True, False]
    assert plan.remedies == ["lanes.associate.memory_fraction = 0.67"]
    assert (
        budget(edited(lane={"memory_fraction": 0.67}, boot_order=["embed", "rerank", "associate"]), 8.3).verdict
        == "pass"
    )


def test_another_order_is_offered_when_it_is_enough():
    # A pinned cache holds less than the fraction that admission asks for.
    lane = {"args": {"kv-cache-memory-bytes": "8G"}}
    plan = budget(edited(lane=lane, boot_order=["embed", "rerank", "associate"]), 8.3)
    assert plan.remedies[0] == 'boot_order = ["associate", "embed", "rerank"]'


def test_a_pool_smaller_than_one_context_offers_fraction_context_and_type():
    plan = budget(edited(lane={"memory_fraction": 0.5}))
    assert "less than its context of 1,048,576" in plan.refusals[0]
    assert plan.remedies == [
        "lanes.associate.memory_fraction = 0.52",
        "lanes.associate.context = 819200",
        'lanes.associate.args: kv-cache-dtype = "fp8", with memory.kv_bytes_per_token = 3072',
    ]


def test_an_estimate_is_labelled_and_only_warns():
    plan = budget(local(SMOL, "orin", weights=60 * 2**30))
    assert (plan.verdict, plan.estimated, plan.lanes["chat"].fits) == ("pass", True, False)
    assert "no memory left for its KV cache" in plan.warnings[0]
    assert "(an estimate)" in plan.text()


def test_a_fraction_that_the_host_rules_out_needs_no_facts():
    assert budget(local(SMOL, "orin", memory_fraction=0.95)).verdict == "fail"


@pytest.mark.parametrize(("host_used_gib", "evicted"), [(5.8, []), (8.3, ["rerank"]), (14, ["rerank", "embed"])])
def test_unchanged_lanes_stop_only_when_they_are_in_the_way(host_used_gib, evicted):
    demands, pool = read_demands(edited()), MemoryPool(61.34, host_used_gib)
    assert evictions(demands, {"embed", "rerank"}, pool) == evicted
    assert evictions(demands, {"associate"}, pool) == []


MEMINFO = "MemTotal: 64319652 kB\nMemFree: 1048576 kB\nMemAvailable: 1 kB\nBuffers: 0 kB\nCached: 9437184 kB\n"
MEMINFO += "Shmem: 1048576 kB\nSReclaimable: 1048576 kB\n"


def test_on_the_board_the_hosts_use_leaves_out_our_lanes_and_the_cache(monkeypatch):
    assert parse_meminfo(MEMINFO) == pytest.approx((61.34, 51.34), abs=0.001)
    Path("meminfo").write_text(MEMINFO)
    monkeypatch.setattr(budget_inputs, "MEMINFO", Path("meminfo"))
    monkeypatch.setattr(budget_inputs, "can_act_as", lambda *_: True)
    monkeypatch.setattr(budget_inputs.page_cache, "try_to_drop", lambda: True)
    pool = read_pool(edited(), [Observed("associate", "compose", "", running=True, held_gib=43.34)])
    assert (round(pool.host_used_gib, 2), pool.is_exact) == (8.0, True)

    unknown = plan_budget(edited(), [Observed("associate", "compose", "", running=True)])
    assert (unknown.verdict, bool(unknown.warnings)) == ("pass", True)  # its hold may be all of that use


HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "hidden_size": 1024}
MAMBA = {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
MAMBA_BYTES = 4 * (4096 * 128 + 3 * (4096 + 2 * 8 * 128))


@pytest.mark.parametrize(
    ("config", "geometry"),
    [
        (SMOL, Geometry(11520)),
        (SMOL | {"sliding_window": 99, "use_sliding_window": False}, Geometry(11520, window=99)),
        (HEADS | MAMBA | {"hybrid_override_pattern": "MEM*E" * 6}, Geometry(3072, state_bytes=12 * MAMBA_BYTES)),
        (HEADS | {"num_hidden_layers": 4, "sliding_window": 512}, Geometry(0, 2048, 512)),
        (
            {"text_config": HEADS | {"num_hidden_layers": 12, "sliding_window": 512, "model_type": "gemma3_text"}},
            Geometry(1024, 5120, 512),
        ),
        (
            HEADS | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128},
            Geometry(512, 512, 128),
        ),
        (
            HEADS | {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
            Geometry(35136, is_latent=True),
        ),
        ({"architectures": ["BertModel"]}, Geometry()),
    ],
)
def test_geometry_from_a_config(config, geometry):
    assert from_config(config) == geometry


def test_a_window_is_a_fixed_cost_for_each_request():
    assert Geometry(10, 100, 512).request_bytes(2, 100_000, 2048) == (20, 100 * 2 * 2560)
    assert Geometry(10, 100, 512).request_bytes(2, 1000, 2048) == (20, 100 * 2 * 1000)


SSM = {"ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.group_count": 8, "ssm.conv_kernel": 4}


@pytest.mark.parametrize(
    ("arch", "keys", "geometry"),
    [
        ("gemma3", {"attention.sliding_window": 512}, Geometry(512, 2560, 512)),
        ("deepseek2", {"attention.kv_lora_rank": 512, "rope.dimension_count": 64}, Geometry(6 * 576, is_latent=True)),
        (
            "nemotron_h",
            SSM | {"attention.head_count_kv": [0, 0, 2, 0, 0, 0], "feed_forward_length": [0, 9, 0, 9, 0, 0]},
            Geometry(512, state_bytes=3 * MAMBA_BYTES),
        ),
    ],
)
def test_geometry_from_a_gguf_header(arch, keys, geometry):
    writer = gguf.GGUFWriter("m.gguf", arch)
    writer.add_token_list(["a", "b"])
    common = {"block_count": 6, "embedding_length": 1024, "attention.head_count": 8, "attention.head_count_kv": 2}
    for key, value in (common | keys).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{arch}.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert read_geometry(Path("m.gguf")) == geometry
    Path("m.gguf").write_bytes(Path("m.gguf").read_bytes()[:70])
    assert read_geometry(Path("m.gguf")) is None


@pytest.mark.parametrize("log", [ORIN_BOOT, ORIN_BOOT.replace("24.55", "1") + ORIN_BOOT.replace("\n", "\r\n")])
def test_learning_from_a_boot_gives_a_table_that_predicts_it(log):
    Path("boot.log").write_bytes(b"\xff progress \x1b[0m\n" + log.encode())
    learned = learn(Path("boot.log"), edited(), "associate")
    facts = {"consumed_gib": 24.55, "activation_gib": 0.98, "cuda_graph_gib": 0.4, "kv_bytes_per_token": 6144}
    assert learned.memory == facts | {"state_bytes": pytest.approx(315_000_000, rel=0.01)}
    for table in (learned, learn(Path("boot.log"), None, "associate")):
        memory = tomlkit.parse(table.text()).unwrap()["lanes"]["associate"]["memory"]
        assert budget(edited(lane={"memory": memory})).lanes["associate"].kv_tokens == pytest.approx(
            2_899_067, rel=0.002
        )


def test_a_pool_size_that_disagrees_with_the_concurrency_is_not_believed():
    Path("boot.log").write_text(ORIN_BOOT.replace("2,899,067", "412,000"))
    assert learn(Path("boot.log")).kv_tokens == round(2.76 * 1_048_576)


def test_learning_from_real_logs():
    assert learn(DATA / "vllm-boot.log", local(SMOL, args={"dtype": "float32"})).memory == {
        "kv_bytes_per_token": 46080,
        "state_bytes": 0,
    }
    learned = learn(DATA / "llamacpp-boot.log")
    assert (learned.memory, learned.kv_tokens) == ({"resident_gib": 0.42}, 4096)
    with pytest.raises(BadInput, match="no memory figures"):
        learn(DATA / "README.md")


def test_slots_that_llamacpp_chose_share_one_pool():
    Path("two.log").write_text("".join((DATA / f"llamacpp-boot{each}.log").read_text() for each in ("", "-auto")))
    assert learn(Path("two.log")).kv_tokens == 1024


@pytest.mark.parametrize("memory", [{}, {"resident_gib": 0.42}])
def test_a_cache_larger_than_the_box_is_refused_whatever_was_measured_before(memory):
    plan = budget(local(SMOL, engine="llamacpp", context=4_000_000, memory=memory | {"kv_bytes_per_token": 23040}))
    assert plan.verdict == "fail"
    assert plan.lanes["chat"].kv_gib > 80


def test_another_engines_log_teaches_nothing():
    with pytest.raises(BadInput, match="no memory figures of vllm"):
        learn(DATA / "llamacpp-boot.log", edited(), "associate")


def test_the_command(capsys):
    assert main(["--shape", "orin-associate", "--host-used-gib", "8.3", "--total-gib", "61.34", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["lanes"]["associate"]["kv_gib"] == 17.41
