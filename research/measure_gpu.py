"""Check the decode kernel against float64 on this GPU, and time it against its targets.

    python research/measure_gpu.py --out gpu.json
    python -m seatrial.scripts.ncu_sweep --import gpu.json    # anywhere, to record it as evidence

It needs this clone, torch and Triton 3.6 or newer, and neither Seatrial's own dependencies nor a network.
It exits 0 if every check passes and every target is met, 1 if one fails, 3 if one could not be judged, and 75 if there
is no GPU to measure.
"""

from __future__ import annotations

import argparse
import datetime
import hashlib
import itertools
import json
import runpy
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WORKER = HERE.parent / "lib" / "seatrial" / "sweep" / "worker.py"
# As in sweep.toml, which Python 3.10 cannot read by itself. A test keeps the two alike.
SWEEP: dict[str, Any] = {
    "timer": "cuda-events",
    "lengths": [128, 4096, 8192, 16384, 32768, 65536, 131072, 262144],
    "candidate": "cases.py:e2m3",
    "reference": "cases.py:sdpa",
    "others": {"fp8": "cases.py:fp8", "bf16": "cases.py:bf16", "flashinfer": "cases.py:flashinfer_fp8"},
    "tolerance": 0.02,
    "params": {"query_tokens": 1},
    "variants": {
        "batch8": {"batch": 8},
        "tokens4": {"query_tokens": 4},
        "batch8-tokens4": {"batch": 8, "query_tokens": 4},
    },
}
LONG = 65536  # the targets are for this L and more
TARGETS = {"bandwidth": 0.85, "against_fp8": 1.25, "against_sdpa": 2.0}
CHECKED_LENGTHS = (1, 127, 129, 1000, 20_000)
MOST_ERROR = 0.01  # of one head's result. That is returned in bf16, which alone costs up to 0.004
MAX_SPREAD = 1.0  # as in ncu_sweep: the interquartile range over the median

Check = dict[str, str]


def _check(name: str, verdict: str, detail: str) -> Check:
    return {"name": name, "verdict": verdict, "detail": detail}


def check_kernels(device: str, lengths: tuple[int, ...], shapes: list[tuple[int, int, int]]) -> Iterator[Check]:
    """Append to a ragged batch and attend to it, in each format, for each dim, page size and number of query tokens."""
    for format in ("bf16", "fp8", "e2m3"):
        errors = {shape: _worst_error(format, device, lengths, *shape) for shape in shapes}
        (dim, page_size, tokens), error = max(errors.items(), key=lambda item: item[1])
        where = f"dim {dim}, pages of {page_size}, query tokens {tokens}"
        detail = f"the worst head of {len(shapes)} shapes is {error:.2%} from float64 ({where})"
        yield _check(f"float64.{format}", "pass" if error <= MOST_ERROR else "fail", detail)


def _worst_error(format: str, device: str, lengths: tuple[int, ...], dim: int, page_size: int, tokens: int) -> float:
    import float64
    import torch
    from kernel.attention import decode_attention
    from kernel.cache import Cache

    torch.manual_seed(0)
    heads, group, width = 2, 6, -(-max(lengths) // page_size)

    def side() -> dict[str, Any]:
        scale, balance = 0.5 + torch.rand(2, heads, dim)
        centre = torch.randn(heads, dim) / 10
        rotated = {"scale": scale.tolist(), "centre": centre.tolist(), "balance": balance.tolist()}
        return {"amax": [[7.0]], "rotated": rotated}

    cache = Cache.empty(format, len(lengths) * width, page_size, heads, dim, device, {"k": side(), "v": side()})
    for pages in (cache.k, cache.v):
        pages.data.view(torch.uint8).fill_(255)  # so that reading an unused slot shows
    table = torch.randperm(len(lengths) * width, device=device).view(len(lengths), width)
    q, expected = torch.randn(len(lengths), tokens, heads * group, dim, device=device).bfloat16(), []
    for query, own_pages, length in zip(q, table, lengths, strict=True):
        new, at = torch.randn(2, length, heads, dim, device=device).bfloat16(), torch.arange(length, device=device)
        cache.append(*new, own_pages[at // page_size] * page_size + at % page_size)
        k, v = (
            float64.round_trip(format, values, pages.scale, pages.centre, pages.balance)
            for values, pages in zip(new, (cache.k, cache.v), strict=True)
        )
        expected.append(float64.attention(query, k, v))
    given, wanted = decode_attention(q, cache, table, torch.tensor(lengths, device=device)), torch.stack(expected)
    errors = (given.double() - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(1e9).max())


def time_variant(worker: dict[str, Any], sweep: dict[str, Any], params: dict[str, Any], repeats: int) -> dict[str, Any]:
    kernels = {"reference": sweep["reference"], "candidate": sweep["candidate"], **sweep["others"]}
    options = argparse.Namespace(
        kernels=[f"{name}={HERE / kernel}" for name, kernel in kernels.items()],
        timer=sweep["timer"],
        lengths=sweep["lengths"],
        repeats=repeats,
        params=sweep["params"] | params,
        optional=list(sweep["others"]),
        compare=True,
    )
    found: dict[str, Any] = worker["measure"](options)
    return found


def judge_variant(found: dict[str, Any], tolerance: float) -> Iterator[Check]:
    """Judge one interleaved run. A target is for the geomean of the medians, over the long lengths."""
    cells, samples = {(cell["L"], cell["kernel"]): cell for cell in found["cells"]}, defaultdict(list)
    for length, kernel, time_us in found["samples"]:
        samples[length, kernel].append(time_us)
    quartiles = {key: statistics.quantiles(times, method="inclusive") for key, times in samples.items()}
    lengths = sorted({length for length, _ in cells if length >= LONG})

    spread = statistics.median((high - low) / median for low, median, high in quartiles.values())
    yield _check("steady", "pass" if spread <= MAX_SPREAD else "inconclusive", f"the typical spread is {spread:.1%}")
    wrong = {name for (_, name), cell in cells.items() if cell["error"] is None or cell["error"] > tolerance}
    detail = f"{', '.join(sorted(wrong)) or 'none'} is more than {tolerance:g} from the reference's"
    yield _check("results", "fail" if wrong else "pass", detail)

    def median_us(length: int, kernel: str) -> float:
        return float(quartiles[length, kernel][1])

    def figure(target: str, length: int) -> float:
        ours = median_us(length, "candidate")
        if target == "bandwidth":
            return float(cells[length, "candidate"]["bytes"] / ours / 1000 / found["copy_gb_s"])
        return median_us(length, "fp8" if target == "against_fp8" else "reference") / ours

    for target, least in TARGETS.items():
        timed = {"candidate", "fp8"} if target == "against_fp8" else {"candidate"}
        if unusable := sorted(timed & {*wrong, *found["skipped"]}):
            yield _check(f"target.{target}", "inconclusive", f"not judged, since {unusable[0]} gave no right result")
            continue
        value = statistics.geometric_mean(figure(target, length) for length in lengths)
        shown = "{:.0%} of a copy's" if target == "bandwidth" else "{:.2f} times as fast"
        detail = f"{shown.format(value)} (target: {shown.format(least)})"
        yield _check(f"target.{target}", "pass" if value >= least else "fail", detail)


def _reported(checks: Iterator[Check]) -> list[Check]:
    kept = []
    for check in checks:
        print(f"  {check['verdict'].upper()}  {check['name']}: {check['detail']}", flush=True)
        kept.append(check)
    return kept


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="Default: %(default)s.")
    parser.add_argument("--repeats", type=int, default=30, choices=range(3, 10_001), metavar="N", help="Default: 30.")
    args = parser.parse_args()
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out: {args.out} cannot be written. Name a file in a folder that exists.")
    worker = runpy.run_path(str(WORKER))
    worker["refuse_interpreter"]()
    print(f"Checking on {worker['CudaEvents']().device()}. Compiling takes a few minutes.", flush=True)
    shapes = list(itertools.product((64, 128, 256), (16, 128), (1, 4)))
    sources = b"".join(path.read_bytes() for path in sorted((HERE / "kernel").glob("*.py")))
    results: dict[str, Any] = {
        "format": "seatrial.sweep_results",
        "version": 1,
        "name": "sweep",
        "measured_at": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "source_hash": hashlib.sha256(sources).hexdigest()[:12],
        "sweep": SWEEP | {"repeats": args.repeats},
        "checks": _reported(check_kernels("cuda", CHECKED_LENGTHS, shapes)),
        "runs": [],
    }
    args.out.write_text(json.dumps(results))  # and after each variant, so that a later failure loses nothing
    for variant, params in {"": {}, **SWEEP["variants"]}.items():
        print(f"Timing {SWEEP['params'] | params}", flush=True)
        found = time_variant(worker, SWEEP, params, args.repeats)
        checks = _reported(judge_variant(found, SWEEP["tolerance"]))
        results["runs"].append({"variant": variant, "found": found, "checks": checks})
        args.out.write_text(json.dumps(results))
    print(f"Wrote {args.out}. `python -m seatrial.scripts.ncu_sweep --import {args.out}` shows and records it all.")
    verdicts = {check["verdict"] for part in (results, *results["runs"]) for check in part["checks"]}
    return 1 if "fail" in verdicts else 3 if "inconclusive" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
