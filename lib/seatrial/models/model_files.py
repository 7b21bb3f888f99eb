"""A model's list of files and its small files, on the box or on the hub. No weights are read."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import MIB
from seatrial.models import hub
from seatrial.models.gguf_header import HEADER_BYTES, gguf_header
from seatrial.models.hub_lookup import MAX_JSON_BYTES, look_up

NOT_THE_MODEL = re.compile(r"(?i)mmproj|imatrix|(^|/)(mtp|draft|dflash|eagle\d?)[-/]")


@dataclass(frozen=True)
class ModelFiles:
    model: str  # a repository, or an absolute path
    sizes: dict[str, int]  # by file
    read: Callable[[str, int], bytes]  # the first bytes of a file

    @classmethod
    def of(cls, model: str, revision: str | None = None) -> ModelFiles:
        """List a path or a repository. Raise BadInput if the path is missing, and CouldNotRun if the hub fails."""
        path = Path(model) if model.startswith("/") else hub.fetched_snapshot(model, revision)
        if path is None:
            repository = look_up(model, revision)
            return cls(model, repository.sizes, repository.read)
        if not path.exists():
            raise BadInput(f"{model} does not exist.")
        folder = path if path.is_dir() else path.parent
        files = [*path.glob("*"), *path.glob("*/config.json")] if path.is_dir() else hub.gguf_parts(path)

        def read(name: str, most: int) -> bytes:
            with (folder / name).open("rb") as file:
                return file.read(most)

        sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files if file.is_file()}
        return cls(model, sizes, read)

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name, MAX_JSON_BYTES))
        except (ValueError, RecursionError):
            raise BadInput(f"{name} of {self.model} is not valid JSON.") from None

    def table(self, name: str) -> dict[str, Any]:
        """Return a JSON file's object, which is empty if the model has no such file."""
        value = self.json(name) if name in self.sizes else {}
        return value if isinstance(value, dict) else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.table("config.json")

    @cached_property
    def chat_template(self) -> str:
        if "chat_template.jinja" in self.sizes:
            return self.read("chat_template.jinja", MIB).decode(errors="replace")
        templates = (self.table(name).get("chat_template") for name in ("chat_template.json", "tokenizer_config.json"))
        return str(next(filter(None, templates), ""))

    @property
    def is_checkpoint(self) -> bool:
        return any(name.endswith((".safetensors", ".bin")) and "/" not in name for name in self.sizes)

    @cached_property
    def gguf_models(self) -> dict[str, int]:
        """The size of each GGUF model with all of its parts, by its first part."""
        is_one_file = self.model.startswith("/") and Path(self.model).is_file() and not self.is_checkpoint
        names = [
            name for name in self.sizes if is_one_file or (name.endswith(".gguf") and not NOT_THE_MODEL.search(name))
        ]
        parts = {name: [str(part) for part in hub.gguf_parts(Path(name))] for name in sorted(names)}
        return {
            name: sum(self.sizes[part] for part in own)
            for name, own in parts.items()
            if own[0] == name and all(part in self.sizes for part in own)
        }

    @property
    def projector(self) -> str:
        """A vision model's projector for llama.cpp, in 16 bits if there is a choice. Empty if it has none."""
        names = [name for name in sorted(self.sizes) if "mmproj" in name.lower() and name.endswith(".gguf")]
        return min(names, key=lambda name: not re.search(r"(?i)(?<!b)f16", name), default="")

    @cached_property
    def gguf_keys(self) -> dict[str, Any]:
        """The header of its smallest GGUF model. Its other quantizations have the same."""
        name = min(self.gguf_models, key=self.gguf_models.__getitem__)
        try:
            return gguf_header(io.BytesIO(self.read(name, HEADER_BYTES)))
        except ValueError:
            raise BadInput(f"{name} is not a GGUF file that can be read.") from None
