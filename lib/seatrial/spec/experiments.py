"""The tables of a shape that say how its lanes are compared and tuned: `[ab]` and `[tune]`."""

import json
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from seatrial.base.errors import BadKey
from seatrial.base.tomlfile import Table

Metric = Literal["decode_tps", "ttft_s", "output_tps", "agentic_wall_s", "goodput_rps"]
Milliseconds = Annotated[float, Field(gt=0)]

MAX_AB_ROUNDS = 100
MAX_AB_HOURS = 1000
MAX_TRIALS = 200
MAX_COMBINATIONS = 20_000
MERGED_TABLES = ("args", "env", "memory")  # an arm changes these key by key


class SLO(Table):
    ttft_ms: Milliseconds | None = None
    tpot_ms: Milliseconds | None = None
    e2e_ms: Milliseconds | None = None


class AB(Table):
    min_gain: float = Field(default=0.10, gt=0, lt=1)
    deciding: list[Metric] = Field(default=["decode_tps"], min_length=1)
    depth_tokens: Annotated[int, Field(ge=200)] | None = None
    max_hours: float = Field(default=4, gt=0, le=MAX_AB_HOURS)
    rounds: int = Field(default=8, ge=1, le=MAX_AB_ROUNDS)
    gen_tokens: int = Field(default=128, ge=16)
    concurrency: int = Field(default=2, ge=1, le=1000)
    max_kl: Annotated[float, Field(ge=0)] | None = None
    max_accuracy_loss: float | None = Field(default=None, gt=0, lt=1)
    accuracy_args: list[str] = Field(default_factory=list)
    questions: str = ""
    max_quality_loss: float | None = Field(default=None, gt=0, lt=1)
    slo: SLO = SLO()
    traffic: str = ""

    def own_mistakes(self) -> Iterator[BadKey]:
        if "goodput_rps" in self.deciding and self.slo == SLO():
            yield BadKey("ab.slo", "goodput_rps needs a latency target. Add a line such as `slo = { ttft_ms = 2000 }`.")
        if self.max_quality_loss is not None and not self.questions:
            yield BadKey("ab.max_quality_loss", "it is a loss on `questions`. Name that file, or remove this key.")


def _with_dotted_keys(space: Any) -> Any:
    """Read `args.parallel = [...]` without quotes, which TOML takes for a table, as it is read with them."""
    if not isinstance(space, dict):
        return space
    flat = {}
    for key, value in space.items():
        inner = value.items() if isinstance(value, dict) and key in MERGED_TABLES else [("", value)]
        for name, values in inner:
            if (dotted := f"{key}.{name}".removesuffix(".")) in flat:
                raise ValueError(f"{dotted!r} is given twice. Keep one.")
            flat[dotted] = values
    return flat


class Tune(Table):
    lane: str = ""
    space: Annotated[dict[str, list[Any]], BeforeValidator(_with_dotted_keys)] = Field(default_factory=dict)
    max_trials: int = Field(default=20, ge=2, le=MAX_TRIALS)
    max_hours: float = Field(default=4, gt=0, le=MAX_AB_HOURS)

    def own_mistakes(self) -> Iterator[BadKey]:
        for key, values in self.space.items():
            if not values or len({json.dumps(value, default=str) for value in values}) < len(values):
                yield BadKey(f"tune.space.{key}", "list the values to try, each of them once.")
        if (count := math.prod(map(len, self.space.values()))) > MAX_COMBINATIONS:
            yield BadKey("tune.space", f"it has {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}.")


def as_arm(lane: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the arm that has these values for keys of `[tune] space`."""
    arm: dict[str, Any] = {"lane": lane}
    for key, value in settings.items():
        table, _, name = key.partition(".")
        if name and table in MERGED_TABLES:
            arm.setdefault(table, {})[name] = value
        else:
            arm[key] = value
    return arm
