"""Reading a `llama-server` command as a lane."""

import math
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from seatrial.base.errors import BadInput
from seatrial.base.yamlfile import is_true
from seatrial.engines import llamacpp
from seatrial.engines.lane_draft import CommandFlags, GivenFlag, LaneDraft
from seatrial.engines.llamacpp import CONTEXT_STEP
from seatrial.engines.llamacpp_proposals import files_of_type
from seatrial.models.model_files import ModelFiles
from seatrial.spec.lane_paths import PATH_STARTS

IMAGE = re.compile(r"llama[._-]?(cpp|server)(?![._-]python|.*:light)")
TELLING_FLAGS = ("ngl", "n-gpu-layers", "ctx-size")
DEFAULT_MEMORY_FRACTION = None
DETECTS_TASK = False
IMAGE_ENV = {"LLAMA_ARG_HOST": "0.0.0.0"}
NOTES_FOR_CLIENTS = [
    "llama-server answered to any model name. Add any other that your clients send to `aliases`",
    "The gateway serves the API, but not llama.cpp's web page or its own routes such as /completion",
]
DEFAULT_QUANTIZATION = "Q4_K_M"  # of -hf
HUB_FILE = re.compile(r"https://(?:huggingface\.co|hf\.co)/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+).*")
# The flags that Seatrial reads, with their spellings, by the variable that stands for each after LLAMA_ARG_.
SPELLINGS = {
    "MODEL": ("model", "m"),
    "MODEL_URL": ("model-url", "mu"),
    "HF_REPO": ("hf-repo", "hf", "hfr"),
    "HF_FILE": ("hf-file", "hff"),
    "ALIAS": ("alias", "a"),
    "HOST": ("host",),
    "PORT": ("port",),
    "CTX_SIZE": ("ctx-size", "c"),
    "N_PARALLEL": ("parallel", "np"),
    "MMPROJ": ("mmproj", "mm"),
    "MMPROJ_URL": ("mmproj-url", "mmu"),
    "POOLING": ("pooling",),
    "N_GPU_LAYERS": ("n-gpu-layers", "gpu-layers", "ngl"),
    "CACHE_TYPE_K": ("cache-type-k", "ctk"),
    "CACHE_TYPE_V": ("cache-type-v", "ctv"),
    "CHAT_TEMPLATE_FILE": ("chat-template-file",),
    "SPEC_DRAFT_MODEL": llamacpp.DRAFTER_FLAGS,
    "SPEC_DRAFT_HF_REPO": llamacpp.HUB_DRAFTER_FLAGS,
    "API_PREFIX": ("api-prefix",),
    "SSL_KEY_FILE": ("ssl-key-file",),
    "SSL_CERT_FILE": ("ssl-cert-file",),
}
SWITCHES = {
    "EMBEDDINGS": ("embeddings", "embedding"),
    "RERANKING": ("reranking", "rerank"),
    "ENDPOINT_METRICS": ("metrics",),
    "KV_UNIFIED": ("kv-unified", "kvu"),
    "NO_MMPROJ": ("no-mmproj", "no-mmproj-auto"),
}
NO_SHARED_CACHE = ("no-kv-unified", "no-kvu")
# Given several times, these add up. One value with commas means the same.
ADDING_UP = [("override-tensor", "ot"), ("override-kv",), ("lora",), ("control-vector",)]
NO_PLACE = {
    **dict.fromkeys(
        SPELLINGS["SPEC_DRAFT_HF_REPO"], "a boot fetches nothing. Download the file, and set args.model-draft"
    ),
    **dict.fromkeys(SPELLINGS["MMPROJ_URL"], "a boot fetches nothing. Download the file, and set mmproj"),
    **dict.fromkeys(["ssl-key-file", "ssl-cert-file"], "the gateway speaks plain HTTP. Put a TLS proxy in front of it"),
    "api-prefix": "the gateway serves its routes with no prefix",
}


def split_program(words: list[str]) -> tuple[list[str], list[str]] | None:
    """Return the command for a lane and the arguments, if these words start the server or a fork of it."""
    name = PurePosixPath(words[0]).name
    if re.fullmatch(r"([\w.-]+[-_])?llama[-_]server([-_.][\w.-]+)?", name) and not name.endswith((".sh", ".py")):
        return words[:1], words[1:]
    if words[:2] == ["llama", "serve"]:
        return llamacpp.COMMAND, words[2:]
    return None


def image_arguments(words: list[str]) -> list[str] | None:
    """Return the server's arguments among those of its image, or None if they start another program."""
    # The `full` images choose their program by a first flag. With a value after it, -s is the server's own seed.
    if words[:1] == ["--server"] or (words[:1] == ["-s"] and "".join(words[1:2]).startswith("-")):
        return words[1:]
    return None if words and not words[0].startswith("-") else words


def with_settings(flags: CommandFlags, env: dict[str, str], locate: Callable[[str], Path]) -> None:
    """Turn the variables that Seatrial must read into flags. A flag overrides its variable, and the others stay."""
    given = []
    for variable, names in (SPELLINGS | SWITCHES).items():
        value = env.pop(f"LLAMA_ARG_{variable}", "")
        if value and not flags.find(*names) and (variable in SPELLINGS or is_true(value) or value == "enabled"):
            given.append(GivenFlag(f"--{names[0]}", (value,) if variable in SPELLINGS else ()))
    flags.flags = [*given, *flags.flags]


def read_lane(flags: CommandFlags) -> LaneDraft:
    if flags.leading:
        raise BadInput("llama-server takes only flags, and a word stands before the first. Name the model with -m.")
    lane = LaneDraft()
    _read_model(flags, lane)
    aliases = [name.strip() for name in flags.take_value(*SPELLINGS["ALIAS"]).split(",") if name.strip()]
    lane.names = aliases or lane.names
    lane.host, lane.port = flags.take_value("host") or "127.0.0.1", flags.take_number("port") or 8080
    is_reranker, is_embedder = flags.take(*SWITCHES["RERANKING"]), flags.take(*SWITCHES["EMBEDDINGS"])
    if is_reranker or is_embedder:
        lane.set("task", "rerank" if is_reranker or GivenFlag("--pooling", ("rank",)) in flags.flags else "embed")
    flags.take("metrics")
    lane.not_carried += flags.leave_out(NO_PLACE)
    _read_context(flags, lane)
    for names in ADDING_UP:
        values = [value for flag in flags.flags if flag.name in names for value in flag.values]
        if last := flags.take(*names):
            flags.flags.append(GivenFlag(last.written, (",".join(values),)))
    if (attention := flags.find("flash-attn", "fa")) and not attention.values:
        flags.take("flash-attn", "fa")
        lane.set("args.flash-attn", "on", "llama.cpp now needs a value for this flag")
    lane.add_flags(flags.flags, llamacpp.render_args)
    return lane


def choose_files(lane: LaneDraft, files: ModelFiles | None) -> None:
    """Name the files of a repository that `-hf` would download. `files` is None if the hub did not list them."""
    model, tag = lane.keys["model"], lane.keys.pop("quantization", "")
    if model.startswith(PATH_STARTS):
        return
    if "gguf_file" not in lane.keys:
        _choose_gguf(lane, files, tag)
    if "mmproj" in lane.keys or any(name in lane.keys.get("args", {}) for name in SWITCHES["NO_MMPROJ"]):
        return
    if files is None:
        lane.notes.append(f"-hf also loads a vision projector, if {model} has one. Set `mmproj` to that file")
    elif files.projector:
        lane.set("mmproj", files.projector, "-hf loads the repository's projector too")


def apply_window(lane: LaneDraft, window: int) -> None:
    slots, window = _slots(lane), window // CONTEXT_STEP * CONTEXT_STEP or CONTEXT_STEP
    is_stretched = any(re.match(r"rope.|yarn.|override.kv", key) for key in lane.keys.get("args", {}))
    if "context" not in lane.keys:
        shared = f", shared by {slots} slots" if slots > 1 else ""
        lane.set(
            "context", _slot_tokens(window, slots), f"the model's own window{shared}, which is llama.cpp's default"
        )
    elif lane.keys["context"] > window and not is_stretched:
        lane.set("context", window, f"llama.cpp cuts {lane.keys['context']:,} down to the model's own window")


def _read_model(flags: CommandFlags, lane: LaneDraft) -> None:
    path, url, repository, file = (
        flags.take_value(*SPELLINGS[key]) for key in ("MODEL", "MODEL_URL", "HF_REPO", "HF_FILE")
    )
    if on_hub := HUB_FILE.fullmatch(url):
        repository, file = on_hub[1], unquote(on_hub[3])
        lane.keys |= {} if on_hub[2] == "main" else {"revision": on_hub[2]}
    elif url:
        raise BadInput("its --model-url is not a file of the hub. Download the model, and name it with -m.")
    if repository:
        model, _, tag = repository.partition(":")
        lane.keys |= {
            "model": model,
            "quantization": tag.removesuffix("latest"),
            **({"gguf_file": file} if file else {}),
        }
        lane.names = [repository]
        lane.not_carried += ["-m: the model comes from the repository, into Seatrial's own cache"] if path else []
    elif path:
        lane.set("model", _as_path(path))
        lane.names = [PurePosixPath(path).name]
    else:
        raise BadInput("it names no model with -m or -hf. For a router's models, give one command for each.")
    if projector := flags.take_value(*SPELLINGS["MMPROJ"]):
        lane.set("mmproj", _as_path(projector))


def _as_path(text: str) -> str:
    return text if text.startswith(PATH_STARTS) else f"./{text}"


def _read_context(flags: CommandFlags, lane: LaneDraft) -> None:
    """Turn -c, which the slots share, into one request's window."""
    total, slots = flags.take_number(*SPELLINGS["CTX_SIZE"]), flags.take_number(*SPELLINGS["N_PARALLEL"])
    if slots is not None:
        lane.set("args.parallel", slots)
    if unified := flags.take(*SWITCHES["KV_UNIFIED"], *NO_SHARED_CACHE):
        lane.set("args.kv-unified", unified.name not in NO_SHARED_CACHE)
    if total and total > 0:
        shared_by = _slots(lane)
        context = _slot_tokens(total, shared_by)
        reasons = [f"for one request: -c {total} was shared by {shared_by} slots"] if shared_by > 1 else []
        reasons += [f"llama.cpp rounds up to a multiple of {CONTEXT_STEP}"] if context * shared_by != total else []
        lane.set("context", context, ", and ".join(reasons))


def _slots(lane: LaneDraft) -> int:
    """Return between how many slots the cache is divided. Without a number they all use one cache."""
    args = lane.keys.get("args", {})
    return 1 if args.get("kv-unified") else max(int(args.get("parallel", 1)), 1)


def _slot_tokens(total: int, slots: int) -> int:
    padded = math.ceil(total / CONTEXT_STEP) * CONTEXT_STEP
    return max(math.ceil(padded // slots / CONTEXT_STEP), 1) * CONTEXT_STEP


def _choose_gguf(lane: LaneDraft, files: ModelFiles | None, tag: str) -> None:
    wanted, model = tag or DEFAULT_QUANTIZATION, lane.keys["model"]
    reason = f"the file for :{tag}" if tag else f"{DEFAULT_QUANTIZATION} is the default of -hf"
    if files is None and wanted.lower() in llamacpp.QUANTIZATIONS:
        lane.set("quantization", wanted.lower(), reason)
    elif files is None:
        lane.to_supply.append(f"gguf_file: the name of the {tag} file of {model}, whose files could not be listed")
    elif matching := files_of_type(files, wanted):
        lane.set("gguf_file", matching[0], reason)
    elif files.gguf_models and not tag:
        lane.set(
            "gguf_file", next(iter(files.gguf_models)), f"-hf takes the first file, with no {DEFAULT_QUANTIZATION}"
        )
    else:
        raise BadInput(
            f"{model} has no {wanted} file. Its models are: {', '.join(list(files.gguf_models)[:30]) or 'none'}."
        )
