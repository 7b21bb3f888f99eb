"""A PEFT adapter's folder: its hash, and the gate's verdict that lies beside its weights."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from seatrial.base.errors import BadInput
from seatrial.base.files import content_hash, file_hash, read_json
from seatrial.base.verdict import Check, Verdict
from seatrial.models.checkpoint import read_header

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
METRICS, TRAINED, GATE = "peft_metrics.json", "trained.json", "gate.json"
BEYOND_LORA = ("use_dora", "modules_to_save", "alpha_pattern", "rank_pattern", "lora_bias", "alora_invocation_tokens")


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    hash: str
    config: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> AdapterFolder:
        if missing := [name for name in (CONFIG, WEIGHTS) if not (path / name).is_file()]:
            raise BadInput(f"{path}: not an adapter's folder, since it has no {missing[0]}. peft_train writes one.")
        config = read_json(path / CONFIG, 16)
        if config.get("peft_type") != "LORA" or not all(_is_positive(config.get(key)) for key in ("r", "lora_alpha")):
            raise BadInput(f"{path / CONFIG}: not a LoRA adapter with a rank and an alpha.")
        if beyond := [key for key in BEYOND_LORA if config.get(key)]:
            raise BadInput(f"{path / CONFIG}: {beyond[0]}: the engines serve plain LoRA only. Train it without.")
        read_header(path / WEIGHTS)
        return cls(path, content_hash([file_hash(path / CONFIG), file_hash(path / WEIGHTS)]), config)

    @property
    def rank(self) -> int:
        return int(self.config["r"])


class Witness(BaseModel):
    """A prompt after which the adapter and its base expect different tokens."""

    tokens: list[int]
    base: dict[str, float]
    adapter: dict[str, float]


class Gate(BaseModel):
    version: Literal[1] = 1
    verdict: Verdict
    date: str
    model: str
    base: str
    adapter: str
    data: str
    checks: list[Check]
    witnesses: list[Witness]


def read_gate(folder: Path) -> Gate | None:
    if not (folder / GATE).exists():
        return None
    try:
        return Gate.model_validate(read_json(folder / GATE, 64))
    except ValidationError:
        raise BadInput(f"{folder / GATE}: damaged, or from a newer Seatrial. Run eval_gate again.") from None


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < 2**20
