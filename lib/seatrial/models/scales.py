"""kv_scales.json, and mjolnir's form of it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from seatrial.base.errors import BadInput, first_problem
from seatrial.base.files import read_json

FILE = "kv_scales.json"
MJOLNIR_FILE = "kv_scales.mjolnir.json"
MJOLNIR = "mjolnir.kv_scales/2"
MAX_MIB = 64
FP8_MAX, E2M3_MAX = 448.0, 7.5
LEAST_AMAX = 1e-6  # a channel that is always zero still needs a scale to divide by
SIDES = ("k", "v")
Stored = TypeVar("Stored", bound=BaseModel)


def _rectangular(rows: list[list[float]]) -> list[list[float]]:
    if len({len(row) for row in rows}) != 1 or not rows[0]:
        raise ValueError("each head needs the same number of channels")
    return rows


Grid = Annotated[list[list[float]], AfterValidator(_rectangular)]  # by KV head and channel
Magnitudes = Annotated[list[list[Annotated[float, Field(ge=0)]]], AfterValidator(_rectangular)]
Steps = Annotated[list[list[Annotated[float, Field(gt=0)]]], AfterValidator(_rectangular)]


class Finite(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Rotated(Finite):
    """How a head is stored in e2m3: `(values * balance) @ hadamard` is `centre + scale * code`."""

    balance: Steps
    centre: Grid
    scale: Steps


class Side(Finite):
    """K after RoPE, or V, of one layer."""

    amax: Magnitudes
    centre: Grid  # with `scale`, e2m3 without the rotation. It is served only where there is no `rotated`
    scale: Steps
    rotated: Rotated | None = None

    @classmethod
    def by_amax(cls, amax: list[list[float]]) -> Side:
        scale = [[max(peak, LEAST_AMAX) / E2M3_MAX for peak in head] for head in amax]
        return cls(amax=amax, centre=[[0.0] * len(head) for head in amax], scale=scale)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.amax), len(self.amax[0])

    @property
    def fp8_scale(self) -> float:
        return max(*map(max, self.amax), LEAST_AMAX) / FP8_MAX

    @model_validator(mode="after")
    def _is_one_shape(self) -> Side:
        grids = [self.centre, self.scale, *(dict(self.rotated).values() if self.rotated else ())]
        if any((len(grid), len(grid[0])) != self.shape for grid in grids):
            raise ValueError("amax, balance, centre and scale differ in shape")
        return self


class Layer(BaseModel):
    k: Side
    v: Side


class Scales(Finite):
    format: Literal["seatrial.kv_scales"] = "seatrial.kv_scales"
    version: Literal[1] = 1
    model: str
    fingerprint: str  # of the checkpoint that they may be served with
    measured_on: str  # that model, or the one that it was quantized from
    tokens: int
    context: int | None  # they were measured at positions below it
    max_kl: float
    kl: dict[str, float]  # by format, on held-out text
    layers: dict[int, Layer] = Field(min_length=1)

    def sides(self) -> dict[tuple[int, str], Side]:
        return {(number, side): getattr(layer, side) for number, layer in self.layers.items() for side in SIDES}

    @property
    def is_rotated(self) -> bool:
        return all(side.rotated for side in self.sides().values())

    @model_validator(mode="after")
    def _is_one_scheme(self) -> Scales:
        if not self.is_rotated and any(side.rotated for side in self.sides().values()):
            raise ValueError("only some of its layers have `rotated`")
        return self


class Amax(Finite):
    k: Magnitudes
    v: Magnitudes


class Mjolnir(BaseModel):
    format: Literal["mjolnir.kv_scales/2"] = "mjolnir.kv_scales/2"
    model: str = ""
    tokens: int = 0
    amax: dict[str, Amax] = Field(min_length=1)

    @classmethod
    def of(cls, scales: Scales, names: Mapping[int, str]) -> Mjolnir:
        amax = {names[number]: Amax(k=layer.k.amax, v=layer.v.amax) for number, layer in scales.layers.items()}
        return cls(model=scales.model, tokens=scales.tokens, amax=amax)

    @property
    def layers(self) -> dict[int, Layer]:
        """The layers by number, without a drafter's. The file's keys are vLLM's names for them."""
        return {
            int(match[1]): Layer(k=Side.by_amax(amax.k), v=Side.by_amax(amax.v))
            for name, amax in self.amax.items()
            if "mtp" not in name and (match := re.search(r"(?:^|\.)(\d{1,6})(?:\.|$)", name))
        }


def read_scales(path: Path) -> Scales:
    data = read_json(path, MAX_MIB)
    if data.get("format") == MJOLNIR:
        raise BadInput(f"{path}: it is in mjolnir's form, which names no weights. Run kv_calibrate --import on it.")
    return _validated(Scales, data, path)


def read_either(path: Path) -> Scales | Mjolnir:
    data = read_json(path, MAX_MIB)
    is_mjolnir = str(data.get("format")).startswith("mjolnir")
    return _validated(Mjolnir, data, path) if is_mjolnir else _validated(Scales, data, path)


def _validated(model: type[Stored], data: dict[str, Any], path: Path) -> Stored:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = first_problem(error, "layers")
        raise BadInput(f"{path}: {problem}. It is not a scales file that this Seatrial reads.") from None
