"""The 6-bit cache in real vLLM. In a model of two layers, it must match the simulation almost exactly."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from bench import six_bit
from seatrial.engines import vllm_six_bit
from seatrial.scripts.kv_calibrate import CalibrateOptions, kv_calibrate
from seatrial.spec.release import Plugin
from tests.ml import tiny
from tests.vllm.simulation import distances, means

SIZES = {"head_dim": 64, "hidden_size": 128, "initializer_range": 0.1}
PROMPT = [3 + at * at % 97 for at in range(300)]
BATCHES = [[PROMPT, PROMPT[7:30], PROMPT[50:52]], [PROMPT[:290]]]
NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def test_smollm2_is_rolled_out_with_a_larger_pool_and_matches_the_simulation():
    checks = list(six_bit.served())
    assert [check.verdict for check in checks] == ["pass"] * 4, checks


def run_engine(model, scales, batches=BATCHES, env=None, **options):
    for name, text in vllm_six_bit.plugin_files().items():
        (file := Path("plugin", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    usual = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512, "gpu_memory_utilization": 0.1}
    flags = {flag.replace("-", "_"): value for flag, value in vllm_six_bit.FLAGS.items()} | {"block_size": 128}
    job = {"options": {"model": str(model), **usual, **flags, **options}, "batches": batches, "tokens": 24}
    Path("job.json").write_text(json.dumps(job))
    plugin = Plugin(folder=str(Path("plugin").absolute()), scales=str(scales.absolute()))
    env = vllm_six_bit.with_plugin(os.environ | six_bit.ENV | (env or {}), plugin)
    argv = [os.environ["VLLM_PYTHON"], "-P", Path(__file__).with_name("generate.py"), "job.json", "out.json"]
    return subprocess.run(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)


def calibrated(folder, kind="llama", **changes):
    model = tiny.save(folder / "model", kind, **SIZES | changes)
    return model, kv_calibrate(model, folder / "scales", options=CalibrateOptions(512, 2048, max_kl=1))


def assert_matches(model, scales, done):
    print(done.stdout)
    assert done.returncode == 0
    found = json.loads(Path("out.json").read_text())
    print("Distances from the simulation:", mean := means(distances(model, scales, found["replies"])))
    assert mean["engine"] < mean["unquantized"] / 10
    pool = vllm_six_bit.read_pool_report(done.stdout)
    assert 8 * pool.size_bytes == 6 * pool.values
    return found


def test_chunked_prefill_a_prefix_hit_and_speculation_on_a_checkpoint_that_asks_for_fp8(tmp_path):
    model, made = calibrated(tmp_path)
    done = run_engine(made.overlay, made.scales, max_num_batched_tokens=64, max_num_seqs=4, speculative_config=NGRAM)
    found = assert_matches(model, made.scales, done)
    assert (found["replies"][-1]["cached"], found["drafted"] > 0) == (256, True)


def test_a_compiled_model_with_a_quiet_log(tmp_path):
    model, made = calibrated(tmp_path)
    env = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CACHE_ROOT": str(tmp_path / "compiled")}
    assert_matches(model, made.scales, run_engine(model, made.scales, env=env, enforce_eager=False))


def test_tensor_parallel(tmp_path):
    model, made = calibrated(tmp_path)
    assert_matches(model, made.scales, done := run_engine(model, made.scales, tensor_parallel_size=2))
    assert vllm_six_bit.read_pool_report(done.stdout).values == 2 * 2 * 64  # one head of each layer


def test_a_hybrid_whose_state_needs_blocks_of_several_pages(tmp_path):
    model, made = calibrated(tmp_path, "nemotron_h", mamba_head_dim=64, ssm_state_size=64)
    assert_matches(model, made.scales, done := run_engine(model, made.scales))
    assert "attention block size to 384" in done.stdout


def test_the_route_of_a_gpu_in_tritons_interpreter(tmp_path):
    triton = pytest.importorskip("triton")
    (tmp_path / "path").mkdir()
    (tmp_path / "path" / "triton").symlink_to(Path(triton.__file__).parent)
    model, made = calibrated(tmp_path, num_key_value_heads=1)
    env = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(tmp_path / "path")}
    done = run_engine(model, made.scales, [[PROMPT[:120], PROMPT[7:30]]], env, speculative_config=NGRAM)
    assert_matches(model, made.scales, done)
    assert "matched the torch path" in vllm_six_bit.read_pool_report(done.stdout).path


def test_by_hand_it_does_not_start_past_the_calibrated_context(tmp_path):
    model, made = calibrated(tmp_path)
    done = run_engine(model, made.scales, max_model_len=1024)
    assert (done.returncode, "not calibrated for a context of 1,024" in done.stdout) == (1, True)
