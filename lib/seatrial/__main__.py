"""The `seatrial` command: the tasks of tasks.py, usable from any folder."""

import io
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from invoke import Collection, Program
from invoke.exceptions import Exit, ParseError

from seatrial import __version__, tasks
from seatrial.base.console import show
from seatrial.base.errors import BadInput, suggest
from seatrial.cli.command import report_error

# By what the user is doing. `fleet` stands for each task of that prefix.
GROUPS = {
    "Every day": ("init", "plan", "rollout", "status", "logs", "top", "restart", "rollback", "down"),
    "Measure and compare": ("load", "needle", "quality", "ab", "tune", "accept", "report"),
    "Look after the box": ("doctor", "follow", "keys", "prune", "unit", "watch", "schema"),
    "Improve a model": ("calibrate", "adapt"),
    "Run several boxes": ("fleet", "mcp", "wave", "attach", "manifests"),
    "Tune the decode kernel": ("research",),
}
USAGE = """Usage: seatrial COMMAND [FLAGS]

Start with `seatrial init --model NAME`. `seatrial COMMAND --help` lists a command's flags, and each takes --json."""
# Invoke's flags for the shell commands that it runs. No task runs one.
UNUSED_FLAGS = ("command-timeout", "config", "dry", "echo", "hide", "prompt-for-sudo-password", "pty", "warn-only")


class Seatrial(Program):
    def print_help(self) -> None:
        names, lines = list(self.collection.task_names), [USAGE]
        for heading, words in GROUPS.items():
            own = [name for word in words for name in names if name.partition(".")[0] == word]
            summaries = [(name, (self.collection[name].__doc__ or "").partition("\n")[0]) for name in own]
            lines += ["", f"{heading}:", *_columns(summaries, max(map(len, names)))]
        flags = self.initial_context.help_tuples()
        flags = [row for row in flags if not row[0].rpartition("--")[2].startswith(UNUSED_FLAGS)]
        show("\n".join([*lines, "", "Flags before the command:", *_columns(flags, max(len(row[0]) for row in flags))]))

    def print_task_help(self, name: str) -> None:
        with redirect_stdout(io.StringIO()) as text:  # Invoke's own print gives a traceback after `| head`
            super().print_task_help(name)
        show(text.getvalue().rstrip())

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


def _columns(rows: Sequence[tuple[str, str | None]], name_width: int) -> Iterator[str]:
    width, indent = max(shutil.get_terminal_size((120, 24)).columns, name_width + 30), " " * (name_width + 4)
    for name, text in rows:
        yield from textwrap.wrap(
            text or "", width, initial_indent=f"  {name}".ljust(len(indent)), subsequent_indent=indent
        )


def main() -> None:
    program = Seatrial(version=__version__, namespace=Collection.from_module(tasks), binary="seatrial")
    program.run(sys.argv)


if __name__ == "__main__":
    main()
