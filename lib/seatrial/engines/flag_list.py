"""An engine's flags as its help text lists them, and what is wrong with a flag by that list."""

import re
from dataclasses import dataclass

from seatrial.base.console import plain
from seatrial.base.errors import closest, quoted, suggest

ENTRY = re.compile(r" {0,2}(--?[A-Za-z].*?)(?:(?<=[^,\s]) {2,}.*)?")  # its spellings, then its description
SPELLING = re.compile(r"(?:^|, +)(--?[A-Za-z][\w-]*)")


@dataclass(frozen=True)
class CommandLine:
    """How an engine reads its flags, and how to ask it about them without starting it."""

    help_flag: str  # after other flags, it parses those first, and loads nothing
    always_listed: str  # a flag by which the engine's own full list is told from a wrapper's or a short one
    parse_error: str  # the pattern of its complaint about a flag
    variable_error: str | None = None  # the same about a variable that stands for a flag
    acts_while_parsing: tuple[str, ...] = ()  # flags that are left out when it is asked, each with its value
    is_argparse: bool = False  # it takes the start of a flag for the flag, and lists every choice in braces
    needs_gib: float = 0.5  # of the host's memory, to answer
    is_quick: bool = True  # enough for `plan` to ask its parser too


def read_flag_list(text: str) -> dict[str, str]:
    """Return each spelling of each flag, with the placeholder of its value. A switch's is empty."""
    listed: dict[str, str] = {}
    for line in plain(text).splitlines():
        if entry := ENTRY.fullmatch(line.rstrip()):
            placeholder = SPELLING.split(entry[1])[-1].strip()
            listed |= dict.fromkeys(SPELLING.findall(entry[1]), placeholder)
    return listed


def flag_problem(words: list[str], listed: dict[str, str], rules: CommandLine, *, has_plugins: bool) -> str | None:
    """Say what is wrong with one flag and its values, if the list shows anything."""
    written, equals, attached = words[0].partition("=")
    values = [attached] if equals else words[1:]
    flag, dot, _ = written.partition(".")
    flag = flag.replace("_", "-") if flag.startswith("--") else flag
    if flag not in listed:
        if rules.is_argparse and (re.match(r"-O", flag) or sum(name.startswith(flag) for name in listed) == 1):
            return None
        return f"the engine has no flag {written}. {_suggestion(flag, listed)}".rstrip()
    placeholder = listed[flag]
    if values and not placeholder:
        return f"{flag} takes no value. Write true or false, without quotes."
    is_optional = placeholder.startswith("[") and "|" not in placeholder
    if placeholder and not values and not is_optional:
        return f"{flag} needs a value: {placeholder:.60}"
    if rules.is_argparse and len(values) > 1 and " " not in placeholder:
        return f"{flag} takes one value, not a list."
    if rules.is_argparse and not (dot or has_plugins) and (choices := re.match(r"\{([^}]*)\}", placeholder)):
        known = choices[1].split(",")
        for value in values:
            if _loosely(value) not in map(_loosely, known):
                return f"{flag} cannot be {quoted(value, 60)}. {suggest(value, known)}"
    return None


def _loosely(choice: str) -> str:
    return choice.lower().replace("-", "_")  # as vLLM reads some of them


def _suggestion(flag: str, listed: dict[str, str]) -> str:
    name = flag.lstrip("-")
    if name.startswith("no-") and (placeholder := listed.get(f"--{name[3:]}", listed.get(f"-{name[3:]}"))) is not None:
        return f"{name[3:]} takes a value: {placeholder:.60}" if placeholder else "Leave it out to keep it off."
    by_name = {spelling.lstrip("-"): spelling for spelling in listed}
    near = name if name in by_name else closest(name, by_name)
    return f"Did you mean {by_name[near]}?" if near else ""
