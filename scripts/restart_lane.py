"""Restart one lane of the live release, and check it. Where there is room for two, no request waits.

    python scripts/restart_lane.py --lane chat

`--lane gateway` restarts the gateway. A lane's replicas restart one at a time, and `--lane chat.R1` restarts one alone.
"""

import argparse

from seatrial.base.console import say
from seatrial.box.live import read_box
from seatrial.box.watcher import LOCK_FLAG
from seatrial.cli import command
from seatrial.evidence.writer import Recorded
from seatrial.rollout.restart import Restart
from seatrial.rollout.session import BoxSession
from seatrial.spec.replicas import lane_name, replica_name, split_replica_name


def restart_lane(lane: str = "", *, yes: bool = False, for_watcher: bool = False) -> Recorded:
    *first, last = [lane] if for_watcher else _replicas_meant(lane)
    for name in first:
        if (recorded := _restart(name, yes=yes, for_watcher=False)).verdict != "pass":
            return recorded
        say(recorded.outcome)
    return _restart(last, yes=yes, for_watcher=for_watcher)


def _replicas_meant(lane: str) -> list[str]:
    """Return those that do not serve first, so that the lane never loses its last."""
    box = read_box()
    if box.live is None or lane != lane_name(lane) or len(replicas := box.live.replicas_of(lane)) < 2:
        return [replica_name(*split_replica_name(lane))]
    return sorted(replicas, key=lambda name: name in box.instances and box.instances[name].healthy)


def _restart(name: str, *, yes: bool, for_watcher: bool) -> Recorded:
    with BoxSession(f"the restart of {name}", yes=yes, for_watcher=for_watcher) as session:
        restart = Restart(session, name)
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
