"""The `seatrial` command: the tasks of tasks.py, usable from any folder."""

import sys

from invoke import Collection, Program
from invoke.exceptions import Exit, ParseError

from seatrial import __version__, tasks
from seatrial.errors import BadInput


class Seatrial(Program):
    def parse_tasks(self) -> None:
        try:
            super().parse_tasks()
        except (ParseError, ValueError) as error:  # Invoke would exit 1, which here means a failed check
            raise Exit(f"error: {error} See `seatrial --help`.", BadInput.exit_code) from None


def main() -> None:
    program = Seatrial(version=__version__, namespace=Collection.from_module(tasks), binary="seatrial")
    program.run(sys.argv)


if __name__ == "__main__":
    main()
