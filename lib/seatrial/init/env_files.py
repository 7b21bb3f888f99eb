"""Files of NAME=value lines, read as Compose reads them."""

import io
import re
from collections import ChainMap
from dataclasses import replace
from pathlib import Path

from dotenv.parser import parse_stream

from seatrial.base.files import read_text
from seatrial.init.variables import Variables

# Such a file is often shared with other services, and holds their secrets. Only these are a lane's.
OF_AN_ENGINE = re.compile(
    r"(VLLM|LLAMA|GGML|CUDA|NVIDIA|NCCL|GLOO|PYTORCH|TORCH\w*|TRITON|FLASHINFER|OMP|MKL|HF|HUGGING_?FACE|TOKENIZERS"
    r"|TRANSFORMERS|TIKTOKEN|SAFETENSORS|LD)_\w+"
)


def read_env_file(path: Path, variables: Variables) -> dict[str, str]:
    """Return the file's variables. A value may use `variables` and earlier lines, unless it is in single quotes."""
    values: dict[str, str] = {}
    known = replace(variables, outer=ChainMap(dict(variables.outer), values), taken=set())
    for line in parse_stream(io.StringIO(read_text(path, 1), newline=None)):
        if line.key and line.value is not None:
            is_literal = line.original.string.partition("=")[2].lstrip().startswith("'")
            values[line.key] = line.value if is_literal else known.expand(line.value)
    return values
