"""Stop every lane, the gateway and the watcher. Releases, downloads and evidence stay.

python scripts/stop_release.py --yes
"""

from dataclasses import dataclass, field

from seatrial.base import paths
from seatrial.base.cluster import attached
from seatrial.base.console import confirm
from seatrial.base.errors import CouldNotRun
from seatrial.base.shared_files import delete_shared, where_shared
from seatrial.box.hosted_nodes import hosted_nodes, stop_hosted
from seatrial.box.lock import locked
from seatrial.box.state import DamagedState, NewerState, State, load_state
from seatrial.box.state_repair import rebuild_state, save_smaller_state, set_damaged_state_aside
from seatrial.box.watcher import stop_watcher
from seatrial.cli import command
from seatrial.runtimes import RUNTIMES, is_in_cluster, observe_all
from seatrial.runtimes.nodes import unstopped_nodes


@dataclass
class Stopped(command.Result):
    stopped: list[str]
    note: str | None = None  # what became of a state that could not be read
    may_still_run: list[str] = field(default_factory=list)  # nodes on workers that could not be reached

    def text(self) -> str:
        stopped = f"Stopped {', '.join(self.stopped)}." if self.stopped else "Nothing was running."
        return "\n".join(filter(None, [stopped, self.note, *(f"But {node}" for node in self.may_still_run)]))

    def exit_status(self) -> int:
        return CouldNotRun.exit_code if self.may_still_run else 0


def stop_release(*, yes: bool = False) -> Stopped:
    with locked("down"):
        try:
            state = load_state()
        except NewerState:
            where = where_shared(paths.state_file())
            note = f"{where} is from a newer Seatrial, and is unchanged. Run `down` with that one too."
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
    return Stopped(stopped, may_still_run=[*map(str, unstopped_nodes())])


def _stop_all(state: State, yes: bool) -> list[str]:
    cluster = attached()
    hosted = [] if cluster else hosted_nodes()
    observed = observe_all(
        state.runtimes, if_present=[name for name in RUNTIMES if is_in_cluster(name) == bool(cluster)]
    )
    observed.sort(key=lambda seen: seen.started_at or "", reverse=True)
    names = [*(seen.name for seen in observed), *map(str, hosted)]
    if names and not yes:
        confirm(f"This stops {', '.join(names)}{f' of {cluster}' if cluster else ''}. Continue?")
    stop_watcher()
    for node in hosted:
        stop_hosted(node)
    for left in unstopped_nodes():
        left.stop()
    for seen in observed:
        RUNTIMES[seen.runtime].stop(seen.name, seen.slot)
    delete_shared(paths.routes_file())
    for name in {*state.runtimes, *(seen.runtime for seen in observed)}:
        RUNTIMES[name].clean()
    return names


def _way_back(state: State) -> str:
    if not state.accepted:
        stored = ", ".join(state.maybe_accepted) or "none"
        return f"Nothing says which release was live. `seatrial rollback --release HASH` tries one of: {stored}."
    return f"`seatrial rollback` boots {state.accepted[-1]}, the newest of {len(state.accepted)} accepted releases."


def main(argv: list[str] | None = None) -> int:
    return command.run_with_flags(stop_release, command.parser(__doc__, "yes").parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
