"""One line of a fleet's plan."""

from dataclasses import dataclass, field
from typing import Any, Literal

Action = Literal["keep", "add", "change", "remove", "unknown", "unmet"]
CHANGING = ("add", "change", "remove")  # the actions that an apply carries out
OPEN = ("unknown", "unmet")  # those that it can do nothing about


@dataclass(frozen=True)
class PlannedChange:
    """What a plan says of one host, pod or service."""

    action: Action
    reasons: list[str]
    facts: dict[str, Any] = field(default_factory=dict)  # a saved plan holds only while these do
    drift: list[str] = field(default_factory=list)

    def line(self, name: str) -> str:
        reasons = [*self.reasons, *(f"drift: {difference}" for difference in self.drift)]
        return f"{self.action:<8}{name}: " + f"\n{'':<10}".join(reasons)
