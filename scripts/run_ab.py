"""Decide between arms of a lane by measuring them in turn, and restore what was live. The steps are in tasks.py.

    python scripts/run_ab.py --arms q8,q4

The first arm is the incumbent. Run the same command again to resume an A/B that was cut short.
"""

from seatrial import tasks
from seatrial.ab.request import ABRequest, Compared
from seatrial.cli import command


def run_ab(contest: ABRequest, *, yes: bool = False) -> Compared:
    return tasks.compare_arms(contest, yes=yes)


def main(argv: list[str] | None = None) -> int:
    flags = ("arms", "shape", "board", "runtime", "adopt", "waive", "reason", "approver", "yes", "detach")
    parser = command.parser(__doc__, *flags)
    for flag, kind in (("depth", int), ("rounds", int), ("max-hours", float)):
        parser.add_argument(f"--{flag}", type=command.number(kind, 0), default=0, help=command.HELP[flag])
    return command.run_with_flags(tasks.ab.job, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
