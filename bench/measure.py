"""What the benchmarks share."""

import re
import subprocess
import time
from pathlib import Path

from seatrial.verdict import Check, passes_if


def at_most(name, value, target, unit, **figures):
    detail = f"{value:.3g} {unit} (target: at most {target:g})"
    detail += "".join(f", {key} {figure:.4g}" for key, figure in figures.items())
    return Check(name, passes_if(value <= target), detail, {"value": value, "target": target, **figures})


def wall_s(argv, **options):
    began = time.perf_counter()
    subprocess.run(argv, check=True, capture_output=True, **options)
    return time.perf_counter() - began


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
