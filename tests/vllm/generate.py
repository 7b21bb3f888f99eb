"""Run in vLLM's own Python: generate with these options, and write each request's tokens and log-probabilities.

python generate.py JOB.json OUT.json
"""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    engine, replies = LLM(**job["options"], disable_log_stats=False), []
    sampling = SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=0)
    for batch in job["batches"]:
        for reply in engine.generate([{"prompt_token_ids": prompt} for prompt in batch], sampling, use_tqdm=False):
            (written,) = reply.outputs
            logprobs = [step[token].logprob for token, step in zip(written.token_ids, written.logprobs, strict=True)]
            tokens = [*reply.prompt_token_ids, *written.token_ids]
            replies.append({"tokens": tokens, "logprobs": logprobs, "cached": reply.num_cached_tokens})
    drafted = sum(metric.value for metric in engine.get_metrics() if metric.name.endswith("num_draft_tokens"))
    Path(sys.argv[2]).write_text(json.dumps({"replies": replies, "drafted": drafted}))
