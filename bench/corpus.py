"""export_leg_corpus on a large corpus."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from bench.measure import at_most, cost_of
from seatrial.base import paths


def exporting_100000_packs():
    """The whole command on 100,000 packs of 2 KB in JSON Lines, each with an e-mail address, a home path and a key to
    redact. Its growth is the CPU time of 100,000 over that of 25,000, which is 4 if it is linear."""
    words, chance, runs = paths.packaged("sample_text.txt").read_text().split(), random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        for count in (25_000, 100_000):
            with Path(folder, "packs.jsonl").open("w") as file:
                for number in range(count):
                    text = f"ann@example.org /home/ann/x api_key=abc{number} {' '.join(chance.choices(words, k=450))}"
                    pack = {"source_concept": f"c{number}", "crs": 0.9, "scrubbed_provlog": text[:2048]}
                    file.write(json.dumps(pack) + "\n")
            began, script = time.perf_counter(), "seatrial.scripts.export_leg_corpus"
            runs.append(cost_of([sys.executable, "-m", script, file.name, "--out", f"{folder}/out", "--json"]))
            seconds = time.perf_counter() - began
            assert json.loads(runs[-1].stdout)["exported"] >= count
    yield at_most("export.time", "Exporting 100,000 packs", seconds, 30, "{value:.0f} s (target: at most {target:g})")
    yield at_most(
        "export.memory", "Its peak memory", runs[1].peak_mib, 300, "{value:.0f} MiB (target: at most {target:g})"
    )
    yield at_most(
        "export.growth",
        "Its growth",
        runs[1].cpu_s / runs[0].cpu_s,
        5,
        "{value:.1f} times the CPU time of 25,000 (target: at most {target:g})",
    )


BENCHMARKS = [exporting_100000_packs]
