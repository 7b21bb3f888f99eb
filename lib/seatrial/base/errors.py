"""Expected errors. Each carries its exit code, and its text gives the cause and the remedy."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

INTERRUPTED = 130


class SeatrialError(Exception):
    exit_code = 3


class CheckFailed(SeatrialError):
    exit_code = 1


class BadInput(SeatrialError):
    exit_code = 2


class CouldNotRun(SeatrialError):
    """Something outside the shape stood in the way: the network, the disk, Docker."""

    exit_code = 3


class NeedsPerson(SeatrialError):
    exit_code = 4


class Rejected(SeatrialError):
    """A check did not pass. It is in the evidence already."""


class BadKey(ValueError):
    """Raised by a validator to blame a key below the table that it validates."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}." if by_lower else "There are none to choose from."
