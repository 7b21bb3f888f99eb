"""The `seatrial` command: the tasks of tasks.py, usable from any folder."""

import sys
from collections.abc import Sequence

from invoke import Collection, Program
from invoke.exceptions import Exit, ParseError

from seatrial import __version__, tasks
from seatrial.base.errors import BadInput, suggest
from seatrial.cli.command import report_error

# Invoke's flags for the shell commands that it runs. No task runs one.
UNUSED_FLAGS = ("command-timeout", "config", "dry", "echo", "hide", "prompt-for-sudo-password", "pty", "warn-only")


class Seatrial(Program):
    def print_columns(self, tuples: Sequence[tuple[str, str | None]]) -> None:
        super().print_columns([row for row in tuples if not row[0].rpartition("--")[2].startswith(UNUSED_FLAGS)])

    def parse_tasks(self) -> None:
        try:
            super().parse_tasks()
        except ParseError as error:  # Invoke would exit 1, which here means a failed check
            message = f"{error} See `seatrial --help`."
            if str(error).startswith("No idea what"):  # Invoke tells the unknown word only in its message
                message = self._unknown(str(error).removeprefix("No idea what ").removesuffix(" is!").strip("'"))
            raise Exit(code=report_error(message, BadInput.exit_code, "--json" in sys.argv)) from None

    def _unknown(self, word: str) -> str:
        commands = self.collection.to_contexts()
        if (command := next((context for context in commands if context.name in sys.argv), None)) is None:
            return f"Unknown command {word!r}. {suggest(word, self.collection.task_names)}"
        if not word.startswith("-"):
            return f"{command.name} takes only flags, and {word!r} is not one. See `seatrial {command.name} --help`."
        return f"{command.name} has no flag {word!r}. {suggest(word, command.flags)}"


def main() -> None:
    program = Seatrial(version=__version__, namespace=Collection.from_module(tasks), binary="seatrial")
    program.run(sys.argv)


if __name__ == "__main__":
    main()
