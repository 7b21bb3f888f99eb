"""The state file in trouble: rebuilding a damaged one, and saving one on a full disk."""

import itertools
from contextlib import suppress
from pathlib import Path

import pydantic_core

from seatrial.base import paths
from seatrial.base.cluster import attached
from seatrial.base.files import write_whole
from seatrial.base.shared_files import read_shared
from seatrial.base.waivers import Waiver
from seatrial.box.journal import free_reserve
from seatrial.box.state import State
from seatrial.evidence.reader import order_of, read_records
from seatrial.render.store import stored_releases


def rebuild_state() -> State:
    """Find the accepted releases that are still on disk: in what is left of the state, the evidence and the backup."""
    folders = dict.fromkeys([paths.home() / "evidence", paths.evidence()])
    records = sorted((record for folder in folders for record in read_records(folder)[0].values()), key=order_of)
    passed = [record for record in records if record["kind"] in ("rollout", "rollback") and record["verdict"] == "pass"]
    backup, stored = _backup(), stored_releases()
    recorded_waivers = {record["release"]: [Waiver(**waiver) for waiver in record["waivers"]] for record in passed}
    found = [*_still_listed(), *(record["release"] for record in passed), *backup.accepted]
    newest_first = dict.fromkeys(digest for digest in reversed(found) if digest in stored)
    accepted, waivers = list(reversed(newest_first)), recorded_waivers | backup.waivers
    return State(
        accepted=accepted,
        waivers={digest: waivers.get(digest, []) for digest in accepted},
        maybe_accepted=[] if backup.accepted else [digest for digest in stored if digest not in accepted],
    )


def set_damaged_state_aside() -> Path:
    """Rename the file, which takes no room on the disk. An earlier copy is never replaced."""
    names = (paths.state_file().with_suffix(f".json.damaged-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    if attached():
        write_whole(kept, read_shared(paths.state_file()))
        return kept
    return paths.state_file().rename(kept)


def save_smaller_state(state: State) -> None:
    """Save a state that has shrunk, which a full disk does not stop."""
    free_reserve()
    state.save_even_if_full()


def _backup() -> State:
    with suppress(OSError, ValueError):
        return State.model_validate_json(paths.state_backup_file().read_bytes())
    return State()


def _still_listed() -> list[object]:
    with suppress(ValueError, TypeError, KeyError):
        return list(pydantic_core.from_json(read_shared(paths.state_file()), allow_partial=True)["accepted"])
    return []
