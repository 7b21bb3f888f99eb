"""A shape for a model's name: its task, its engine, its file, and the context and share that the budget allows."""

import re
from dataclasses import replace
from pathlib import Path

from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.base.files import GIB
from seatrial.engines import ENGINES
from seatrial.engines.for_init import PROPOSERS
from seatrial.engines.lane_draft import LaneDraft
from seatrial.engines.llamacpp_proposals import files_of_type
from seatrial.init.lane_names import slug
from seatrial.init.launch import absolute
from seatrial.init.model_task import task_of, window_of
from seatrial.init.shape_draft import ShapeDraft
from seatrial.init.sizing import LEAST_CONTEXT, WHOLE_CONTEXTS, Room, lane_spec
from seatrial.init.too_large import why_it_does_not_fit
from seatrial.models.geometry import geometry_of
from seatrial.models.hub_lookup import REFUSED, HubRefused
from seatrial.models.model_files import ModelFiles
from seatrial.models.summary import ModelSummary
from seatrial.runtimes import can_run_as_process, runs_containers, runtime_for
from seatrial.spec.board import Board, detect_board, load_board, read_machine
from seatrial.spec.lane_paths import PATH_STARTS
from seatrial.spec.task_kinds import TASK_KINDS, Task

ON_HUB = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?::(?P<tag>[\w.-]+)|/(?:tree|blob|resolve)/(?P<revision>[\w.-]+)(?:/(?P<file>[^?]+))?)?/?(?:\?.*)?"
)
USEFUL_CONTEXT = 8192  # worth a smaller quantization, or more GPUs
CAUTIOUS_CONTEXT = 32_768


def shape_for_model(given: str, board_name: str = "") -> ShapeDraft:
    keys, reasons = {"board": board_name or detect_board(read_machine())}, {"board": "" if board_name else "detected"}
    files, revision, chosen = _find(given.strip())
    task, why_task = task_of(files)
    room = Room.of(board := load_board(keys["board"]))
    lanes = _proposals(files, task, room)
    for lane in lanes:
        lane.keys = {"model": files.model, **({"revision": revision} if revision else {}), **lane.keys}
        lane.set("task", task, why_task)
    lane = _first_that_fits(lanes, chosen, files, room)
    shape = ShapeDraft(slug(files.model), files.model, keys, reasons, {task: lane}, notes=lane.notes)
    if not room.is_known:
        shape.notes.append(
            "This board's memory is unknown from here, so nothing was sized. Run init on the box for that"
        )
    program = ENGINES[lane.keys["engine"]].COMMAND[0]
    if not (runs_containers(board.runtime) or can_run_as_process(program)):
        keys["runtime"], reasons["runtime"] = runtime_for(containers=True), f"{program} is not on the PATH"
    return shape


def _find(given: str) -> tuple[ModelFiles, str | None, str]:
    """Return the model's files, its revision, and the GGUF file that the user chose, if any."""
    if given.startswith(PATH_STARTS) or Path(given).exists() or (given.endswith(".gguf") and given.count("/") < 2):
        return ModelFiles.of(str(absolute(Path.cwd(), given))), None, ""
    if not (found := ON_HUB.fullmatch(given)):
        raise BadInput("--model: write a repository as ORG/NAME or ORG/NAME:Q4_K_M, or a path that starts with / or ./")
    model, revision = found["repository"], None if found["revision"] in (None, "main") else found["revision"]
    try:
        files = ModelFiles.of(model, revision)
    except HubRefused as error:
        raise BadInput(f"--model: {error}") from None
    except CouldNotRun as error:
        raise CouldNotRun(f"Cannot list the files of {model}: {error}. {REFUSED}") from None
    named = found["tag"] or (found["file"] if (found["file"] or "").endswith(".gguf") else "")
    chosen = named if not named or named in files.gguf_models else next(iter(files_of_type(files, named)), "")
    if named and not chosen:
        raise BadInput(f"{model} has no {named} file. Its GGUF models are: {', '.join(files.gguf_models) or 'none'}.")
    if chosen:  # it is then served from GGUF, even beside a checkpoint
        files = replace(files, sizes={name: size for name, size in files.sizes.items() if name.endswith(".gguf")})
    return files, revision, chosen


def _proposals(files: ModelFiles, task: Task, room: Room) -> list[LaneDraft]:
    """Return the lanes of the first engine that the board has and that can serve the model."""
    reasons = []
    for engine in sorted(PROPOSERS, key=lambda engine: not PROPOSERS[engine].is_preferred(files, room.board)):
        if runs_containers(room.board.runtime) and engine not in room.board.images:
            reasons.append(f"The board has no image of {engine}.")
            continue
        try:
            return PROPOSERS[engine].propose(files, task, room.board, len(room.pools))
        except BadInput as error:
            reasons.append(str(error))
    raise BadInput(f"No engine here can serve {files.model}. {' '.join(reasons)} Try a GGUF repository of it.")


def _first_that_fits(lanes: list[LaneDraft], chosen: str, files: ModelFiles, room: Room) -> LaneDraft:
    wanted = [replace(lanes[0], keys=dict(lanes[0].keys), reasons=dict(lanes[0].reasons))] if chosen else lanes
    if chosen:
        wanted[0].set("gguf_file", chosen, "as you chose")
    for least in (USEFUL_CONTEXT, LEAST_CONTEXT):
        for lane in wanted:
            if _size(lane, files, room, least):
                return lane
    others = [lane.keys["gguf_file"] for lane in lanes if chosen and _size(lane, files, room, LEAST_CONTEXT)]
    smallest = min(wanted, key=lambda lane: _summary(lane, files).weights_gib or 0)
    raise CheckFailed(why_it_does_not_fit(smallest, _summary(smallest, files), files, room, others))


def _summary(lane: LaneDraft, files: ModelFiles) -> ModelSummary:
    spec, engine = lane_spec(lane), ENGINES[lane.keys["engine"]]
    if spec.gguf_file:  # one header serves for all of the repository's files
        gib = (files.gguf_models[spec.gguf_file] + files.sizes.get(spec.mmproj, 0)) / GIB
        return ModelSummary(gib, geometry_of(files.gguf_keys), may_be_float32=False)
    if (model := engine.summarize_model(spec, engine.model_path(spec, ""))).error:
        raise model.error
    return model


def _size(lane: LaneDraft, files: ModelFiles, room: Room, least: int) -> bool:
    """Set the lane's context, and its share if its engine takes one. Return False if it does not fit."""
    model, step = _summary(lane, files), PROPOSERS[lane.keys["engine"]].CONTEXT_STEP
    most, reason = _most_context(lane, files, model, room)
    most, share = most // step * step or step, room.most_share(lane.keys["engine"])
    context = room.longest_context(lane, model, most, least, **share) if room.is_known else most
    if context is None:
        return False
    lane.set("context", context, reason if context == most else f"the longest that fits in {room.usable_gib:.1f} GiB")
    if share and not room.is_known:
        lane.set("memory_fraction", room.safe_fraction, "nearly all of the GPU")
    elif share:
        fraction = room.smallest_fraction(lane, model)
        enough = (
            f"enough for {WHOLE_CONTEXTS} whole contexts" if lane_spec(lane).kind.is_chat else "enough for the model"
        )
        lane.set("memory_fraction", fraction, "the most that is safe" if fraction == room.safe_fraction else enough)
    return True


def _most_context(lane: LaneDraft, files: ModelFiles, model: ModelSummary, room: Room) -> tuple[int, str]:
    if (window := window_of(files)) is None:
        return USEFUL_CONTEXT, "a guess, since the model's files give no window"
    most, reason = _cap(lane.keys["task"], model, room.board, room.is_known)
    return (most, f"{reason}. The model takes {window:,}") if 0 < most < window else (window, "the model's own window")


def _cap(task: Task, model: ModelSummary, board: Board, is_memory_known: bool) -> tuple[int, str]:
    if TASK_KINDS[task].is_pooled:
        return USEFUL_CONTEXT, "an input is processed in one batch, which takes memory"
    if board.gpu_access == "none":
        return CAUTIOUS_CONTEXT, "a CPU is too slow for longer prompts"
    if model.geometry is None or not is_memory_known:
        return CAUTIOUS_CONTEXT, "a cautious guess, since the budget cannot tell what fits"
    return 0, ""
