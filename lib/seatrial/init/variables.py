"""Expanding `$NAME` and `${NAME:-default}` as a shell or Compose would, without ever reading a secret's value.

What has no value stays in the text as a placeholder, and whatever holds one is left out of the shape.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from seatrial.base.errors import BadInput
from seatrial.init.secret_signs import is_secret_variable, may_be_secret_name

MAX_EXPANDED_CHARS = 1_000_000
MAX_NESTING = 32
NAME = r"[A-Za-z_][A-Za-z0-9_]*"
PLACEHOLDER = re.compile("\ue000(.*?)\ue001")  # private characters, which no source has


def placeholder(shown: str) -> str:
    return "\ue000" + re.sub(r"""[\s'"\\]""", "_", shown[:60]) + "\ue001"


def readable(text: str) -> str:
    return PLACEHOLDER.sub(r"\1", text)


def holds_secret_variable(text: str) -> bool:
    return any(shown.startswith("$") and may_be_secret_name(shown[1:]) for shown in PLACEHOLDER.findall(text))


@dataclass
class Variables:
    outer: Mapping[str, str]  # from outside the source
    own: dict[str, str | None] = field(default_factory=dict)  # that the source sets, or unsets
    taken: set[str] = field(default_factory=set)  # the names in `outer` that were used
    expanded_chars: int = 0

    def get(self, name: str) -> str | None:
        value = self.own.get(name, self.outer.get(name))
        if value and is_secret_variable(name, value):
            return placeholder(f"${name}")
        if value is not None and name not in self.own:
            self.taken.add(name)
        self.count(value or "")
        return value

    def count(self, value: str) -> None:
        """Count a value that is put in for its name. Values that use each other can double at every step."""
        self.expanded_chars += max(len(value), 10)
        if self.expanded_chars > MAX_EXPANDED_CHARS:
            raise BadInput(f"its variables expand past the limit of {MAX_EXPANDED_CHARS:,} characters.")

    def required(self, name: str) -> str:
        return placeholder(f"${name}") if (value := self.get(name)) is None else value

    def expand(self, text: str, depth: int = 0) -> str:
        """Expand a whole text as Compose does, where `$$` is a dollar sign."""
        parts, at = [], 0
        while (start := text.find("$", at)) >= 0:
            value, end = ("$", start + 2) if text.startswith("$$", start) else self.reference(text, start, depth)
            parts += [text[at:start], value]
            at = end
        return "".join([*parts, text[at:]])

    def reference(self, text: str, start: int, depth: int = 0) -> tuple[str, int]:
        """Return the value of the reference whose `$` is at `start`, and where it ends."""
        if bare := re.compile(NAME).match(text, start + 1):
            return self.required(bare[0]), bare.end()
        if not text.startswith("${", start):
            return "$", start + 1
        if depth > MAX_NESTING:
            raise BadInput(f"its variables are nested deeper than the limit of {MAX_NESTING}.")
        end = closing(text, start + 1, "{}")
        if not (parts := re.fullmatch(rf"({NAME}|\d)(?:(:?)([-=?+])(.*))?", text[start + 2 : end - 1], re.DOTALL)):
            return placeholder("${...}"), end
        name, counts_empty, operator, other = parts.groups()
        value = self.get(name)
        is_set = bool(value) if counts_empty else value is not None
        if operator == "+":
            return self.expand(other, depth + 1) if is_set else "", end
        if is_set:
            return value or "", end
        if operator in ("-", "=") and not (other and is_secret_variable(name, other)):
            default = self.expand(re.sub(r'^"([^"]*)"$', r"\1", other), depth + 1)
            self.own |= {name: default} if operator == "=" else {}
            return default, end
        return placeholder(f"${name}"), end


def closing(text: str, start: int, pair: str) -> int:
    """Return the index after the bracket that closes the one at `start`."""
    depth = 0
    for bracket in re.compile(f"[{re.escape(pair)}]").finditer(text, start):
        depth += 1 if bracket[0] == pair[0] else -1
        if depth == 0:
            return bracket.end()
    raise BadInput(f"a `${pair[0]}` is never closed.")
