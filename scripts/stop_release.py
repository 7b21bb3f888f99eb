"""Stop every lane and the gateway. Releases, downloads and evidence stay.

python scripts/stop_release.py --yes
"""

from dataclasses import dataclass

from seatrial.base.console import confirm
from seatrial.base.errors import NeedsPerson
from seatrial.box.state import State, load_state, locked
from seatrial.cli import command
from seatrial.runtimes import RUNTIMES, observe_all


@dataclass
class Stopped(command.Result):
    stopped: list[str]

    def text(self) -> str:
        return f"Stopped {', '.join(self.stopped)}." if self.stopped else "Nothing was running."


def stop_release(*, yes: bool = False) -> Stopped:
    with locked("down"):
        try:
            state = load_state()
        except NeedsPerson:  # `down` is the way out of a damaged state
            state = State()
        observed = observe_all(state.runtimes, if_present=RUNTIMES)
        observed.sort(key=lambda seen: seen.started_at or "", reverse=True)
        if observed and not yes:
            confirm(f"This stops {', '.join(seen.name for seen in observed)}. Continue?")
        for seen in observed:
            RUNTIMES[seen.runtime].stop(seen.name)
        for name in {*state.runtimes, *(seen.runtime for seen in observed)}:
            RUNTIMES[name].clean()
        state.live, state.run, state.runtimes, state.booted = None, None, [], {}
        state.save()
    return Stopped([seen.name for seen in observed])


def main(argv: list[str] | None = None) -> int:
    return command.run_with_flags(stop_release, command.parser(__doc__, "yes").parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
