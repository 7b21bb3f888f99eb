"""llama.cpp's models: a lane's GGUF file, downloaded or else converted from its checkpoint."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from seatrial.base import paths, runner
from seatrial.base.console import say
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import GIB, content_hash, replacing, write_json
from seatrial.models import hub, summary
from seatrial.models.gguf_support import CheckpointFiles, require_convertible
from seatrial.models.hub_lookup import look_up
from seatrial.models.summary import ModelSummary

if TYPE_CHECKING:
    from seatrial.spec.shape import LaneSpec

UNQUANTIZED = "f16"


def fetch_gguf(lane: LaneSpec, gguf: Path) -> str:
    if str(gguf) == lane.model:
        return lane.model
    receipt = gguf.with_name("origin.json")  # written last
    if not (receipt.exists() and all(part.exists() for part in hub.gguf_parts(gguf))):
        origin = _convert(lane, Path(lane.model), gguf) if lane.is_local else _from_repository(lane, gguf)
        write_json(receipt, {"version": 1, "origin": origin})
    return str(json.loads(receipt.read_text())["origin"])


def _from_repository(lane: LaneSpec, gguf: Path) -> str:
    if folder := hub.fetched_snapshot(lane.model, lane.revision):
        return _convert(lane, folder, gguf)
    names = hub.list_files(lane.model, lane.revision)
    if not any(name.endswith(".gguf") for name in names):
        require_convertible(CheckpointFiles(lane.model, names, partial(_download_json, lane)))
        return _convert(lane, hub.fetch_snapshot(lane.model, lane.revision), gguf)
    parts = hub.gguf_files(lane.model, names, lane.quantization, lane.gguf_file)
    folder = hub.download(lane.model, lane.revision, parts)
    for part in parts:
        _link(folder / part, gguf if part == parts[0] else gguf.with_name(Path(part).name))
    return f"{lane.model}@{folder.name} {parts[0]}"


def _download_json(lane: LaneSpec, name: str) -> Any:
    return CheckpointFiles.in_folder(hub.download(lane.model, lane.revision, [name])).read_json(name)


def _link(downloaded: Path, path: Path) -> None:
    with replacing(path) as draft:
        draft.hardlink_to(downloaded.resolve())  # a symbolic link would dangle in a container


def mmproj_path(lane: LaneSpec) -> Path:
    """Return where the lane's multimodal projector is once fetched."""
    if lane.local_mmproj:
        return Path(lane.mmproj)
    folder = f"{lane.model.replace('/', '--')}-{content_hash([lane.model, lane.revision, lane.mmproj])}"
    return paths.cache() / "gguf" / folder / PurePosixPath(lane.mmproj).name


def fetch_mmproj(lane: LaneSpec) -> str:
    if not (lane.local_mmproj or mmproj_path(lane).exists()):
        _require_mmproj(lane, hub.list_files(lane.model, lane.revision))
        _link(hub.download(lane.model, lane.revision, [lane.mmproj]) / lane.mmproj, mmproj_path(lane))
    return lane.mmproj if lane.local_mmproj else f"{lane.model} {lane.mmproj}"


def summarize_mmproj(lane: LaneSpec) -> ModelSummary:
    if lane.local_mmproj or mmproj_path(lane).exists():
        return summary.of_gguf(mmproj_path(lane))
    repository = look_up(lane.model, lane.revision)
    _require_mmproj(lane, list(repository.sizes))
    gib = repository.total_bytes([lane.mmproj]) / GIB
    return ModelSummary(gib, fetch_gib=gib)


def _require_mmproj(lane: LaneSpec, names: list[str]) -> None:
    if lane.mmproj not in names:
        projectors = [name for name in names if "mmproj" in name.lower()]
        raise BadInput(f"mmproj: {lane.model} has no file {lane.mmproj!r}. {suggest(lane.mmproj, projectors)}")


def summarize_gguf(lane: LaneSpec, gguf: Path) -> ModelSummary:
    """Summarize the lane's model. Raise BadInput if it must be converted, and would be converted wrongly."""
    if gguf.exists() or (lane.is_local and not Path(lane.model).is_dir()):
        return summary.of_gguf(gguf)
    folder = Path(lane.model) if lane.is_local else hub.fetched_snapshot(lane.model, lane.revision)
    if folder:
        files = CheckpointFiles.in_folder(folder)
    else:
        repository = look_up(lane.model, lane.revision)
        if any(name.endswith(".gguf") for name in repository.sizes):
            parts = hub.gguf_files(lane.model, list(repository.sizes), lane.quantization, lane.gguf_file)
            return summary.of_remote_gguf(repository, parts)
        files = CheckpointFiles(lane.model, repository.sizes, repository.read_json)
    require_convertible(files)
    found = summary.of_checkpoint(lane.model, lane.revision)
    f16_gib = (found.weights_gib or 0) / (2 if found.may_be_float32 else 1)
    bits = int(re.findall(r"\d+", lane.quantization or UNQUANTIZED)[0])
    weights_gib = f16_gib * (bits if bits >= 16 else bits + 1) / 16  # the scales of its blocks take under one bit
    scratch_gib = 0 if (lane.quantization or UNQUANTIZED).lower() == UNQUANTIZED else f16_gib
    return replace(found, weights_gib=weights_gib or None, fetch_gib=(found.fetch_gib or 0) + scratch_gib + weights_gib)


def _convert(lane: LaneSpec, folder: Path, gguf: Path) -> str:
    quantization = lane.quantization or UNQUANTIZED
    say(f"Converting {lane.model_id} to GGUF ({quantization}), once.")
    checkpoint_to_gguf(folder, gguf, quantization)
    return f"{lane.model if lane.is_local else f'{lane.model}@{folder.name}'} as {quantization}"


def gguf_path(lane: LaneSpec, fingerprint: str = "") -> Path:
    """Return where a llama.cpp lane's model is once fetched. `fingerprint` tells a local folder's versions apart."""
    is_local_file = lane.is_local and Path(lane.model).is_file()  # Ollama's have no .gguf ending
    if is_local_file or lane.model.lower().endswith(".gguf"):
        return Path(lane.model)
    quantization = (lane.quantization or "default").lower()
    variant = content_hash([lane.model, lane.revision, quantization, lane.gguf_file, fingerprint])
    folder = paths.cache() / "gguf" / f"{lane.model_id.replace('/', '--')}-{variant}"
    return folder / (PurePosixPath(lane.gguf_file).name if lane.gguf_file else f"{quantization}.gguf")


def checkpoint_to_gguf(model: Path, out: Path, quantization: str) -> None:
    from seatrial.engines.llamacpp_programs import program
    from seatrial.models.gguf_writer import write_gguf

    with replacing(out) as draft:
        if quantization.lower() == UNQUANTIZED:
            write_gguf(model, draft)
            return
        quantizer, unquantized = program("llama-quantize"), draft.with_suffix(f".{UNQUANTIZED}")
        try:
            write_gguf(model, unquantized)
            runner.run([quantizer, unquantized, draft, quantization.upper()], timeout_s=None)
        finally:
            unquantized.unlink(missing_ok=True)


def adapter_to_gguf(adapter: Path, model: Path, out: Path) -> None:
    from seatrial.models.adapter_folder import AdapterFolder
    from seatrial.models.gguf_lora import write_lora

    with replacing(out) as draft:
        write_lora(AdapterFolder.read(adapter), model, draft)
