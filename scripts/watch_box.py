"""Keep the live release serving: restart what dies or hangs, and wake lanes on demand. It runs in the foreground.

    python scripts/watch_box.py

A rollout starts it in the background, and `down` ends it. Run by hand or by systemd, it replaces the one that runs.
"""

import argparse
import os
from dataclasses import dataclass
from typing import BinaryIO

from seatrial.base.cluster import require_box
from seatrial.base.console import say
from seatrial.base.errors import BadInput
from seatrial.base.signals import Signals
from seatrial.box.state import load_state
from seatrial.box.watcher import LOCK_FLAG, Successor, is_watched, take_watchers_place, watchers_secrets, write_pid
from seatrial.cli import command
from seatrial.render.store import load_release
from seatrial.watch.loop import Watcher


@dataclass
class Watched(command.Result):
    ended: str

    def text(self) -> str:
        return f"The watcher has ended. {self.ended}"


def watch_box(*, or_boot: bool = False, has_lock: bool = False) -> command.Result:
    require_box("`watch`")
    if has_lock:
        return _watch(os.fdopen(0, "a+b", buffering=0))
    live = load_release(digest) if (digest := load_state().live) else None
    if live and is_watched(live):
        os.environ.update(watchers_secrets(live))
        lock = take_watchers_place()
        write_pid(lock, os.getpid())
        say(f"Watching {live.title}.")
        return _watch(lock)
    if or_boot:
        from seatrial.scripts.boot_release import boot_release

        return boot_release()
    if live is None:
        raise BadInput("No release is live, so there is nothing to watch. `seatrial rollout` makes one.")
    why = "has watch.enabled = false" if live.has_routes_file else "is from an earlier Seatrial"
    raise BadInput(f"{live.title} {why}. Roll out a shape that has a watcher.")


def _watch(lock: BinaryIO) -> Watched:
    with lock, Signals():
        try:
            return Watched(Watcher(Successor(lock)).run())
        except KeyboardInterrupt:
            return Watched("It was told to.")


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--or-boot", action="store_true", help="If the live release has no watcher, boot it once.")
    parser.add_argument(LOCK_FLAG, dest="has_lock", action="store_true", help=argparse.SUPPRESS)
    return command.run_with_flags(watch_box, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
