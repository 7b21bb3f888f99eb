"""A lane with `kv_cache = "e2m3"`: what it renders to, what is refused, and how its pool is judged."""

import json
from types import SimpleNamespace

import pytest

from seatrial.base.errors import BadInput
from seatrial.box.budget_demands import read_demands
from seatrial.checks import six_bit_checks
from seatrial.prune.needs import made_for
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.runtimes import process
from seatrial.scripts.plan_rollout import plan_rollout
from tests.support.checkpoints import six_bit_model, six_bit_scales_for

IN_USE = "INFO The 6-bit cache is in use: a token's 256 values take {} bytes of the pool, on the torch path\n"
POOL = "Available KV cache memory: {} GiB\nGPU KV cache size: {:,} tokens\n"


def source(box, config=None, scales=None, **keys):
    model = six_bit_model(box.folder / "model", **config or {})
    (box.folder / "kv_scales.json").write_text(six_bit_scales_for(model, **scales or {}).model_dump_json())
    keys = {"engine": "vllm", "model": "./model", "kv_cache": "e2m3", "kv_scales": "."} | keys
    return load_shape(box.shape({"chat": box.fake_lane(**keys)}))


@pytest.mark.parametrize("runtime", ["process", "compose"])
def test_the_lane_runs_on_its_own_model_with_the_plugin_and_the_boxs_copy_of_the_scales(box, runtime):
    release = render_release(source(box, image="vllm", env={"PYTHONPATH": "/mine"}), runtime)
    service, plugin = release.services["chat"], release.plugins["chat"]
    assert (service.env["PYTHONPATH"], service.env["SEATRIAL_KV_SCALES"]) == (f"{plugin.folder}:/mine", plugin.scales)
    assert "--kv-cache-dtype bfloat16 --attention-backend CUSTOM --block-size 128" in " ".join(service.arguments)
    assert (release.overlays, service.arguments[0].endswith("/model")) == ({}, True)
    assert ({plugin.folder, plugin.scales} <= {mount.target for mount in service.mounts}) == (runtime == "compose")
    assert {plugin.folder, plugin.scales} <= set(map(str, made_for(release)))
    assert {"seatrial_kv/backend.py", "seatrial_kv/kernel/attention.py"} < set(release.plugin_files)
    assert [name for name, text in release.plugin_files.items() if "from seatrial" in text] == []


@pytest.mark.parametrize(("ranks", "token_bytes"), [(1, 384), (2, 192)])
def test_the_budget_counts_six_bits_a_value(box, ranks, token_bytes):
    release = render_release(source(box, {"num_key_value_heads": 2}, args={"tp": ranks, "dtype": "float32"}))
    (demand,) = read_demands(release)
    assert (demand.token_bytes, demand.is_token_bytes_exact, demand.cache.smaller_type) == (token_bytes, True, None)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"kv_scales": ""}, "kv_cache: it needs kv_scales"),
        ({"engine": "llamacpp", "kv_scales": ""}, "kv_cache: this key is for vllm lanes"),
        ({"task": "embed"}, "kv_cache: the 6-bit cache is for chat lanes"),
        ({"context": 1025}, r"context: .* calibrated up to 1,024\. Run `seatrial calibrate --model .* --context 1025 "),
        ({"scales": {"context": None}}, "calibrated at an unknown context"),
        ({"env": {"VLLM_PLUGINS": ""}}, "Add seatrial_kv"),
        ({"args": {"kv_cache_dtype": "fp8"}}, "Seatrial sets this flag from `kv_cache`"),
        ({"args": {"attention-backend": "FLASHINFER"}}, "Seatrial sets this flag from `kv_cache`"),
        ({"args": {"ac.backend": "FLASHINFER"}}, "another backend"),
        ({"args": {"block-size": 16}}, "not a multiple of 128"),
        ({"args": {"speculative-config": {"method": "mtp"}}}, "a drafter"),
        ({"args": {"speculative-config": '{"model": "org/draft"}'}}, "a drafter"),
        ({"args": {"sc.method": "eagle3"}}, "a drafter"),
        ({"args": {"spec-method": "eagle3"}}, "a drafter"),
        ({"args": {"compilation-config": {"cudagraph_mode": "FULL"}}}, "a CUDA graph of the whole model"),
        ({"args": {"cc.cudagraph_mode": "full"}}, "a CUDA graph of the whole model"),
        ({"env": {"VLLM_BATCH_INVARIANT": "1"}}, "not batch invariant"),
        ({"kv_cache": "fp8"}, 'Choose from: "", e2m3'),
        ({"args": {"pp": "2"}}, "pipeline parallel"),
        ({"args": {"decode-context-parallel-size": 2}}, "decode context parallel"),
        ({"args": {"kv-offloading-size": 4}}, "moved or shared"),
    ],
)
def test_what_cannot_work_is_refused_by_name(box, keys, cause):
    with pytest.raises(BadInput, match=cause):
        source(box, **keys)


@pytest.mark.parametrize(
    "args",
    [
        {"speculative-config": {"method": "ngram", "num_speculative_tokens": 5}, "block-size": 256, "tp": 2, "pp": 1},
        {"sc.method": "suffix", "sc.num_speculative_tokens": 2, "enable-prefix-caching": True},
        {"compilation-config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}},
    ],
)
def test_what_works_is_planned(box, args):
    plan = plan_rollout(source(box, args=args, memory_fraction=0.2))
    assert (plan.verdict, plan.warnings) == ("pass", [])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"config": {"model_type": "mistral", "sliding_window": 128}}, "has sliding-window attention"),
        ({"config": {"kv_lora_rank": 32, "qk_rope_head_dim": 16}}, "has a latent (MLA) cache"),
        ({"config": {"attn_logit_softcapping": 50.0}}, "has a soft cap"),
        ({"config": {"model_type": "molmo2"}}, "has pictures that attend to later tokens"),
        ({"scales": {"dim": 96}}, "has heads of 96 channels"),
        ({"scales": {"kl": 0.5}}, "failed their calibration"),
    ],
)
def test_plan_names_what_the_model_has_that_the_cache_lacks(box, keys, cause):
    plan = plan_rollout(source(box, **keys, memory_fraction=0.2))
    assert (plan.verdict, cause in plan.text()) == ("fail", True)


@pytest.mark.parametrize(("tag", "count"), [("v0.27.1", 1), ("v0.9.2", 1), ("v0.29.0-aarch64", 0), ("v0.100.0", 0)])
def test_an_image_that_is_too_old_is_named_before_it_is_pulled(box, tag, count):
    release = render_release(source(box, image=f"vllm/vllm-openai:{tag}"), "compose")
    assert len(list(six_bit_checks.six_bit_warnings(release))) == count


def test_scales_from_before_the_rotation_are_served_with_a_warning_and_a_mixture_is_refused(box):
    path = source(box).path
    scales = json.loads((file := box.folder / "kv_scales.json").read_text())
    del scales["layers"]["0"]["k"]["rotated"]
    file.write_text(json.dumps(scales))
    with pytest.raises(BadInput, match="only some of its layers"):
        load_shape(path)
    file.write_text(json.dumps(scales).replace("rotated", "unknown"))
    assert "have no rotation" in plan_rollout(load_shape(path)).warnings[0]


@pytest.mark.parametrize(
    ("log", "config", "verdict", "said"),
    [
        (POOL.format(1.0, 5_592_320) + IN_USE.format(192), {}, "pass", "vLLM counts 5,592,320 tokens in 1 GiB"),
        (POOL.format(0.01, 28_032) + IN_USE.format(192), {}, "pass", "28,032 tokens"),  # rounded up from 0.005
        (IN_USE.format(192), {}, "pass", "192 bytes"),  # the boot has been trimmed from the log
        (POOL.format(1.0, 99_000) + IN_USE.format(192), {"full_attention_interval": 2}, "pass", "192 bytes"),
        (POOL.format(1.0, 2_097_152), {}, "fail", "does not say"),
        (POOL.format(1.0, 4_194_304) + IN_USE.format(192), {}, "fail", "6 bits would hold 5,592,405"),
        (POOL.format(1.0, 5_592_320) + IN_USE.format(256), {}, "fail", "8.00 bits a value"),
    ],
)
def test_the_check_reads_the_engines_own_pool(box, monkeypatch, log, config, verdict, said):
    release = render_release(source(box, config))
    monkeypatch.setattr(process, "logs", lambda *_: log)
    finding = six_bit_checks.cache_in_use(release, "chat", SimpleNamespace(slot=0))
    assert (finding.verdict, said in finding.detail) == (verdict, True), finding.detail
