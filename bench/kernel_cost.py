"""What the compiled decode kernel costs, counted in its machine code. This is no timing, and it needs no GPU."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

from bench.measure import at_most
from tests.kernel.compiled import CHIPS, FORMATS, MOST_PER_BYTE, compiled


def main_loop():
    """A static count, and no timing: the instructions of the compiled main loop, times its warps, over the bytes of
    cache that one turn reads. It is for dim 256 and up to 16 query rows for each KV head, such as 6 heads with one
    query token, and is the most over all page sizes."""
    with ThreadPoolExecutor(2) as pool:
        asked = list(product(CHIPS, FORMATS))
        kernels = dict(zip(asked, pool.map(lambda key: compiled(*key), asked), strict=True))
    loops = {
        key: [k for k in found if "per_byte" in k and k["variant"]["DIM"] == 256] for key, found in kernels.items()
    }
    for format in ("e2m3", "fp8"):
        own = [loop for arch in CHIPS for loop in loops[arch, format]]
        yield at_most(
            f"instructions.{format}",
            f"Warp instructions for each byte of {format}",
            max(loop["per_byte"] for loop in own),
            MOST_PER_BYTE,
            "{value:.3f} on the worst of four chips (target: at most {target:g}), with {wide:.0%} of the bytes in"
            " 16-byte loads and {buffers} buffers",
            wide=min(loop["wide_share"] for loop in own),
            buffers=min(loop["buffers"] for loop in own),
        )
    every = [kernel for found in kernels.values() for kernel in found]
    yield at_most(
        "spills",
        "Variants that spill registers",
        sum(bool(kernel["spilled"]) for kernel in every),
        0,
        "{value} of {count}: every kernel, chip, format, dim and page size",
        count=len(every),
    )


BENCHMARKS = [main_loop]
