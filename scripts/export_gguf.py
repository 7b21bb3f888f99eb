"""Convert a Hugging Face checkpoint to GGUF for llama.cpp, and quantize it.

    python scripts/export_gguf.py --model FOLDER --out model.gguf --quantization q8_0
    python scripts/export_gguf.py --model FOLDER_OR_GGUF --adapter FOLDER --out adapter.gguf

It converts what it has been checked on: Llama models with the SmolLM tokenizer, and BERT embedders. For any
other model, point the lane at a GGUF repository or file.
"""

from dataclasses import dataclass
from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.base.files import MIB
from seatrial.cli import command
from seatrial.engines.llamacpp import QUANTIZATIONS
from seatrial.engines.llamacpp_models import UNQUANTIZED, adapter_to_gguf, checkpoint_to_gguf
from seatrial.models.checkpoint import Checkpoint


@dataclass
class ExportedModel(command.Result):
    path: Path
    quantization: str
    size_mib: float

    def text(self) -> str:
        return f"{self.path}: {self.quantization}, {self.size_mib} MiB"


def export_gguf(model: Path, out: Path, quantization: str = UNQUANTIZED) -> ExportedModel:
    checkpoint_to_gguf(model, out, quantization)
    return ExportedModel(out, quantization.lower(), round(out.stat().st_size / MIB, 1))


def export_adapter(adapter: Path, model: Path, out: Path) -> ExportedModel:
    adapter_to_gguf(adapter, model, out)
    return ExportedModel(out, "f32", round(out.stat().st_size / MIB, 1))


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--model", "--base", required=True, help="A Hugging Face repository, or a folder.")
    parser.add_argument("--adapter", type=Path, metavar="DIR", help="Write this LoRA adapter of the model instead.")
    parser.add_argument("--out", type=Path, required=True, help="The .gguf file to write.")
    parser.add_argument("--quantization", type=str.lower, choices=QUANTIZATIONS, default=UNQUANTIZED)
    args = parser.parse_args(argv)

    def job() -> ExportedModel:
        model = Path(args.model) if Path(args.model).is_file() else Checkpoint.find(args.model).folder
        if args.out.is_dir() or args.out.resolve() == model.resolve():
            raise BadInput(f"--out: {args.out} is a folder, or the model itself. Name a new .gguf file.")
        if args.adapter:
            return export_adapter(args.adapter, model, args.out)
        return export_gguf(model, args.out, args.quantization)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
