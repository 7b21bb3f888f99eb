"""Whether the checks pass real models on vLLM's CPU build, every time. `vllm` must be on the PATH."""

from bench.acceptance import all_pass, built_in, roll_out_repeatedly


def sound_lanes():
    """20 rollouts of cpu-vllm: SmolLM2-135M, all-MiniLM-L6-v2 and the cross-encoder ms-marco-MiniLM-L6-v2. The lanes
    boot once, and each rollout runs every check again."""
    shape = built_in("cpu-vllm")
    for lane in shape["lanes"].values():
        lane["env"]["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # three lanes share the cores
    results = roll_out_repeatedly(shape, boots_each_time=False)
    yield all_pass("sound.vllm", "Rollouts of sound lanes on vLLM", results, ["embed.embed", "rerank.rerank"])


BENCHMARKS = [sound_lanes]
