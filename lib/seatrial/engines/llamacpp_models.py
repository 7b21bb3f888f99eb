"""llama.cpp's models: a lane's GGUF file, downloaded or else converted from its checkpoint."""

from __future__ import annotations

import json
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from seatrial.base import paths, runner
from seatrial.base.console import say
from seatrial.base.files import content_hash, replacing, write_json
from seatrial.models import hub

if TYPE_CHECKING:
    from seatrial.spec.shape import LaneSpec
UNQUANTIZED = "f16"


def fetch_gguf(lane: LaneSpec, gguf: Path) -> str:
    if str(gguf) == lane.model:
        return lane.model
    receipt = gguf.with_name("origin.json")  # written last
    if not (receipt.exists() and gguf.exists()):
        origin = _convert(lane, Path(lane.model), gguf) if lane.is_local else _from_repository(lane, gguf)
        write_json(receipt, {"version": 1, "origin": origin})
    return str(json.loads(receipt.read_text())["origin"])


def _from_repository(lane: LaneSpec, gguf: Path) -> str:
    if folder := hub.fetched_snapshot(lane.model, lane.revision):
        return _convert(lane, folder, gguf)
    names = hub.list_files(lane.model, lane.revision)
    if not any(name.endswith(".gguf") for name in names):
        from seatrial.models.gguf_writer import check_convertible

        check_convertible(hub.download(lane.model, lane.revision, ["config.json"]))
        return _convert(lane, hub.fetch_snapshot(lane.model, lane.revision), gguf)
    parts = hub.gguf_files(lane.model, names, lane.quantization, lane.gguf_file)
    folder = hub.download(lane.model, lane.revision, parts)
    for part in parts:
        with replacing(gguf if part == parts[0] else gguf.with_name(Path(part).name)) as draft:
            draft.hardlink_to((folder / part).resolve())  # a symbolic link would dangle in a container
    return f"{lane.model}@{folder.name} {parts[0]}"


def _convert(lane: LaneSpec, folder: Path, gguf: Path) -> str:
    quantization = lane.quantization or UNQUANTIZED
    say(f"Converting {lane.model_id} to GGUF ({quantization}), once.")
    checkpoint_to_gguf(folder, gguf, quantization)
    return f"{lane.model if lane.is_local else f'{lane.model}@{folder.name}'} as {quantization}"


def gguf_path(lane: LaneSpec, fingerprint: str = "") -> Path:
    """Return where a llama.cpp lane's model is once fetched. `fingerprint` tells a local folder's versions apart."""
    if lane.model.lower().endswith(".gguf"):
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
