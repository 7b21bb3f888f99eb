"""Expected errors. Each carries its exit code, and its text gives the cause and the remedy."""

import difflib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

INTERRUPTED = 130


class SeatrialError(Exception):
    exit_code = 3

    def with_exit_code(self, code: int) -> "SeatrialError":
        self.exit_code = code
        return self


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


class NotJudged(SeatrialError):
    """A check before the boot cannot tell either way. That is noted, and the boot and its checks decide."""


class BadKey(ValueError):
    """Raised by a validator to blame a key below the table that it validates."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key
        self.others: Sequence[BadKey] = ()  # more mistakes in the same table


def raise_together(mistakes: Iterable[BadKey]) -> None:
    """Raise the first mistake, if there is one, with the rest as its `others`."""
    if found := list(mistakes):
        found[0].others = found[1:]
        raise found[0]


def closest(wrong: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    return next((by_lower[near] for near in difflib.get_close_matches(wrong.lower(), by_lower, n=1)), None)


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or else all of them."""
    if near := closest(wrong, choices := list(dict.fromkeys(choices))):
        return f"Did you mean {near!r}?"
    listed = ", ".join(choice or '""' for choice in choices)
    return f"Choose from: {listed}." if choices else "There are none to choose from."


def quoted(value: object, most_chars: int) -> str:
    """Return the value as `repr` shows it. One that is too long is cut, and keeps its closing quote or bracket."""
    whole = repr(value)
    if len(whole) <= most_chars:
        return whole
    closing = whole[-1] if whole[-1] in "'\")]}" else ""
    return whole[: most_chars - len(f"...{closing}")] + f"...{closing}"


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, or the name of its type if it has no text."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def first_problem(error: "ValidationError", whole: str) -> str:
    """Return `KEY: MESSAGE` for the first thing that is wrong. `whole` is the key for a problem of no one field."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or whole}: {first['msg']}"
