import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from research.kernel.cache import BITS, HEAD_DIMS

SHARED_KIB = {87: 163, 90: 227, 110: 227, 121: 99}  # the most for one block, from the CUDA programming guide


@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize("arch", SHARED_KIB)
def test_each_variant_compiles_to_matrix_instructions_within_the_chips_shared_memory(arch, format):
    argv = [sys.executable, "-m", "tests.kernel.compile_for", str(arch), format]
    printed = subprocess.check_output(argv, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=Path(__file__).parents[2])
    kernels = json.loads(printed)
    attending = [each for each in kernels if each["name"] == "_attend"]
    assert {each["variant"]["DIM"] for each in attending} == set(HEAD_DIMS)
    assert [each for each in attending if not each["matrix"]] == []
    assert [each for each in kernels if each["fp8"] or not each["binary"]] == []
    assert [each for each in kernels if each["shared"] > SHARED_KIB[arch] * 1024] == []
