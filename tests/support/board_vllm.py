"""`vllm` on the stand-in board: the scripted engine, behind the refusals that real vLLM makes as it starts.

Its first argument is the board's folder.
"""

import json
import os
import runpy
import sys
from pathlib import Path

TOTAL_GIB, HOST_GIB = 61.34, 5.8
SMALL_LANE_GIB = 5
board, _, model = Path(sys.argv.pop(1)), sys.argv.pop(1), sys.argv[1]

if sys.argv[-1].startswith("--help"):
    sys.exit(print((Path(__file__).parents[1] / "data" / "vllm-flags.txt").read_text()))


def flag(name):
    return float(sys.argv[sys.argv.index(name) + 1])


(config,) = Path(os.environ["HF_HUB_CACHE"], f"models--{model.replace('/', '--')}").glob("snapshots/*/config.json")
window = json.loads(config.read_text())["max_position_embeddings"]
if flag("--max-model-len") > window:
    problem = f"User-specified max_model_len is greater than the derived max_model_len ({window})."
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        sys.exit(f"ValueError: {problem}")
    print(f"WARNING 12-27 10:00:00 [model.py:1] {problem}", flush=True)

share = flag("--gpu-memory-utilization") * TOTAL_GIB
free = TOTAL_GIB - HOST_GIB - sum(float(file.read_text()) for file in (board / "held").iterdir())
if free < share:
    sys.exit(f"ValueError: Free memory on device ({free:.2f} GiB) on startup is less than desired ({share:.2f} GiB)")
(board / "held" / str(os.getpid())).write_text(str(max(share, SMALL_LANE_GIB)))

os.environ["FAKE"] = json.dumps({"token_s": 0.001 if "W4A16" in model else 0.003})
runpy.run_path(str(Path(__file__).with_name("fake_engine.py")), run_name="__main__")
