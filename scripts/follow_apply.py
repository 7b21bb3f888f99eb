"""Show a detached apply of a fleet until it ends, and exit as it did.

    python scripts/follow_apply.py [--run ID]

Ctrl-C stops only the following.
"""

from seatrial.base.console import say
from seatrial.cli import command
from seatrial.fleet.detached import LAST, ApplyProgress, find_run, is_result, log_of, progress_of


def follow_apply(run: str = "") -> ApplyProgress:
    run = find_run(run or LAST)
    with log_of(run).open(encoding="utf-8", errors="replace") as log:
        while True:
            progress = progress_of(run, 0.5)
            for line in log.read().splitlines():
                if not is_result(line):
                    say(line)
            if progress.state != "running":
                return progress


def main(argv: list[str] | None = None) -> int:
    return command.run_with_flags(follow_apply, command.parser(__doc__, "run").parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
