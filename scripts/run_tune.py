"""Search a shape's `[tune] space` for better settings of a lane, and restore what was live. The steps are in tasks.py.

    python scripts/run_tune.py --shape my-box.toml --adopt

Run the same command again to resume a run that was cut short. It needs the `tune` extra.
"""

from seatrial import tasks
from seatrial.cli import command


def main(argv: list[str] | None = None) -> int:
    flags = ("shape", "board", "runtime", "adopt", "waive", "reason", "approver", "yes", "detach")
    return command.run_with_flags(tasks.tune.job, command.parser(__doc__, *flags).parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
