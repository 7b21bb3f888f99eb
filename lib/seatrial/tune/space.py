"""The settings that `[tune] space` spans. Pure."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Point = tuple[int, ...]  # for each key, the index of its value


@dataclass(frozen=True)
class Space:
    values: dict[str, list[Any]]  # by key. Numbers are in rising order

    @classmethod
    def of(cls, written: Mapping[str, Sequence[Any]]) -> "Space":
        return cls(
            {key: sorted(given, key=float) if _are_numbers(given) else [*given] for key, given in written.items()}
        )

    @property
    def sizes(self) -> list[int]:
        return [len(values) for values in self.values.values()]

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_ordered(self) -> list[bool]:
        """For each key, whether neighbouring values should behave alike."""
        return [_are_numbers(values) for values in self.values.values()]

    def settings(self, point: Point) -> dict[str, Any]:
        return {key: values[index] for (key, values), index in zip(self.values.items(), point, strict=True)}


def shown_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())


def _are_numbers(values: Sequence[Any]) -> bool:
    """A variable's numbers may be written as text."""
    return all(type(value) in (int, float) or (isinstance(value, str) and value.isdecimal()) for value in values)
