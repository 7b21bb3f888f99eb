"""vLLM's models: a lane's checkpoint, and the other models and files that its flags name."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from seatrial.base import paths
from seatrial.base.errors import CouldNotRun
from seatrial.engines.common import CONTAINER_HUB, files_named_by, mount_local_model, mount_with_links
from seatrial.models import hub, summary
from seatrial.models.hub_lookup import look_up
from seatrial.spec.lane_paths import PATH_STARTS, path_on_box

if TYPE_CHECKING:
    from seatrial.spec.release import Overlay
    from seatrial.spec.shape import LaneSpec

FILE_FLAGS = ("config", "log-config-file", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs")
PATH_OR_NAME_FLAGS = ("tokenizer", "hf-config-path", "generation-config")
PLUGIN_FLAGS = ("tool-parser-plugin", "reasoning-parser-plugin")  # a file, or a module's name
NO_TEMPLATE_FILE = re.compile(r"[{}\n]|^template_\w+\.jinja$")  # the template itself, or one that vLLM ships


def model_path(lane: LaneSpec, fingerprint: str) -> str:
    return lane.model


def fetch_model(lane: LaneSpec, model: str) -> list[str]:
    return [
        repo
        if repo.startswith(PATH_STARTS)
        else f"{repo}@{hub.fetch_snapshot(repo, revision, consolidated=loads_consolidated(lane)).name}"
        for repo, revision in [(model, lane.revision), *companions(lane)]
    ]


def summarize_model(lane: LaneSpec, model: str) -> summary.ModelSummary:
    def summarize(name: str, revision: str | None) -> summary.ModelSummary:
        return summary.or_unknown(partial(summary.of_checkpoint, name, revision, consolidated=loads_consolidated(lane)))

    others = []
    for name, revision in dict.fromkeys(companions(lane)):
        if name != model and not (name := path_on_box(lane.mounts, name)).startswith((".", "~")):
            found = summarize(name, revision)
            others.append(replace(found, weights_gib=None) if name == lane.arg("tokenizer") else found)
    return summarize(model, lane.revision).including(others)


def unusable_model(lane: LaneSpec) -> str | None:
    if lane.arg("load-format", "config") or Path(lane.model).is_file():
        return None
    if lane.is_local:
        names = [file.name for file in Path(lane.model).glob("*") if file.is_file()]
    elif hub.fetched_snapshot(lane.model, lane.revision, consolidated=loads_consolidated(lane)):
        return None
    else:
        try:
            names = list(look_up(lane.model, lane.revision).sizes)
        except CouldNotRun:
            return None
    if any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) for name in names):
        return None
    other = ' Its GGUF files are for engine = "llamacpp".' if any(name.endswith(".gguf") for name in names) else ""
    return f"{lane.model} has no weights that vLLM loads.{other}"


def model_mounts(lane: LaneSpec, model: str, overlay: Overlay | None) -> tuple[str, list[tuple[str, str]]]:
    mounts = [(str(paths.hub()), CONTAINER_HUB)]
    if overlay:  # its links are absolute, so what they lead to is mounted where the box has it
        linked = Path(model) if lane.is_local else paths.hub()
        mounts += mount_with_links(linked, str(linked), linked.rglob("*") if lane.is_local else [], lane.mounts)
        return overlay.folder, [*mounts, (overlay.folder, overlay.folder)]
    inside, local = mount_local_model(Path(model), lane.mounts) if lane.is_local else (model, [])
    return inside, [*mounts, *local]


def companions(lane: LaneSpec) -> list[tuple[str, str | None]]:
    drafter = lane.arg("speculative-config", "sc") or {
        "model": lane.arg("speculative-config.model", "sc.model"),
        "revision": lane.arg("speculative-config.revision", "sc.revision"),
    }
    drafter = json.loads(drafter) if isinstance(drafter, str) else drafter
    named = [(drafter.get("model"), drafter.get("revision")), (lane.arg("tokenizer"), lane.arg("tokenizer-revision"))]
    return [(model, revision) for model, revision in named if model and "/" in model]  # "ngram" is no model


def named_files(lane: LaneSpec) -> list[tuple[str, str]]:
    files = files_named_by(lane.args, FILE_FLAGS)
    files += [
        (key, path) for key, path in files_named_by(lane.args, PATH_OR_NAME_FLAGS) if path.startswith(PATH_STARTS)
    ]
    files += [(key, path) for key, path in files_named_by(lane.args, PLUGIN_FLAGS) if path.endswith(".py")]
    files += [named for named in files_named_by(lane.args, ["chat-template"]) if not NO_TEMPLATE_FILE.search(named[1])]
    drafters = [name for name, _ in companions(lane) if name.startswith(PATH_STARTS) and name != lane.arg("tokenizer")]
    files += [("speculative-config", name) for name in drafters]
    adapters = [(key, text.partition("=")[2]) for key, text in files_named_by(lane.args, ["lora-modules"])]  # NAME=PATH
    return files + [(key, path) for key, path in adapters if path.startswith(PATH_STARTS)]


def loads_consolidated(lane: LaneSpec) -> bool:
    """Tell whether the lane loads Mistral's own format, as vLLM does by itself where a repository has both."""
    formats = {str(lane.arg(flag) or "auto") for flag in ("load-format", "config-format")}
    return formats <= {"auto", "mistral"} and ("mistral" in formats or not (lane.kv_scales or lane.adapter))
