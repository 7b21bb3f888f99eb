"""Compile what the kernel's own code would launch, for a chip that need not be here, and read the machine code.

python -m tests.kernel.compile_for 87 e2m3 [DIM:PAGE_SIZE ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from research.kernel.attention import decode_attention
from research.kernel.cache import HEAD_DIMS, PAGE_SIZES, Cache

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?(.*?);", re.MULTILINE)
GLOBAL_LOAD = re.compile(r"LDGSTS|LDG\b")


def dump(kernel, flag):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tools = {"PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
        return subprocess.check_output([tool, flag, file.name], text=True, env=tools)


def main_loop(sass):
    """Return the longest stretch that a branch jumps back over, and that multiplies matrices."""
    code = [(int(address, 16), text) for address, text in INSTRUCTION.findall(sass)]
    jumps = [(int(to[1], 16), at) for at, text in code if (to := re.match(r"BRA\b.*0x([0-9a-f]+)", text))]
    loops = [[text for at, text in code if start <= at <= end] for start, end in jumps if start < end]
    return max((loop for loop in loops if "MMA" in " ".join(loop) and "EXIT" not in " ".join(loop)), key=len)


def loop_cost(kernel, options):
    loop, tile_bytes = main_loop(dump(kernel, "-sass")), 2 * options["TILE"] * options["DIM"] * options["BITS"] // 8
    wide_loads = sum(bool(GLOBAL_LOAD.match(text)) and ".128" in text.split()[0] for text in loop)
    buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x(?:i16|bf16)", kernel.asm["ttgir"])
    return {
        "per_byte": len(loop) * options["num_warps"] / tile_bytes,
        "wide_share": wide_loads * 16 * 32 * options["num_warps"] / tile_bytes,  # of the tile, in 16-byte loads
        "buffers": min(map(int, buffers), default=0),
    }


def describe(kernel, options):
    usage = dump(kernel, "-res-usage")
    return {
        "name": kernel.name,
        "variant": {key: value for key, value in options.items() if key.isupper()},
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "fp8": bool(re.search(r"\.e4m3|\.e5m2", kernel.asm["ptx"])),
        **(loop_cost(kernel, options) if kernel.name == "_attend" else {}),
    }


def main(arch, format, *shapes):
    target, found, launch = GPUTarget("cuda", int(arch), 32), {}, triton.JITFunction.run
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=id)
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        if kernel.hash not in found:
            found[kernel.hash] = describe(kernel, options)

    triton.JITFunction.run = compile_only
    every_shape = [(dim, page_size) for dim in HEAD_DIMS for page_size in PAGE_SIZES]
    for dim, page_size in [map(int, shape.split(":")) for shape in shapes] or every_shape:
        grids = dict.fromkeys(["scale", "centre", "balance"], [[1.0] * dim] * 4)
        layer = {side: {"rotated": grids} for side in "kv"} if format == "e2m3" else None
        cache = Cache.empty(format.removesuffix("-unrotated"), 1, page_size, 4, dim, "cpu", layer)
        new = torch.zeros(1, 4, dim, dtype=torch.bfloat16)
        cache.append(new, new, torch.zeros(1))
        for group, tokens in [(1, 1), (6, 1), (6, 4), (64, 3)]:
            q = torch.zeros(1, tokens, 4 * group, dim, dtype=torch.bfloat16)
            decode_attention(q, cache, torch.zeros(1, 1), torch.ones(1))
    print(json.dumps(list(found.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
