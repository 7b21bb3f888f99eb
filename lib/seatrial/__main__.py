"""The `seatrial` command: the tasks of tasks.py, usable from any folder."""

import sys

from invoke import Collection, Program
from invoke.exceptions import Exit, ParseError

from seatrial import __version__, tasks
from seatrial.command import report_error
from seatrial.errors import BadInput


class Seatrial(Program):
    def parse_tasks(self) -> None:
        try:
            super().parse_tasks()
        except ParseError as error:  # Invoke would exit 1, which here means a failed check
            message = f"{error} See `seatrial --help`."
            raise Exit(code=report_error(message, BadInput.exit_code, "--json" in sys.argv)) from None


def main() -> None:
    program = Seatrial(version=__version__, namespace=Collection.from_module(tasks), binary="seatrial")
    program.run(sys.argv)


if __name__ == "__main__":
    main()
