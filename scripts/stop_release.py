"""Stop every lane, the gateway and the watcher. Releases, downloads and evidence stay.

python scripts/stop_release.py --yes
"""

from dataclasses import dataclass

from seatrial.base import paths
from seatrial.base.console import confirm
from seatrial.box.lock import locked
from seatrial.box.state import DamagedState, NewerState, State, load_state
from seatrial.box.state_repair import rebuild_state, save_smaller_state, set_damaged_state_aside
from seatrial.box.watcher import stop_watcher
from seatrial.cli import command
from seatrial.runtimes import RUNTIMES, observe_all


@dataclass
class Stopped(command.Result):
    stopped: list[str]
    note: str | None = None  # what became of a state that could not be read

    def text(self) -> str:
        stopped = f"Stopped {', '.join(self.stopped)}." if self.stopped else "Nothing was running."
        return "\n".join(filter(None, [stopped, self.note]))


def stop_release(*, yes: bool = False) -> Stopped:
    with locked("down"):
        try:
            state = load_state()
        except NewerState:
            note = f"{paths.state_file()} is from a newer Seatrial, and is unchanged. Run `down` with that one too."
            return Stopped(_stop_all(State(), yes), note)
        except DamagedState:
            state, stopped = rebuild_state(), _stop_all(State(), yes)
            note = f"The damaged state is kept as {set_damaged_state_aside()}."
            save_smaller_state(state)
            return Stopped(stopped, f"{note} {_way_back(state)}")
        stopped = _stop_all(state, yes)
        state.live, state.run, state.runtimes, state.booted, state.unset_secrets = None, None, [], {}, []
        state.checked, state.rollback_to = {}, None
        save_smaller_state(state)
    return Stopped(stopped)


def _stop_all(state: State, yes: bool) -> list[str]:
    observed = observe_all(state.runtimes, if_present=RUNTIMES)
    observed.sort(key=lambda seen: seen.started_at or "", reverse=True)
    if observed and not yes:
        confirm(f"This stops {', '.join(seen.name for seen in observed)}. Continue?")
    stop_watcher()
    for seen in observed:
        RUNTIMES[seen.runtime].stop(seen.name, seen.slot)
    paths.routes_file().unlink(missing_ok=True)
    for name in {*state.runtimes, *(seen.runtime for seen in observed)}:
        RUNTIMES[name].clean()
    return [seen.name for seen in observed]


def _way_back(state: State) -> str:
    if not state.accepted:
        stored = ", ".join(state.maybe_accepted) or "none"
        return f"Nothing says which release was live. `seatrial rollback --release HASH` tries one of: {stored}."
    return f"`seatrial rollback` boots {state.accepted[-1]}, the newest of {len(state.accepted)} accepted releases."


def main(argv: list[str] | None = None) -> int:
    return command.run_with_flags(stop_release, command.parser(__doc__, "yes").parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
