"""The decode kernel against its targets. It needs a GPU."""

from pathlib import Path
from statistics import geometric_mean

from bench.measure import at_least
from seatrial.scripts.ncu_sweep import ncu_sweep

LONG = 65536


def decode_kernel():
    """research/sweep.toml, at L of 64K and more: geomeans of the medians of one interleaved run."""
    swept = ncu_sweep(Path(__file__).parents[1] / "research" / "sweep.toml")
    print(swept.text())
    yield from swept.checks
    ours, fp8 = (
        [cell for at, cell in swept.timings.by_length(name).items() if at >= LONG] for name in ("candidate", "fp8")
    )
    over_fp8 = geometric_mean(a.ratio / b.ratio for a, b in zip(ours, fp8, strict=True))
    yield at_least(
        "e2m3.bandwidth",
        "Bandwidth",
        100 * geometric_mean(cell.of_copy for cell in ours),
        85,
        "{value:.0f}% of a copy's (target: at least {target:g})",
    )
    yield at_least(
        "e2m3.against_fp8", "Against fp8", over_fp8, 1.25, "{value:.2f} times as fast (target: at least {target:g})"
    )
    yield at_least(
        "e2m3.against_sdpa",
        "Against SDPA",
        geometric_mean(cell.ratio for cell in ours),
        2,
        "{value:.2f} times as fast (target: at least {target:g})",
    )


BENCHMARKS = [decode_kernel]
