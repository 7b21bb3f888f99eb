"""Write a first shape, from a model's name, a command line or a file. Nothing in them is run.

python scripts/init_shape.py --model HuggingFaceTB/SmolLM2-360M-Instruct
python scripts/init_shape.py --command "vllm serve Qwen/Qwen3-8B --max-model-len 32768"
python scripts/init_shape.py --source docker-compose.yml --board spark --out my-box.toml
"""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.console import has_terminal, say
from seatrial.base.errors import BadInput
from seatrial.base.files import MIB, write_new
from seatrial.base.tomlfile import MAX_MIB
from seatrial.cli import command as cli
from seatrial.init.imported_shape import import_shape
from seatrial.init.launch import absolute
from seatrial.init.model_shape import shape_for_model
from seatrial.init.shape_draft import ShapeDraft
from seatrial.init.sources import read_command, read_source
from seatrial.render.validation import check_shape
from seatrial.spec.board import built_in_boards, load_board


@dataclass
class Initialized(cli.Result):
    shape: Path
    lanes: list[str]
    not_carried: list[str]
    to_supply: list[str]  # before a rollout can work
    notes: list[str]
    content: str

    def text(self) -> str:
        path = shlex.quote(str(self.shape))
        first = "Supply what its first lines ask for. Then" if self.to_supply else "Next"
        steps = f"{first} run `seatrial plan --shape {path}`, and `seatrial rollout --shape {path}`."
        shown = self.content if len(self.lanes) == 1 else self.content.partition("\n\n")[0] + "\n"
        return f"{shown}\nWrote {self.shape}, to serve {', '.join(self.lanes)}.\n{steps}"

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_json().items() if key != "content"}


def init_shape(model: str = "", command: str = "", source: str = "", board: str = "", out: str = "") -> Initialized:
    if sum(map(bool, (model, command, source))) != 1:
        raise BadInput('Give one of --model NAME, --command "vllm serve ..." and --source FILE.')
    if out:
        _require_free(paths.expand(out))
    if board:
        load_board(board)
        board = board.lower() if board.lower() in built_in_boards() else str(paths.expand(board).absolute())
    if model:
        draft = shape_for_model(model, board)
    else:
        draft = import_shape(*(read_source(paths.expand(source)) if source else read_command(_pasted(command))), board)
    _require_free(path := paths.expand(out or f"{draft.name}.toml"))
    _add_mistakes(draft, path)
    content = draft.text(absolute(Path.cwd(), str(path)).parent)
    write_new(path, content)
    return Initialized(path, list(draft.lanes), draft.not_carried, draft.to_supply, draft.notes, content)


def _pasted(command: str) -> str:
    if command != "-":
        return command
    if has_terminal():
        say("Paste the command, then press Ctrl-D.")
    try:
        text = sys.stdin.read(MAX_MIB * MIB + 1) if sys.stdin else ""
    except UnicodeDecodeError:
        raise BadInput("--command: not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_MIB * MIB:
        raise BadInput(f"--command: longer than the limit of {MAX_MIB} MiB.")
    return text


def _require_free(path: Path) -> None:
    if path.suffix.lower() != ".toml":
        raise BadInput(f"--out: {path} must end in .toml.")
    if path.exists() or path.is_symlink():
        raise BadInput(f"{path} exists, and init does not overwrite it. Move it, or name another file with --out.")


def _add_mistakes(draft: ShapeDraft, path: Path) -> None:
    """List what `plan` would refuse, besides a missing context, which is listed already."""
    data = draft.data()
    data["lanes"] = {name: {"context": 8192} | keys for name, keys in data["lanes"].items()}
    draft.to_supply += [f"a fix for {mistake}" for mistake in check_shape(data, path)[1]]


def main(argv: list[str] | None = None) -> int:
    parser = cli.parser(
        __doc__,
        "command",
        model="A Hugging Face repository, a folder or a GGUF file.",
        board="The board to write it for. Default: the detected one.",
        out="The shape's file. Default: named after the model, in this folder.",
    )
    parser.add_argument("--source", default="", help="A Compose file, a recipe, a llama-swap config or a shell script.")
    return cli.run_with_flags(init_shape, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
