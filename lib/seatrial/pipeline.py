"""Makes an Invoke task of a function that returns a result."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from invoke import Argument, Collection, Exit, Task

from seatrial import command
from seatrial.errors import BadInput


class Number(Argument):
    def set_value(self, value: Any, cast: bool = True) -> None:
        try:
            super().set_value(value, cast)
        except ValueError:  # Invoke would show a traceback
            raise Exit(f"error: --{self.names[0]}: {value!r} is not a valid number.", BadInput.exit_code) from None


class Pipeline(Task[Any]):
    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        return [
            Number(names=each.names, kind=each.kind, default=each.default, help=each.help, attr_name=each.attr_name)
            if each.kind in (int, float)
            else each
            for each in super().get_arguments(ignore_unknown_help)
        ]


def pipeline(function: Callable[..., command.Result]) -> Task[Any]:
    """The task prints the result, as JSON if its `json` flag is set, and exits with the result's code.

    A line `--FLAG: TEXT` in the function's docstring is that flag's help, where the shared one does not fit.
    """

    @functools.wraps(function)
    def body(*args: Any, **flags: Any) -> None:
        if code := command.run(lambda: function(*args, **flags), flags.get("json", False)):
            raise Exit(code=code)

    names = list(inspect.signature(function).parameters)[1:]
    own = dict(re.findall(r"^\s*--([\w-]+): (.+)$", function.__doc__ or "", re.MULTILINE))
    helps = {name: (command.HELP | own)[name.replace("_", "-")] for name in names}
    body.__doc__ = re.split(r"\s+--[\w-]+: ", function.__doc__ or "")[0]
    return Pipeline(body, help=helps, iterable=list(command.REPEATED), auto_shortflags=False)


def collection(names: Mapping[str, Any], *groups: str) -> Collection:
    """Every task among `names`. `research_init` becomes `research.init` if `research` is one of the groups."""
    root, inner = Collection(), {group: Collection(group) for group in groups}
    for name, task in names.items():
        group, _, rest = name.partition("_")
        if isinstance(task, Task):
            inner.get(group, root).add_task(task, rest if group in inner else name)
    for each in inner.values():
        root.add_collection(each)
    return root
