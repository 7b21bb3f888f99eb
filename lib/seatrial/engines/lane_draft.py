"""A lane as `init` builds it: its keys, the reason for each, and what it had to leave out."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from seatrial.base.errors import BadInput, quoted
from seatrial.spec.flags import flag_name

FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
TAKES_A_SECRET = re.compile(r"--[\w-]*(key|token|secret|password)|-hft")
STRAY_WORD = re.compile(r"(#|\.\.\.|\\)$|(\[-[\w-]+)|(--[\w-]+) ")  # a comment, a usage line, or a flag with its value
Render = Callable[[Mapping[str, Any]], list[str]]


@dataclass
class LaneDraft:
    keys: dict[str, Any] = field(default_factory=dict)  # as in the shape
    reasons: dict[str, str] = field(default_factory=dict)  # by key, such as "context" or "args.parallel"
    names: list[str] = field(default_factory=list)  # that clients give as `model`
    not_carried: list[str] = field(default_factory=list)
    to_supply: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    host: str = ""  # where the original listened
    port: int = 0
    nodes: int = 1  # as its flags gave them

    def set(self, key: str, value: Any, reason: str = "") -> None:
        """Set a key of the lane, or one of its tables' as in `args.parallel`."""
        table, dot, inner = key.partition(".")
        if dot:
            self.keys.setdefault(table, {})[inner] = value
        else:
            self.keys[key] = value
        if reason:
            self.reasons[key] = reason

    def add_flags(self, flags: Iterable["GivenFlag"], render: Render) -> None:
        """Put flags in `args`, each spelt so that `render` gives the same words again. The last of a name counts."""
        args, by_name = dict[str, Any](), dict[str, GivenFlag]()
        for flag in flags:
            if (earlier := by_name.pop(flag.name, flag)).values != flag.values:
                self.not_carried.append(f"{earlier.written}: it is given twice, and only the last is kept")
            by_name[flag.name] = flag
        for flag in by_name.values():
            if "+" in flag.written:
                self.not_carried.append(f"{flag.written}: write this list inside its flag's JSON, under `args`")
                continue
            bare = flag.written.lstrip("-")
            args[bare if render({bare: "value"})[0] == flag.written else flag.written] = _typed(flag)
        if args:
            self.keys["args"] = self.keys.get("args", {}) | args


@dataclass(frozen=True)
class GivenFlag:
    written: str  # with its dashes
    values: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return flag_name(self.written)


class CommandFlags:
    """A server's arguments, from which an engine takes the flags that have a key of their own in a shape."""

    def __init__(self, words: Iterable[str]) -> None:
        groups: list[list[str]] = [[""]]
        for word in words:
            is_secret = len(groups[-1]) == 1 and TAKES_A_SECRET.fullmatch(groups[-1][0]) and not word.startswith("--")
            if FLAG.fullmatch(word) and not is_secret:  # a key may start with a dash
                groups.append(word.split("=", 1))
            else:
                groups[-1].append(word)
        self.leading = groups[0][1:]  # the words before the first flag
        self.flags = [GivenFlag(written, tuple(values)) for written, *values in groups[1:]]

    def require_no_stray_word(self) -> None:
        for word in [*self.leading, *(value for flag in self.flags for value in flag.values)]:
            if (stray := STRAY_WORD.match(word)) and stray[3]:
                raise BadInput(f"{stray[3]} and its value are one word. Give each as an item of its own.")
            if stray:
                raise BadInput(f"`{stray[1] or stray[2]}` would reach the engine as an argument. Remove it.")

    def find(self, *names: str) -> GivenFlag | None:
        """Return the last flag with any of these names."""
        return next((flag for flag in reversed(self.flags) if flag.name in names), None)

    def take(self, *names: str) -> GivenFlag | None:
        """Remove every flag with any of these names, and return the last."""
        found = self.find(*names)
        self.flags = [flag for flag in self.flags if flag.name not in names]
        return found

    def take_value(self, *names: str) -> str:
        """Remove these flags, and return the last one's single value. It is empty if there was none."""
        if (flag := self.take(*names)) and len(flag.values) != 1:
            raise BadInput(f"{flag.written} takes one value, and has {len(flag.values)}.")
        return flag.values[0] if flag else ""

    def take_number(self, *names: str) -> int | None:
        flag, text = self.find(*names), self.take_value(*names)
        if flag and not re.fullmatch(r"-?[0-9]{1,12}", text):
            raise BadInput(f"{flag.written} takes a whole number, not {quoted(text, 40)}.")
        return int(text) if flag else None

    def leave_out(self, reasons: Mapping[str, str]) -> list[str]:
        """Remove the flags that `reasons` names, and return a line for each."""
        lines = [f"{flag.written}: {reasons[flag.name]}" for flag in self.flags if flag.name in reasons]
        self.take(*reasons)
        return lines


def _typed(flag: GivenFlag) -> Any:
    values = [_typed_value(flag, text) for text in flag.values]
    return True if not values else values[0] if len(values) == 1 else values


def _typed_value(flag: GivenFlag, text: str) -> Any:
    """Return a number or a table where the engine would get the same from it, and else the text."""
    if re.fullmatch(r"-?[1-9][0-9]{0,17}|0", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]{1,9}\.[0-9]{1,9}", text) and repr(float(text)) == text:
        return float(text)
    if not re.match(r"\{(?![{%#])", text):  # the others start a chat template
        return text
    try:
        table = json.loads(text)
    except (ValueError, RecursionError):
        raise BadInput(
            f"the value of {flag.written} is not valid JSON. "
            "If your shell took its quotes, run `seatrial init --command -` and paste the command."
        ) from None
    # TOML has no null, and limits its numbers. Such JSON stays text, and so does a long one.
    return text if len(text) > 200 or re.search(r"null|NaN|Infinity|\d{19}|\de|\\u", text) else table
