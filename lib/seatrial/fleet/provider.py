"""What a fleet's plan and apply need of anything that it rents."""

from typing import Protocol

from seatrial.fleet.change import PlannedChange


class Provider(Protocol):
    """It touches only what is in its own ledger, enters a thing there before asking for it, and audits each change."""

    def plan(self) -> tuple[dict[str, PlannedChange], list[str]]:
        """Return each step by its name, and why the plan cannot be applied. It writes nothing."""

    def apply(self, name: str, step: PlannedChange) -> str:
        """Carry out one step, and return what came of it. It raises unless the result was seen to hold."""
