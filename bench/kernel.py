"""The decode kernel against its targets. It needs a GPU."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from seatrial.base.errors import CouldNotRun
from seatrial.scripts.ncu_sweep import import_results
from seatrial.sweep.results import read_results


def decode_kernel():
    """research/measure_gpu.py, at L of 64K and more: geomeans of the medians of one interleaved run."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "gpu.json")
        subprocess.run([sys.executable, Path(__file__).parents[1] / "research" / "measure_gpu.py", "--out", out])
        if not out.exists():
            raise CouldNotRun("Nothing was measured.")
        runs, imported = read_results(out).runs, import_results(out)
    print(imported.text())
    for run, swept in zip(runs, imported.sweeps, strict=True):
        yield from (replace(check, name=f"{run.variant or 'plain'}.{check.name}") for check in swept.checks)


BENCHMARKS = [decode_kernel]
