"""The llama.cpp lanes that could serve a model, the best first."""

import re
from collections.abc import Iterator
from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.engines.lane_draft import LaneDraft
from seatrial.engines.llamacpp import CONTEXT_STEP as CONTEXT_STEP
from seatrial.models.gguf_support import REMEDY, CheckpointFiles, require_convertible
from seatrial.models.model_files import ModelFiles
from seatrial.spec.board import Board
from seatrial.spec.task_kinds import TASK_KINDS

UNQUANTIZED = re.compile(r"(?i)(^|[-._/])(b?f|fp)(16|32)[-._/]")
BELOW_FOUR_BITS = re.compile(r"(?i)(^|[-._/])[it]?q[123]_")


def is_preferred(files: ModelFiles, board: Board) -> bool:
    return not files.is_checkpoint or board.gpu_access == "none"


def propose(files: ModelFiles, task: str, board: Board, gpus: int) -> list[LaneDraft]:
    """Return a lane for each GGUF file or type. Raise BadInput if llama.cpp cannot have this model."""
    lanes = list(_of_gguf(files, task) if files.gguf_models else _converted(files, task))
    for lane in lanes:
        if board.gpu_access != "none":
            lane.set("args.n-gpu-layers", 999, "every layer on the GPU")
        if not board.has_discrete_gpus and TASK_KINDS[task].is_chat:
            lane.set("args.cache-ram", 0, "or llama.cpp keeps up to 8 GiB of old prompts, outside the budget")
    return lanes


def files_of_type(files: ModelFiles, tag: str) -> list[str]:
    """Return the GGUF models that a tag such as Q4_K_M names. The plain one comes before one like UD-Q4_K_M."""
    ending = re.compile(rf"(?i)(^|[-._/]){re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf$")
    return sorted(filter(ending.search, files.gguf_models), key=len)


def _of_gguf(files: ModelFiles, task: str) -> Iterator[LaneDraft]:
    sizes, is_local = files.gguf_models, files.model.startswith("/")
    # Past 8 bits a chat model only gets slower. An embedder is small, and its vectors should match other servers'.
    most = min((sizes[name] for name in files_of_type(files, "Q8_0")), default=max(sizes.values()))
    quantized = [name for name in sizes if sizes[name] <= most and not UNQUANTIZED.search(name)]
    wanted = quantized if TASK_KINDS[task].is_chat else [name for name in sizes if "f32" not in name.lower()]
    for at, name in enumerate(sorted(wanted or sizes, key=sizes.__getitem__, reverse=True)):
        lane = LaneDraft()
        lane.set("engine", "llamacpp", "the model is in GGUF, which is llama.cpp's format")
        reason = "the largest file that fits" if at else "the most precise file that is worth its memory"
        reason += ". Below 4 bits, answers get clearly worse" if BELOW_FOUR_BITS.search(name) else ""
        if not is_local:
            lane.set("gguf_file", name, reason if len(sizes) > 1 else "")
        elif Path(files.model).is_dir():
            lane.set("model", str(Path(files.model, name)), reason)
        if files.projector:
            lane.set("mmproj", str(Path(files.model if is_local else "", files.projector)), "so that it can see images")
        yield lane


def _converted(files: ModelFiles, task: str) -> Iterator[LaneDraft]:
    try:
        require_convertible(CheckpointFiles(files.model, files.sizes, files.json))
    except BadInput as error:
        raise BadInput(f"llama.cpp needs it as GGUF. {str(error).removesuffix(f' {REMEDY}')}") from None
    types = {"q8_0": "half the memory of 16 bits, with nearly the same answers", "q4_k_m": "q8_0 does not fit"}
    if not TASK_KINDS[task].is_chat:
        types = {"f16": "its vectors stay as they are"}
    for quantization, reason in types.items():
        lane = LaneDraft()
        lane.set("engine", "llamacpp", "it is light and boots in seconds, and Seatrial can convert this model for it")
        lane.set("quantization", quantization, reason)
        yield lane
