"""Stop every lane and the gateway. Releases, downloads and evidence stay.

python scripts/stop_release.py --yes
"""

from __future__ import annotations

import sys
from dataclasses import dataclass

from seatrial import command
from seatrial.board import RuntimeName
from seatrial.console import confirm
from seatrial.runtimes import RUNTIMES, observe_all
from seatrial.state import load_state, locked


@dataclass
class Stopped(command.Result):
    stopped: list[str]

    def text(self) -> str:
        return f"Stopped {', '.join(self.stopped)}." if self.stopped else "Nothing was running."


def stop_release(*, yes: bool = False) -> Stopped:
    with locked("down"):
        state = load_state()
        runtimes: list[RuntimeName] = [*state.runtimes, "process"]  # looking for processes needs nothing
        observed = sorted(observe_all(runtimes), key=lambda seen: seen.started_at or "", reverse=True)
        if observed and not yes:
            confirm(f"This stops {', '.join(seen.name for seen in observed)}. Go on?")
        for seen in observed:
            RUNTIMES[seen.runtime].stop(seen.name)
        for name in runtimes:
            RUNTIMES[name].clean()
        state.live, state.runtimes = None, []
        state.save()
    return Stopped([seen.name for seen in observed])


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "yes").parse_args(argv)
    return command.run(lambda: stop_release(yes=args.yes), args.json)


if __name__ == "__main__":
    sys.exit(main())
