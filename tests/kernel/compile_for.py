"""Compile what the kernel's own code would launch, for a chip that need not be here.

python -m tests.kernel.compile_for 87 e2m3
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from research.kernel.attention import decode_attention
from research.kernel.cache import HEAD_DIMS, Cache


def main(arch, format):
    target, found, launch = GPUTarget("cuda", int(arch), 32), {}, triton.JITFunction.run
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=id)
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        found[kernel.hash] = {
            "name": kernel.name,
            "variant": {key: value for key, value in options.items() if key.isupper()},
            "shared": kernel.metadata.shared,
            "matrix": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"])),
            "fp8": bool(re.search(r"\.e4m3|\.e5m2", kernel.asm["ptx"])),
            "binary": len(kernel.asm["cubin"]),
        }

    triton.JITFunction.run = compile_only
    for dim in HEAD_DIMS:
        cache, new = Cache.empty(format, 1, 16, 1, dim, "cpu"), torch.zeros(1, 1, dim, dtype=torch.bfloat16)
        cache.append(new, new, torch.zeros(1))
        for group, tokens in [(1, 1), (6, 1), (6, 4), (16, 4), (64, 3)]:
            q = torch.zeros(1, tokens, group, dim, dtype=torch.bfloat16)
            decode_attention(q, cache, torch.zeros(1, 1), torch.ones(1))
    print(json.dumps(list(found.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
