"""One server of a source as a lane that means the same."""

import json
import shutil

from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.box.budget_demands import lacking_gpus
from seatrial.box.budget_inputs import FROM_THE_BOARD
from seatrial.engines import ENGINES
from seatrial.engines.for_init import ARGV_READERS
from seatrial.engines.lane_draft import CommandFlags, LaneDraft
from seatrial.init import lane_files, secret_values
from seatrial.init.lane_workers import add_workers
from seatrial.init.launch import Container
from seatrial.init.model_task import task_by_name, task_of, window_of
from seatrial.init.servers import FoundServer
from seatrial.init.sizing import LEAST_CONTEXT, Room, lane_spec
from seatrial.init.variables import PLACEHOLDER, readable
from seatrial.models.model_files import ModelFiles
from seatrial.runtimes import can_run_as_process
from seatrial.spec.task_kinds import is_chat


def import_lane(server: FoundServer, room: Room, *, in_container: bool) -> LaneDraft:
    """Return the server's lane, which has no name yet. Raise BadInput if it cannot be one."""
    launch, reader = server.launch, ARGV_READERS[server.engine]
    flags, env, removed = CommandFlags(server.arguments), dict(launch.env), LaneDraft()
    reader.with_settings(flags, env, launch.locate)
    known_secrets = secret_values.secrets_of(flags, env)
    secret_values.clean_flags(flags, env, removed, known_secrets)
    try:
        flags.require_no_stray_word()
        lane = reader.read_lane(flags)
        if unknown := PLACEHOLDER.search(lane.keys["model"]):
            raise BadInput(f"its model is {unknown[1]}, which has no value. Write the model in its place, or set it.")
        lane.set("engine", server.engine)
        for key, (value, reason) in launch.keys.items():
            lane.set(key, lane.keys.get(key, value), reason)
        secret_values.add_environment(env, lane, known_secrets)
        models = lane_files.place_models(launch, lane)
        add_workers(lane, launch.nodes, room)
        _fill_from_model(lane, room)
    except BadInput as error:
        raise BadInput(" ".join([str(error), *(f"It lacks {line}." for line in removed.to_supply)])) from None
    lane.not_carried += removed.not_carried
    lane.to_supply += removed.to_supply
    lane.notes += [] if launch.names else reader.NOTES_FOR_CLIENTS
    _choose_program(server, lane, in_container)
    if launch.container:
        _choose_gpus(launch.container, lane, room)
    lane_files.place_other_files(launch, lane, models, in_container=in_container)
    if unknown := PLACEHOLDER.search(json.dumps(lane.keys, ensure_ascii=False)):
        raise BadInput(f"one of its paths needs {unknown[1]}, which has no value. Write the path out.")
    _note_lacking_gpus(lane, room)
    return lane


def has_own_program(server: FoundServer) -> bool:
    """Tell whether the server ran on the box from a program that is still there, or that it named by its path."""
    program = server.command[0] if server.command and not server.launch.container else ""
    return bool(program) and (server.command != ENGINES[server.engine].COMMAND or bool(shutil.which(program)))


def _choose_program(server: FoundServer, lane: LaneDraft, in_container: bool) -> None:
    engine, container, command = ENGINES[server.engine], server.launch.container, server.command
    if unknown := PLACEHOLDER.search("".join([*(command or []), container.image if container else ""])):
        raise BadInput(f"its image or its program needs {unknown[1]}, which has no value. Set it.")
    if container and in_container:
        if container.image:
            lane.set("image", container.image)
        if not container.image or "/" not in container.image:
            built = f"{container.image} is in no registry, so build it on this box" if container.image else ""
            lane.to_supply.append(f"image: {built or 'the source names none. Without one, the lane gets the default'}")
        if command and command != engine.CONTAINER_COMMAND:
            lane.set("command", command)
    elif container:
        lane.not_carried.append(f"the image {container.image}: a shape has one runtime, and this one runs processes")
    elif command and command != engine.COMMAND and in_container:
        lane.not_carried.append(
            f"the program {readable(command[0])}: a shape has one runtime, and this one runs containers"
        )
    elif command and command != engine.COMMAND:
        lane.set("command", [str(server.launch.locate(command[0])) if "/" in command[0] else command[0], *command[1:]])
    program = lane.keys.get("command", engine.COMMAND)[0]
    if not in_container and not can_run_as_process(program):
        lane.to_supply.append(f"the program {program}: it is not on this box. Install it, or set `command`")


def _choose_gpus(container: Container, lane: LaneDraft, room: Room) -> None:
    if not container.gpus or room.board.unified_memory:
        return
    if room.board.gpu_access == "none":
        lane.not_carried.append("its choice of GPUs: this board has none")
        return
    # Inside a container, CUDA numbers only the cards that it was given.
    inside = {str(number): card for number, card in enumerate(container.gpus)}
    visible = lane.keys.get("env", {}).pop("CUDA_VISIBLE_DEVICES", ",".join(inside)).split(",")
    if not set(visible) <= set(inside):
        lane.not_carried.append("CUDA_VISIBLE_DEVICES: `gpus` chooses the lane's cards")
    lane.set("gpus", [inside[number] for number in visible if number in inside] or container.gpus)


def _fill_from_model(lane: LaneDraft, room: Room) -> None:
    """Write out what the engine would have taken from the model's files, or by its own defaults."""
    reader, files, window, why_unknown = ARGV_READERS[lane.keys["engine"]], None, None, "its files do not give one"
    try:
        files = ModelFiles.of(lane.keys["model"], lane.keys.get("revision"))
        window = window_of(files)
    except (BadInput, CouldNotRun) as error:
        why_unknown = str(error).rstrip(".")
    reader.choose_files(lane, files)
    if mistake := next(ENGINES[lane.keys["engine"]].mistakes(lane_spec(lane)), None):
        raise BadInput(f"{mistake.key}: {mistake}")
    if reader.DETECTS_TASK and "task" not in lane.keys:
        _detect_task(lane, files)
    if (fraction := reader.DEFAULT_MEMORY_FRACTION) and "memory_fraction" not in lane.keys:
        lowered = f"the most that there is room for. The engine's default is {fraction}"
        reason = lowered if room.largest_fraction < fraction else "the engine's default"
        lane.set("memory_fraction", min(fraction, room.largest_fraction), reason)
    was_given = "context" in lane.keys
    if window:
        reader.apply_window(lane, window)
    elif not was_given:
        lane.to_supply.append(
            f"context: the source leaves it to the model's own window, which is unknown ({why_unknown})"
        )
    if window and not was_given and room.is_known:
        _shorten_to_fit(lane, room)


def _detect_task(lane: LaneDraft, files: ModelFiles | None) -> None:
    task, reason = task_by_name(lane.keys["model"]), "by the model's name"
    try:
        task, reason = task_of(files) if files else (task, reason)
    except (BadInput, CouldNotRun) as error:
        lane.notes.append(f"The lane may fail its checks: {error}")
    if not is_chat(task):
        lane.set("task", task, reason)


def _shorten_to_fit(lane: LaneDraft, room: Room) -> None:
    spec, engine = lane_spec(lane), ENGINES[lane.keys["engine"]]
    model = engine.summarize_model(spec, engine.model_path(spec, ""))
    if (context := room.longest_context(lane, model, spec.context, LEAST_CONTEXT) or spec.context) < spec.context:
        lane.set("context", context, f"the source gives none, and the model's own {spec.context:,} does not fit")


def _note_lacking_gpus(lane: LaneDraft, room: Room) -> None:
    board, spec = room.board, lane_spec(lane)
    gpus = None if board.has_discrete_gpus and room.pools[0].source == FROM_THE_BOARD else len(room.pools)
    lacking = lacking_gpus("the lane", spec, ENGINES[spec.engine].cache(spec, on_gpu=True), gpus)
    if lacking and board.gpu_access != "none":
        lane.to_supply.append(f"GPUs: {lacking}")
