"""Convert a Hugging Face checkpoint to GGUF for llama.cpp, and quantize it.

    python scripts/export_gguf.py --model FOLDER --out model.gguf --quantization q8_0

It converts what it has been checked on: Llama models with the SmolLM tokenizer, and BERT embedders. For any
other model, point the lane at a GGUF repository or file.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

from seatrial import command, embedded, runner
from seatrial.engines.llamacpp import QUANTIZATIONS
from seatrial.files import MIB, replacing
from seatrial.gguf_writer import write_gguf

UNQUANTIZED = "f16"


@dataclass
class Exported(command.Result):
    path: Path
    quantization: str
    size_mib: float

    def text(self) -> str:
        return f"{self.path}: {self.quantization}, {self.size_mib} MiB"


def export_gguf(model: Path, out: Path, quantization: str = UNQUANTIZED) -> Exported:
    quantization = quantization.lower()
    with replacing(out) as draft:
        if quantization == UNQUANTIZED:
            write_gguf(model, draft)
        else:
            _quantized(model, draft, quantization)
    return Exported(out, quantization, round(out.stat().st_size / MIB, 1))


def _quantized(model: Path, out: Path, quantization: str) -> None:
    quantizer, whole = embedded.program("llama-quantize"), out.with_suffix(f".{UNQUANTIZED}")
    try:
        write_gguf(model, whole)
        runner.run([quantizer, whole, out, quantization.upper()], timeout_s=None)
    finally:
        whole.unlink(missing_ok=True)


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--model", type=Path, required=True, help="A folder with config.json and safetensors.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--quantization", type=str.lower, choices=QUANTIZATIONS, default=UNQUANTIZED)
    args = parser.parse_args(argv)
    return command.run(lambda: export_gguf(args.model, args.out, args.quantization), args.json)


if __name__ == "__main__":
    sys.exit(main())
