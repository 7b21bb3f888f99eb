"""Reading a `vllm serve` command as a lane."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from seatrial.base.errors import BadInput, quoted
from seatrial.base.yamlfile import as_json, as_table, read_yaml
from seatrial.engines import vllm
from seatrial.engines.lane_draft import CommandFlags, GivenFlag, LaneDraft
from seatrial.engines.vllm_memory import parse_size
from seatrial.models.model_files import ModelFiles

IMAGE = re.compile(r"vllm")
TELLING_FLAGS = ("gpu-memory-utilization", "max-model-len", "tensor-parallel-size")
DEFAULT_MEMORY_FRACTION = 0.92
DETECTS_TASK = True
IMAGE_ENV: dict[str, str] = {}
NOTES_FOR_CLIENTS: list[str] = []
SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.cli.main")
# argparse takes the start of a flag for the flag. These are the ones that Seatrial reads, with their shortest start.
ABBREVIATED = {
    "max-model-len": "max-mod",
    "gpu-memory-utilization": "gpu",
    "served-model-name": "served",
    "tensor-parallel-size": "tensor-p",
    "pipeline-parallel-size": "pipeline-p",
}
SWITCH = re.compile(r"(enable|disable|no)-.*|trust-remote-code|enforce-eager|async-scheduling|language-model-only|ep")
TAKES_A_LIST = ("served-model-name", "lora-modules", "allowed-media-domains", "cudagraph-capture-sizes")
NO_PLACE = {
    **dict.fromkeys(["node-rank", "r", "master-addr", "master-port"], "Seatrial sets it on each of a lane's nodes"),
    **dict.fromkeys(
        ["ssl-keyfile", "ssl-certfile", "ssl-ca-certs", "ssl-cert-reqs", "enable-ssl-refresh"],
        "the gateway speaks plain HTTP. Put a TLS proxy in front of it",
    ),
    **dict.fromkeys(["uds", "root-path"], "clients reach a lane through the gateway's port"),
    "download-dir": "Seatrial downloads models into its own cache",
    "allowed-origins": "set gateway.cors_origins instead",
}


def split_program(words: list[str]) -> tuple[list[str], list[str]] | None:
    """Return the command for a lane and the arguments, if these words start the server."""
    program = PurePosixPath(words[0])
    if program.name == "vllm" and words[1:2] == ["serve"]:
        return words[:2], words[2:]
    if re.fullmatch(r"python[\d.]*", program.name) and (found := [w for w in words[1:4] if w in SERVER_MODULES]):
        beside_python = f"{words[0].removesuffix(program.name)}vllm"
        return [beside_python, "serve"], image_arguments(words[words.index(found[0]) + 1 :]) or []
    return None


def image_arguments(words: list[str]) -> list[str] | None:
    """Return the server's arguments among those of its image, or None if they start another program."""
    words = words[1:] if words[:1] == ["serve"] else words
    is_program = words and re.fullmatch(r"(.*/)?(bash|sh|sleep|tail|ray|python[\d.]*)|.*\.(sh|py)", words[0])
    return None if is_program else words


def with_settings(flags: CommandFlags, env: dict[str, str], locate: Callable[[str], Path]) -> None:
    """Put the settings of `--config` before the flags, which override them."""
    if not (name := flags.take_value("config")):
        return
    settings = as_table(read_yaml(locate(name)), name)
    given = [_setting(key, value) for key, value in settings.items() if value is not None]
    overridden = {flag.name for flag in flags.flags} | ({"model"} if flags.leading else set())
    flags.flags = [*(flag for flag in given if flag and flag.name not in overridden), *flags.flags]


def read_lane(flags: CommandFlags) -> LaneDraft:
    flags.flags = [_written_out(flag) for flag in flags.flags]
    if flags.find("headless"):
        raise BadInput("it is a worker of another node's server. Give the head's command, and the lane gets `workers`.")
    lane, model = LaneDraft(), _take_model(flags)
    lane.set("model", model)
    served = flags.take("served-model-name")
    lane.names = list(served.values) if served and served.values else [model]
    lane.host, lane.port = flags.take_value("host") or "0.0.0.0", flags.take_number("port") or 8000
    if revision := flags.take_value("revision"):
        lane.set("revision", revision)
    if (length := flags.take_value("max-model-len")).lower() not in ("", "-1", "auto"):
        if not parse_size(length):
            raise BadInput(f"--max-model-len takes a number of tokens, not {quoted(length, 40)}.")
        lane.set("context", int(parse_size(length)))
    if fraction := flags.take_value("gpu-memory-utilization", "device-memory-utilization"):
        if not re.fullmatch(r"0?\.\d+|1(\.0*)?", fraction):
            raise BadInput(f"--gpu-memory-utilization takes a number from 0 to 1, not {quoted(fraction, 40)}.")
        lane.set("memory_fraction", float(fraction))
    lane.nodes = max(flags.take_number("nnodes", "n") or 1, 1)
    _read_task(flags, lane)
    lane.not_carried += flags.leave_out(NO_PLACE)
    if flags.find("lora-modules"):
        lane.not_carried.append(
            "the names in --lora-modules: the gateway routes none of them. Use the lane's `adapter`"
        )
    lane.add_flags(flags.flags, vllm.render_args)
    return lane


def choose_files(lane: LaneDraft, files: ModelFiles | None) -> None:
    """Do nothing: a checkpoint is loaded whole."""


def apply_window(lane: LaneDraft, window: int) -> None:
    if "context" not in lane.keys:
        lane.set("context", window, "the model's own window, which is vLLM's default")


def _setting(key: str, value: Any) -> GivenFlag | None:
    if str(value).lower() in ("true", "false"):
        return GivenFlag(f"--{key}") if value.lower() == "true" else None  # vLLM ignores a false one
    items = value if isinstance(value, list) else [value]
    return GivenFlag(f"--{key}", tuple(item if isinstance(item, str) else as_json(item) for item in items))


def _written_out(flag: GivenFlag) -> GivenFlag:
    whole = (name for name, start in ABBREVIATED.items() if flag.name.startswith(start) and name.startswith(flag.name))
    return GivenFlag(f"--{name}", flag.values) if (name := next(whole, None)) else flag


def _take_model(flags: CommandFlags) -> str:
    """Return the model: the first word, the value of --model, or a word that the flag before it does not take."""
    models = [*flags.leading, *filter(None, [flags.take_value("model")])]
    for at, flag in enumerate(flags.flags):
        takes = 0 if SWITCH.fullmatch(flag.name) else 1
        if not models and flag.name not in TAKES_A_LIST and len(flag.values) == takes + 1:
            flags.flags[at], models = GivenFlag(flag.written, flag.values[:-1]), [flag.values[-1]]
    if len(set(models)) != 1:
        problem = f"{len(models)} words could be its model" if models else "it names no model"
        raise BadInput(f"{problem}. Put the model alone right after `vllm serve`.")
    return models[0]


def _read_task(flags: CommandFlags, lane: LaneDraft) -> None:
    """Set the task where a flag gives it. Otherwise vLLM goes by the model."""
    older = flags.take_value("task")
    values = {
        name: " ".join(flag.values) for name in ("runner", "convert", "hf-overrides") if (flag := flags.find(name))
    }
    if older in ("score", "classify") or re.search("classify|SequenceClassification", " ".join(values.values())):
        lane.set("task", "rerank")
    elif older in ("embed", "embedding") or values.get("convert") == "embed":
        lane.set("task", "embed")
    elif values.get("runner") == "pooling":
        lane.set("task", "rerank" if re.search("(?i)rerank|cross-encoder", lane.keys["model"]) else "embed")
    elif older == "generate" or values.get("runner") == "generate":
        lane.set("task", "chat")
    elif older not in ("", "auto"):
        raise BadInput(f"its --task is {quoted(older, 40)}, and a lane chats, embeds or reranks.")
    if older and "task" in lane.keys:
        lane.reasons["task"] = f"from --task {older}, which vLLM has replaced with --runner"
