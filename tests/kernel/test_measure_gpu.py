"""The one command for a GPU, as far as it runs without one."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from research import measure_gpu
from seatrial.scripts.ncu_sweep import main
from seatrial.sweep import worker
from seatrial.sweep.plan import load_sweep
from tests.kernel.conftest import DEVICE

SMALL = {"query_heads": 2, "kv_heads": 1, "dim": 64, "page_size": 16, "device": DEVICE}


@pytest.fixture(autouse=True)
def as_a_script(monkeypatch):
    monkeypatch.syspath_prepend(measure_gpu.HERE)


def test_its_sweep_is_the_one_in_sweep_toml():
    written = load_sweep(measure_gpu.HERE / "sweep.toml").model_dump(exclude_defaults=True)
    assert written == measure_gpu.SWEEP


def test_its_check_against_float64_passes_the_kernels_and_not_one_that_loses_a_token(monkeypatch):
    def verdicts():
        return [check["verdict"] for check in measure_gpu.check_kernels(DEVICE, (1, 18), [(64, 16, 4)])]

    assert verdicts() == ["pass"] * 3
    sound = (module := sys.modules["kernel.attention"]).decode_attention
    monkeypatch.setattr(module, "decode_attention", lambda *given: sound(*given[:3], given[3].clamp(max=17)))
    assert verdicts() == ["fail"] * 3


@pytest.mark.skipif(DEVICE == "cuda", reason="it would measure")
@pytest.mark.parametrize(("interpret", "cause"), [("0", "needs a GPU"), ("1", "an interpreter's time")])
def test_it_measures_nothing_without_a_gpu(interpret, cause):
    env = os.environ | {"TRITON_INTERPRET": interpret}
    done = subprocess.run([sys.executable, measure_gpu.__file__], env=env, capture_output=True, text=True)
    assert (done.returncode, cause in done.stderr, Path("gpu.json").exists()) == (worker.REFUSED, True, False)


class ScriptedTimer(worker.Wall):
    """Times the 6-bit kernel at 1 us and every other call at 1.5, without running any."""

    def time_us(self, call):
        return 1.0 if getattr(call, "__qualname__", "").startswith("e2m3") else 1.5

    def copier(self):
        return None


def test_its_file_becomes_a_record_for_each_variant(monkeypatch, capsys):
    monkeypatch.setattr(worker, "refuse_interpreter", lambda: None)
    monkeypatch.setattr(worker, "WARM_UPS", 0)
    monkeypatch.setitem(worker.TIMERS, "cuda-events", ScriptedTimer)
    monkeypatch.setattr(runpy, "run_path", lambda _: vars(worker) | {"CudaEvents": ScriptedTimer})
    right = [{"name": f"float64.{format}", "verdict": "pass", "detail": ""} for format in ("bf16", "fp8", "e2m3")]
    monkeypatch.setattr(measure_gpu, "check_kernels", lambda *_: right)
    variants = {"batch8-tokens4": {"batch": 2, "query_tokens": 4}}
    monkeypatch.setattr(
        measure_gpu, "SWEEP", measure_gpu.SWEEP | {"lengths": [20], "params": SMALL, "variants": variants}
    )
    monkeypatch.setattr(measure_gpu, "LONG", 20)
    monkeypatch.setattr(sys, "argv", ["measure_gpu.py", "--repeats", "3"])
    assert measure_gpu.main() == 1
    capsys.readouterr()

    assert main(["--import", "gpu.json", "--json"]) == 1
    sweeps = json.loads(capsys.readouterr().out)["sweeps"]
    assert [Path(swept["record"]).stem.split("-sweep-")[1] for swept in sweeps] == ["sweep", "sweep.batch8-tokens4"]
    for swept in sweeps:
        failed = {check["name"]: check["detail"] for check in swept["checks"] if check["verdict"] != "pass"}
        assert failed.keys() == {"target.bandwidth", "target.against_sdpa"}
        assert failed["target.against_sdpa"].startswith("1.50 times as fast")
        assert (swept["geomean"]["candidate"], "flashinfer" in swept["skipped"]) == (1.5, DEVICE == "cpu")

    results = json.loads(Path("gpu.json").read_text())
    results["runs"][1]["found"]["samples"].pop()
    Path("gpu.json").write_text(json.dumps(results))
    assert main(["--import", "gpu.json"]) == 2
    assert "not those that its sweep asks for" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("times", "wrong", "not_passed"),
    [
        ((1, 1, 1), "", {}),
        ((0.1, 1, 9), "", {"steady": "inconclusive"}),
        ((1, 1, 1), "bf16", {"results": "fail"}),
        ((1, 1, 1), "fp8", {"results": "fail", "target.against_fp8": "inconclusive"}),
    ],
)
def test_met_targets_do_not_hide_noise_or_a_wrong_result(times, wrong, not_passed):
    slower, length = {"candidate": 1, "reference": 3, "fp8": 2, "bf16": 3}, measure_gpu.LONG
    cells = [{"L": length, "kernel": name, "bytes": 900, "error": float(name == wrong)} for name in slower]
    samples = [(length, name, time * factor) for name, factor in slower.items() for time in times]
    checks = measure_gpu.judge_variant({"cells": cells, "samples": samples, "skipped": {}, "copy_gb_s": 1}, 0.02)
    assert {check["name"]: check["verdict"] for check in checks if check["verdict"] != "pass"} == not_passed
