"""Makes an Invoke task of a function that returns a result."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from invoke import Argument, Collection, Context, Exit, Task

from seatrial.base.errors import BadInput
from seatrial.cli import command

CONTEXT = inspect.Parameter("c", inspect.Parameter.POSITIONAL_ONLY)
JSON_FLAG = inspect.Parameter("json", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=False)


class Number(Argument):
    def set_value(self, value: Any, cast: bool = True) -> None:
        try:
            super().set_value(value, cast)
        except ValueError:  # Invoke would show a traceback
            message = f"--{self.names[0]}: {value!r} is not a valid number."
            raise Exit(code=command.report_error(message, BadInput.exit_code, "--json" in sys.argv)) from None


class Pipeline(Task[Any]):
    job: Callable[..., command.Result]  # takes the flags and returns the result, so that a script can run its task

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        return [
            Number(names=flag.names, kind=flag.kind, default=flag.default, help=flag.help, attr_name=flag.attr_name)
            if flag.kind in (int, float)
            else flag
            for flag in super().get_arguments(ignore_unknown_help)
        ]


def pipeline(function: Callable[..., command.Result]) -> Pipeline:
    """Make a task that prints the function's result, as JSON with --json, and exits with the result's code.

    A line `--FLAG: TEXT` in the function's docstring is that flag's help, where the shared one does not fit.
    """
    signature = own = inspect.signature(function)
    if all(parameter.default is not parameter.empty for parameter in own.parameters.values()):  # it takes no context
        keywords_last = sorted([*own.parameters.values(), JSON_FLAG], key=lambda parameter: parameter.kind)
        signature = inspect.Signature([CONTEXT, *keywords_last])

    @functools.wraps(function)
    def body(c: Context, /, *args: Any, **flags: Any) -> None:
        sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)  # Invoke turns it off, which slows each start
        given = signature.bind(c, *args, **flags).arguments

        def job() -> command.Result:
            reject_shell_flags(c)
            return function(**{name: value for name, value in given.items() if name in own.parameters})

        if code := command.run(job, given.get("json", False)):
            raise Exit(code=code)

    vars(body)["__signature__"] = signature  # Invoke reads the flags from it
    parameters = list(signature.parameters.values())[1:]
    texts = command.HELP | dict(re.findall(r"^\s*--([\w-]+): (.+)$", function.__doc__ or "", re.MULTILINE))
    helps = {parameter.name: _help(parameter, texts[parameter.name.replace("_", "-")]) for parameter in parameters}
    body.__doc__ = re.split(r"\s+--[\w-]+: ", function.__doc__ or "")[0]
    task = Pipeline(body, help=helps, iterable=[p.name for p in parameters if _is_repeated(p)], auto_shortflags=False)
    task.job = function
    return task


def reject_shell_flags(c: Context) -> None:
    """Reject Invoke's flags for shell commands. No task runs one, and ignoring them would mislead."""
    if c.config.run.dry:
        raise BadInput("There is no --dry, and nothing was done. `plan` and `fleet.plan` show what would change.")
    if c.config.timeouts.command:
        raise BadInput("There is no --command-timeout, and nothing was done. A shape holds its own time limits.")


def _is_repeated(parameter: inspect.Parameter) -> bool:
    return parameter.name in command.REPEATED and not isinstance(parameter.default, str)


def _help(parameter: inspect.Parameter, text: str) -> str:
    """Add what Invoke leaves out of a flag's help: its default, and that a number or a repeated flag takes a value."""
    kind = type(parameter.default)
    takes = "Takes a number. " if kind is float else "Takes a value. " if _is_repeated(parameter) else ""
    return takes + text + (f" Default: {parameter.default:g}." if kind in (int, float) and parameter.default else "")


def collection(names: Mapping[str, Any], *groups: str) -> Collection:
    """Collect every task among `names`. `research_init` becomes `research.init` if `research` is one of the groups."""
    root, inner = Collection(), {group: Collection(group) for group in groups}
    for name, task in names.items():
        group, _, rest = name.partition("_")
        if isinstance(task, Task):
            inner.get(group, root).add_task(task, rest if group in inner else name)
    for subcollection in inner.values():
        root.add_collection(subcollection)
    return root
