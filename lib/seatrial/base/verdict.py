"""Checks, and the one rule that turns them into a verdict."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["pass", "fail", "inconclusive"]
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}


@dataclass(frozen=True)
class Finding:
    """What a check found, before it is given its name."""

    verdict: Verdict
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)

    def named(self, name: str) -> Check:
        return Check(name, self.verdict, self.detail, self.figures)


@dataclass(frozen=True)
class Check:
    name: str  # LANE.CHECK, or a bare name for the whole box
    verdict: Verdict
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    waived: bool = False  # it did not pass, and a waiver covers it

    @property
    def heading(self) -> str:
        return f"{self.verdict.upper():<4}{' (waived)' if self.waived else ''}  {self.name}:"

    def __str__(self) -> str:
        return f"{self.heading} {self.detail}"


def passes_if(condition: bool) -> Verdict:
    return "pass" if condition else "fail"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Combine verdicts. A pass needs at least one verdict, and nothing but passes."""
    seen = set(verdicts)
    if "fail" in seen:
        return "fail"
    return "pass" if seen == {"pass"} else "inconclusive"


def overall(checks: Iterable[Check]) -> Verdict:
    return worst(check.verdict for check in checks if not check.waived)
