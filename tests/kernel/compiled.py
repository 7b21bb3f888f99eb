"""The chips that the kernels are compiled for, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

CHIPS = {87: 163, 90: 227, 110: 227, 121: 99}  # KiB of shared memory for one block, from the CUDA programming guide
FORMATS = ("bf16", "fp8", "e2m3", "e2m3-unrotated")
MOST_PER_BYTE = 0.15


def compiled(arch, format, *shapes):
    argv = [sys.executable, "-m", "tests.kernel.compile_for", str(arch), format, *shapes]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(argv, env=env, cwd=Path(__file__).parents[2]))
