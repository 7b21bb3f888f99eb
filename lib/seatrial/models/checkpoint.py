"""A Hugging Face checkpoint's files, read without loading its weights."""

from __future__ import annotations

import hashlib
import json
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.files import MIB, read_json
from seatrial.models import hub

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100 * MIB  # the format's own limit
SAMPLED_BYTES = 4096
SIZES = ("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
TELLING = re.compile(r"(embed\w*|lm_head|v_proj)\.weight$")
CACHE_SCALE = re.compile(r"\.([qkv]|kv)_(scale|zero_point)$")


@dataclass(frozen=True)
class Tensor:
    file: Path
    dtype: str
    shape: list[int]
    start: int  # in the file
    size: int

    def read(self, most: int) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.start)
            return file.read(min(self.size, most))


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the repository, or the folder's own name
    folder: Path

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> Checkpoint:
        """Find a checkpoint in a folder, or else fetch it as a repository."""
        folder = paths.expand(model).absolute()
        if folder.is_dir():
            return cls(folder.resolve().name, folder)
        if model.startswith((".", "/", "~")) or folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
            raise BadInput(f"{model}: not a folder. Give a Hugging Face repository, or a folder with its config.json.")
        return cls(model, hub.fetch_snapshot(model, revision))

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json", 16)

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        if (self.folder / INDEX).exists():
            files = _listed_shards(self.folder)
        else:
            files = [file for file in sorted(self.folder.glob("*.safetensors")) if "consolidated" not in file.name]
        if not files:
            raise BadInput(f"{self.folder}: it has no .safetensors weights. Convert it, or fetch all of it.")
        return {name: tensor for file in files for name, tensor in read_header(file).items()}

    @cached_property
    def fingerprint(self) -> str:
        """The hash of RoPE's settings and of each weight's name, shape and first bytes. It is quick at any size."""
        rope = {key: value for key, value in self.text_config.items() if "rope" in key or "rotary" in key}
        digest = hashlib.sha256(json.dumps(rope, sort_keys=True).encode())
        for name, tensor in sorted(self.tensors.items()):
            if not CACHE_SCALE.search(name):
                digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor.read(SAMPLED_BYTES))
        return digest.hexdigest()[:12]

    def unlike(self, other: Checkpoint) -> str | None:
        """Name a size or a weight that shows that this is not a quantized copy of `other`, if there is one."""
        for key in SIZES:
            if self.text_config.get(key) != other.text_config.get(key):
                return key
        for name in sorted(filter(TELLING.search, self.tensors.keys() & other.tensors.keys())):
            ours, theirs = self.tensors[name], other.tensors[name]
            is_stored_alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if is_stored_alike and ours.read(SAMPLED_BYTES) != theirs.read(SAMPLED_BYTES):
                return name
        return None


def missing_shard(folder: Path) -> list[Path]:
    """Return the first shard that a checkpoint's index lists and its folder lacks, if there is one."""
    if any(folder.glob("consolidated*.safetensors")) or (folder / "model.safetensors").exists():  # whole without them
        return []
    with suppress(BadInput):
        return [shard for shard in _listed_shards(folder) if not shard.exists()][:1]
    return []


def _listed_shards(folder: Path) -> list[Path]:
    places = read_json(folder / INDEX, 256).get("weight_map", {})
    if not (isinstance(places, dict) and all(isinstance(name, str) for name in places.values())):
        raise BadInput(f"{folder / INDEX}: its weight_map does not give a file for each tensor. Fetch it again.")
    return [folder / name for name in sorted(set(places.values()))]


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            tensors[name] = Tensor(path, entry["dtype"], entry["shape"], 8 + length + start, end - start)
        if max((tensor.start + tensor.size for tensor in tensors.values()), default=0) > path.stat().st_size:
            raise ValueError("it is cut short")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise BadInput(f"{path}: not a whole safetensors file ({error}). Fetch it again.") from None
    return tensors
