"""Makes an Invoke task of a function that returns a result."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from invoke import Exit, Task

from seatrial import command


def pipeline(function: Callable[..., command.Result]) -> Task[Any]:
    """The task prints the result, as JSON if its `json` flag is set, and exits with the result's code."""

    @functools.wraps(function)
    def body(*args: Any, **flags: Any) -> None:
        if code := command.run(lambda: function(*args, **flags), flags.get("json", False)):
            raise Exit(code=code)

    names = list(inspect.signature(function).parameters)[1:]
    helps = {name: command.HELP[name.replace("_", "-")] for name in names}
    return Task(body, help=helps, auto_shortflags=False)
