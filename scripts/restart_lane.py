"""Restart one lane of the live release, and check it. Where there is room for two, no request waits.

    python scripts/restart_lane.py --lane chat

`--lane gateway` restarts the gateway.
"""

import argparse

from seatrial.base.console import say
from seatrial.box.watcher import LOCK_FLAG
from seatrial.cli import command
from seatrial.evidence.writer import Recorded
from seatrial.rollout.restart import Restart
from seatrial.rollout.session import BoxSession


def restart_lane(lane: str = "", *, yes: bool = False, for_watcher: bool = False) -> Recorded:
    with BoxSession(f"the restart of {lane}", yes=yes, for_watcher=for_watcher) as session:
        restart = Restart(session, lane)
        say(restart.summary())
        if restart.interrupts_users:
            session.confirm("Its users wait meanwhile. Continue?")
        restart.run()
    return session.recorded


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "yes", lane="The lane to restart, or `gateway`.")
    parser.add_argument(LOCK_FLAG, dest="for_watcher", action="store_true", help=argparse.SUPPRESS)
    return command.run_with_flags(restart_lane, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
