"""Each chip gets each dim and both ways of finding a page. `bench/kernel_cost.py` compiles every variant."""

import pytest

from research.kernel.cache import BITS, HEAD_DIMS
from tests.kernel.compiled import CHIPS, MOST_PER_BYTE, compiled


@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize("arch", CHIPS)
def test_the_kernels_fit_each_chip_and_the_main_loop_is_cheap(arch, format):
    kernels = compiled(arch, format, "256:128", "128:16", "64:128" if arch in (87, 110) else "64:16")
    assert [each for each in kernels if each["fp8"] or each["spilled"] or each["shared"] > CHIPS[arch] * 1024] == []
    loops = {each["variant"]["DIM"]: each for each in kernels if each["name"] == "_attend"}
    assert set(loops) == set(HEAD_DIMS)
    assert [loop for loop in loops.values() if loop["wide_share"] < 1 or loop["buffers"] < 2] == []
    assert 0.02 < loops[256]["per_byte"] <= MOST_PER_BYTE


def test_a_variant_near_a_step_in_occupancy_does_not_spill_to_reach_it():
    assert [each for each in compiled(110, "fp8", "128:128") if each["spilled"]] == []
