"""Bring the live release back in boot order, and verify that it answers. The watcher runs this after a driver has died.

    python scripts/boot_release.py

Docker restarts containers all at once, ignoring depends_on. So each lane that Seatrial did not start is stopped,
and booted again in turn. What it did start, and is still healthy, stays.
"""

import argparse
import time
from contextlib import suppress
from dataclasses import dataclass

from seatrial.base.errors import CouldNotRun
from seatrial.base.secrets import API_KEY, pinned
from seatrial.base.signals import Signals
from seatrial.box.live import Box, read_box
from seatrial.box.preflight import require_secrets
from seatrial.box.watcher import LOCK_FLAG
from seatrial.cli import command
from seatrial.rollout.session import BoxSession

DOCKER_WAIT_S = 120


@dataclass
class NothingLive(command.Result):
    release: None = None

    def text(self) -> str:
        return "No release is live, so there is nothing to boot."


def boot_release(*, for_watcher: bool = False) -> command.Result:
    with BoxSession("boot", for_watcher=for_watcher) as session:
        box = session.box = _read_box_once_docker_is_up()
        if box.live is None:
            return NothingLive()
        session.undo_added_secrets()
        with pinned(box.secrets_in_use() if for_watcher else {}):  # its own may be those of the run that died
            require_secrets(box.live, box.observed, may_drop_key=API_KEY in box.secrets_to_undo())
            session.recover()
    return session.recorded


def _read_box_once_docker_is_up() -> Box:
    deadline = time.monotonic() + DOCKER_WAIT_S
    with Signals():
        while time.monotonic() < deadline:
            with suppress(CouldNotRun):
                return read_box()
            time.sleep(1)
    return read_box()


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__)
    parser.add_argument(LOCK_FLAG, dest="for_watcher", action="store_true", help=argparse.SUPPRESS)
    return command.run_with_flags(boot_release, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
