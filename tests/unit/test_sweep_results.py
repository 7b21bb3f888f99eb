"""Importing the file of measure_gpu.py: only a finished and whole one can pass."""

import json
from pathlib import Path

import pytest

from research.measure_gpu import SWEEP
from seatrial.base.errors import BadInput
from seatrial.scripts.ncu_sweep import import_results, main
from seatrial.sweep.results import REQUIRED_CHECKS

KERNELS = ("reference", "candidate", "fp8", "bf16")


def results():
    passed = [{"name": name, "verdict": "pass", "detail": ""} for name in REQUIRED_CHECKS]
    found = {"copy_gb_s": 1, "skipped": {"flashinfer": "not installed"}, "versions": {"device": "a GPU"}}
    found["cells"] = [{"L": length, "kernel": name, "bytes": 1, "error": 0} for length in (1, 2) for name in KERNELS]
    found["samples"] = [[cell["L"], cell["kernel"], 1] for cell in found["cells"]] * 3
    return {
        "format": "seatrial.sweep_results",
        "version": 1,
        "name": "sweep",
        "measured_at": "2026-01-01T00:00:00Z",
        "source_hash": "0",
        "sweep": SWEEP | {"lengths": [1, 2], "repeats": 3},
        "checks": passed[:3],
        "runs": [{"variant": name, "found": found, "checks": passed[3:]} for name in ("", *SWEEP["variants"])],
    }


def imported(data):
    Path("gpu.json").write_text(json.dumps(data))
    return import_results(Path("gpu.json"))


def test_a_run_that_stopped_after_its_easiest_variant_is_inconclusive():
    data = results()
    assert imported(data).verdict == "pass"
    assert main(["--import", "gpu.json", "--variant", "batch8"]) == 2
    del data["runs"][1:]
    (swept,) = imported(data).sweeps
    assert (swept.verdict, swept.checks[-1].detail.endswith("batch8, tokens4, batch8-tokens4")) == (
        "inconclusive",
        True,
    )


def without_fp8s_long_length(data):
    found = data["runs"][0]["found"]
    found["cells"] = [cell for cell in found["cells"] if (cell["L"], cell["kernel"]) != (2, "fp8")]
    found["samples"] = [sample for sample in found["samples"] if sample[:2] != [2, "fp8"]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data["runs"].clear(), "stopped before any timing"),
        (lambda data: data["checks"].clear(), "lacks the check float64.bf16"),
        (lambda data: data["runs"][2]["checks"].pop(), "lacks the check target.against_sdpa"),
        (without_fp8s_long_length, "not those that its sweep asks for"),
    ],
)
def test_a_file_with_a_part_missing_is_refused(damage, cause):
    damage(data := results())
    with pytest.raises(BadInput, match=cause):
        imported(data)
