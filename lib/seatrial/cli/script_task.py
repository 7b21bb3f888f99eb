"""Makes an Invoke task of a script, with exactly that script's flags."""

import argparse
import importlib
import sys
from typing import Any

from invoke import Argument, Context, Exit, Task

from seatrial.base.errors import BadInput
from seatrial.cli import command
from seatrial.cli.pipeline import reject_shell_flags


class ScriptTask(Task[Any]):
    """The script has `make_parser` and `main`. It is imported only if the command line names the task."""

    def __init__(self, name: str, script: str, summary: str) -> None:
        def body(c: Context, /, **flags: Any) -> None:
            sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)  # Invoke turns it off, which slows each start
            given = {f"--{flag.replace('_', '-')}": value for flag, value in flags.items() if value is not None}
            argv = [flag if value is True else f"{flag}={value}" for flag, value in given.items() if value is not False]
            try:
                reject_shell_flags(c)
            except BadInput as error:
                raise Exit(code=command.report_error(str(error), error.exit_code, "--json" in argv)) from None
            if code := self._module().main(argv):
                raise Exit(code=code)

        body.__doc__, self.script = summary, script
        super().__init__(body, name=name, positional=[], auto_shortflags=False)

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        if self.name not in sys.argv and f"--help={self.name}" not in sys.argv:
            return []
        return [_argument(action) for action in self._module().make_parser()._actions if action.dest != "help"]

    def _module(self) -> Any:
        return importlib.import_module(f"seatrial.scripts.{self.script}")


def _argument(action: argparse.Action) -> Argument:
    name, is_switch = action.option_strings[0].removeprefix("--"), action.nargs == 0
    text = ("Required. " if action.required else "") + (action.help or "") % {"default": action.default}
    kind, default = (bool, False) if is_switch else (str, None)
    return Argument(
        names=[name], kind=kind, default=default, help=text, attr_name=name.replace("-", "_") if "-" in name else None
    )
