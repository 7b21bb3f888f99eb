"""What the benchmarks share."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from seatrial.base.verdict import Check, passes_if


def at_most(name, label, value, target, sentence, **figures):
    """Judge a figure. `sentence` is a format string over `value`, `target` and `figures`."""
    return _against(name, label, value <= target, sentence, value=value, target=target, **figures)


def at_least(name, label, value, target, sentence, **figures):
    return _against(name, label, value >= target, sentence, value=value, target=target, **figures)


def _against(name, label, is_met, sentence, **figures):
    return Check(name, passes_if(is_met), sentence.format(**figures), figures | {"label": label})


def wall_s(argv, **options):
    began = time.perf_counter()
    subprocess.run(argv, check=True, capture_output=True, **options)
    return time.perf_counter() - began


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@dataclass
class Cost:
    cpu_s: float
    peak_mib: float
    stdout: str


def cost_of(argv, env=None):
    """The whole process tree, start-up included. A small launcher measures: a child inherits its parent's peak."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); used = resource.getrusage(-1);"
        "print('\\n', used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
    )
    done = subprocess.run([sys.executable, "-c", launcher, *map(str, argv)], env=env, capture_output=True, text=True)
    stdout, _, last = done.stdout.rstrip().rpartition("\n")
    return Cost(*map(float, last.split()), stdout)
