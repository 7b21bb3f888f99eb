"""kv_calibrate on real models. It needs the `train` extra."""

import json
import os
import sys
import tempfile
from pathlib import Path

from bench.measure import at_most, cost_of
from seatrial.base import paths

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}


def memory_with_ten_times_the_text():
    """Peak memory of the whole command on SmolLM2-135M at a context of 512, with a text and with ten copies of it."""
    paragraphs, runs = paths.packaged("sample_text.txt").read_text().split("\n\n"), []
    with tempfile.TemporaryDirectory() as name:
        text, heldout = Path(name, "text.txt"), Path(name, "heldout.txt")
        heldout.write_text(paragraphs[-1])
        for copies in (1, 10):
            text.write_text("\n\n".join(paragraphs[:10] * copies))
            argv = ["--model", MODELS["135M"], "--text", text, "--heldout", heldout, "--context", 512, "--json"]
            command = [sys.executable, "-m", "seatrial.scripts.kv_calibrate", *argv, "--out", Path(name, "out")]
            runs.append(cost_of(command, os.environ | {"SEATRIAL_EVIDENCE": name}))
    tokens = json.loads(runs[1].stdout)["tokens"]
    yield at_most(
        "memory",
        "Peak memory with ten times the text",
        runs[1].peak_mib / runs[0].peak_mib,
        1.2,
        "{value:.2f} times as much (target: at most {target:g}), which is {mib:.0f} MiB",
        mib=runs[1].peak_mib,
        thousand_tokens=tokens / 1000,
    )


BENCHMARKS = [memory_with_ten_times_the_text]
