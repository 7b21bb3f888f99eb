"""Time kernels in turn at each length, and print each sample as JSON. The first kernel is the reference.

    python worker.py --timer cuda-events --lengths 4096,65536 sdpa=research/cases.py:sdpa ours=research/cases.py:e2m3

This file stands alone, so that it runs in any Python that the kernels do. Its GPU timers need torch.
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib.util
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

Call = Callable[[], Any]

REFUSED = 75  # the exit code when nothing could be measured, through no fault of a kernel
WARM_UPS = 3
COPY_BYTES = 2**28  # far larger than any cache
HEAD_START_CYCLES = 2_000_000  # about a millisecond


class Wall:
    def device(self) -> str:
        return "cpu"

    def copier(self) -> Call:
        source, target = bytearray(b"1") * COPY_BYTES, memoryview(bytearray(COPY_BYTES))
        return functools.partial(target.__setitem__, slice(None), source)

    def time_us(self, call: Call) -> float:
        began = time.perf_counter_ns()
        call()
        elapsed = time.perf_counter_ns() - began
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            _refuse("The wall clock would time a GPU kernel's launch, not its work. Use cuda-events or ncu.")
        return elapsed / 1000

    def sample(self, call: Call) -> float | None:
        return self.time_us(call)


class CudaEvents(Wall):
    def __init__(self) -> None:
        if importlib.util.find_spec("torch") is None:
            _refuse("This timer needs torch. Use a Python that has it: in a sweep file, that is the key `python`.")
        import torch

        if not torch.cuda.is_available():
            _refuse(f"This timer needs a GPU, and torch {torch.__version__} finds none. Nothing was measured.")
        self.cuda, self.filler = torch.cuda, torch.zeros(COPY_BYTES // 4, device="cuda")

    def device(self) -> str:
        return str(self.cuda.get_device_name())

    def copier(self) -> Call:
        return functools.partial(self.filler.clone().copy_, self.filler)

    def time_us(self, call: Call) -> float:
        start, end = (self.cuda.Event(enable_timing=True) for _ in range(2))
        self.filler.sum()  # empties the L2 cache. Writing would leave lines for the kernel to write back
        self.cuda._sleep(HEAD_START_CYCLES)  # Python queues the launches meanwhile, so its own time is not counted
        start.record()
        call()
        end.record()
        self.cuda.synchronize()
        return float(start.elapsed_time(end) * 1000)


class Ncu(CudaEvents):
    def sample(self, call: Call) -> None:
        """Run the call under the profiler, which has its time. A spin kernel marks where its launches begin."""
        self.cuda.profiler.start()
        self.cuda._sleep(1)
        call()
        self.cuda.synchronize()
        self.cuda.profiler.stop()


TIMERS = {"wall": Wall, "cuda-events": CudaEvents, "ncu": Ncu}


def load(kernel: str) -> Any:
    """Load `FILE:FUNCTION`. The file may import what lies beside it."""
    file, _, name = kernel.rpartition(":")
    return getattr(_module(Path(file).resolve()), name)


def relative_error(result: Any, reference: Any) -> float | None:
    """Return the relative error, or None if either result is empty or not finite, or their sizes differ."""
    ours, theirs = _flat(result), _flat(reference)
    if not ours or len(ours) != len(theirs):
        return None
    error = math.dist(ours, theirs) / (math.hypot(*theirs) or 1)
    return error if math.isfinite(error) else None


def measure(args: argparse.Namespace) -> dict[str, Any]:
    refuse_interpreter()
    timer, kernels = TIMERS[args.timer](), dict(kernel.split("=", 1) for kernel in args.kernels)
    copy = timer.copier()
    copy_us = min(timer.time_us(copy) for _ in range(10))
    del copy
    found: dict[str, Any] = {"copy_gb_s": 2 * COPY_BYTES / copy_us / 1000, "skipped": {}, "cells": [], "samples": []}
    for length in args.lengths:
        calls, sizes = _prepare(kernels, length, args, found["skipped"])
        before = _errors(calls) if args.compare else {}
        names = list(calls)
        gc.collect()
        for repeat in range(args.repeats):  # each takes each place in the order, so that drift favours none
            for name in names[repeat % len(names) :] + names[: repeat % len(names)]:
                found["samples"].append([length, name, timer.sample(calls[name])])
        after = _errors(calls) if args.compare else {}  # a kernel may go wrong only once it has run for a while
        for name, size in sizes.items():
            errors = [error for error in (before.get(name), after.get(name)) if error is not None]
            error = max(errors) if len(errors) == 2 else None
            found["cells"].append({"L": length, "kernel": name, "bytes": size and int(size), "error": error})
        calls.clear()
    refuse_interpreter()  # a kernel's own file may have set it
    loaded = [name for name in ("torch", "triton", "flashinfer", "numpy") if name in sys.modules]
    return found | {
        "versions": {"device": timer.device()} | {name: str(sys.modules[name].__version__) for name in loaded}
    }


def _prepare(
    kernels: dict[str, str], length: int, args: argparse.Namespace, skipped: dict[str, str]
) -> tuple[dict[str, Call], dict[str, Any]]:
    calls, sizes = {}, {}
    for name, kernel in kernels.items():
        try:
            made = load(kernel)(length, **args.params)
            call, size = made if isinstance(made, tuple) else (made, None)
            for _ in range(WARM_UPS):
                call()
        except Exception as error:
            if name not in args.optional:
                raise
            skipped[name] = f"at L={length}: {type(error).__name__}: {error}"[:300]
            continue
        calls[name], sizes[name] = call, size
    return calls, sizes


def _errors(calls: dict[str, Call]) -> dict[str, float | None]:
    results = {name: _flat(call()) for name, call in calls.items()}
    reference = next(iter(results.values()))
    return {name: relative_error(result, reference) for name, result in results.items()}


def refuse_interpreter() -> None:
    if os.environ.get("TRITON_INTERPRET", "0").lower() not in ("", "0", "false", "off"):
        _refuse("TRITON_INTERPRET is set, and an interpreter's time is not a kernel's. Unset it.")


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(REFUSED)


@functools.cache
def _module(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(f"swept_{len(sys.modules)}", path)
    if spec is None or spec.loader is None:
        _refuse(f"{path} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _flat(value: Any) -> list[float]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [number for inner in value for number in _flat(inner)]
    return [] if value is None else [float(value)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="+", metavar="NAME=FILE:FUNCTION")
    parser.add_argument("--timer", choices=TIMERS, required=True)
    parser.add_argument("--lengths", type=lambda text: [int(length) for length in text.split(",")], required=True)
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--params", type=json.loads, default={}, help="JSON: more arguments for each function.")
    parser.add_argument("--optional", action="append", default=[], help="Skip this kernel if it cannot run.")
    parser.add_argument("--compare", action="store_true", help="Compare each result with the reference's.")
    parser.add_argument("--out", type=Path, help="Default: stdout.")
    args = parser.parse_args()
    (args.out.write_text if args.out else print)(json.dumps(measure(args)))


if __name__ == "__main__":
    del sys.path[0]  # or the files beside this one would hide the kernels' own
    main()
