"""What a model takes in memory and on disk, read from its files on the box or else from the hub."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput, CouldNotRun, SeatrialError
from seatrial.base.files import GIB, read_json
from seatrial.models import hub
from seatrial.models.geometry import Geometry, geometry_of, read_geometry
from seatrial.models.geometry_config import max_context
from seatrial.models.gguf_header import HEADER_BYTES, gguf_header
from seatrial.models.hub_lookup import HubRepository, look_up


@dataclass(frozen=True)
class ModelSummary:
    weights_gib: float | None = None
    geometry: Geometry | None = None
    max_context: int | None = None
    may_be_float32: bool = True  # engines load such weights at half their size
    fetch_gib: float | None = 0  # the disk that fetching it still takes
    error: SeatrialError | None = None  # why something is unknown. BadInput: it cannot be served
    is_quantized: bool = False  # such a checkpoint may choose its cache's type too

    def including(self, others: Iterable[ModelSummary]) -> ModelSummary:
        """Add the sizes of the models that are loaded with it, such as a drafter."""
        models = [self, *others]
        return replace(
            self,
            weights_gib=self.weights_gib and sum(model.weights_gib or 0 for model in models),
            fetch_gib=None if any(m.fetch_gib is None for m in models) else sum(m.fetch_gib or 0 for m in models),
            error=next((model.error for model in models if model.error), None),
        )


def or_unknown(summarize: Callable[[], ModelSummary]) -> ModelSummary:
    try:
        return summarize()
    except (BadInput, CouldNotRun) as error:
        return ModelSummary(fetch_gib=None, error=error)


def of_checkpoint(model: str, revision: str | None, *, consolidated: bool = False) -> ModelSummary:
    """Summarize a folder or a repository of safetensors. `consolidated` is as for `hub.checkpoint_files`."""
    folder = Path(model) if model.startswith("/") else hub.fetched_snapshot(model, revision, consolidated=consolidated)
    if folder and folder.is_file():
        return of_gguf(folder)
    if folder:
        names = hub.checkpoint_files([file.name for file in folder.glob("*")], consolidated=consolidated)
        config: Any = read_json(folder / "config.json", 16) if "config.json" in names else {}
        return _of_config(config, names, _total_gib(folder / name for name in _weights_among(names)), 0)
    repository = look_up(model, revision)
    names = hub.checkpoint_files(list(repository.sizes), consolidated=consolidated)
    config = repository.read_json("config.json") if "config.json" in names else {}
    weights_gib = repository.total_bytes(_weights_among(names)) / GIB
    config = config if isinstance(config, dict) else {}
    return _of_config(config, names, weights_gib or None, _fetch_gib(repository, names))


def of_gguf(first_part: Path) -> ModelSummary:
    return _of_header(read_geometry(first_part), _total_gib(hub.gguf_parts(first_part)), fetch_gib=0)


def of_remote_gguf(repository: HubRepository, parts: Sequence[str]) -> ModelSummary:
    geometry = None
    with suppress(ValueError):
        geometry = geometry_of(gguf_header(io.BytesIO(repository.read(parts[0], HEADER_BYTES))))
    return _of_header(geometry, repository.total_bytes(parts) / GIB, _fetch_gib(repository, parts))


def _of_header(geometry: Geometry | None, weights_gib: float | None, fetch_gib: float) -> ModelSummary:
    window = geometry.max_context if geometry else None
    return ModelSummary(weights_gib, geometry, window, may_be_float32=False, fetch_gib=fetch_gib)


def _of_config(
    config: Mapping[str, Any], names: list[str], weights_gib: float | None, fetch_gib: float
) -> ModelSummary:
    tables = [table for table in (config, config.get("text_config")) if isinstance(table, dict)]
    is_half = any(table.get(key) in ("bfloat16", "float16") for table in tables for key in ("dtype", "torch_dtype"))
    is_quantized = "hf_quant_config.json" in names or any("quantization_config" in table for table in tables)
    return ModelSummary(
        weights_gib,
        geometry_of(config),
        max_context(config),
        may_be_float32=not (is_half or is_quantized),
        fetch_gib=fetch_gib,
        is_quantized=is_quantized,
    )


def _weights_among(names: Sequence[str]) -> list[str]:
    """Return the files of weights. Where the model is there twice, whole or split differently, one copy counts."""
    at_top = [name for name in names if "/" not in name]
    weights = [name for name in at_top if name.endswith(".safetensors")] or [n for n in at_top if n.endswith(".bin")]
    splits = {name: found[2] or "" for name in weights if (found := re.fullmatch(r"model(-\d+-of-(\d+))?\.\w+", name))}
    return [name for name in weights if name not in splits or splits[name] == max(splits.values())]


def _total_gib(files: Iterable[Path]) -> float | None:
    return sum(file.stat().st_size for file in files if file.is_file()) / GIB or None


def _fetch_gib(repository: HubRepository, names: Sequence[str]) -> float:
    """Return the size of the files that the cache lacks. An earlier download may have brought some."""
    folder = hub.snapshot_folder(repository.name, repository.commit or "")
    return repository.total_bytes(name for name in names if not (folder / name).exists()) / GIB
