"""Show what old releases and their models take, ask, and free it.

    python scripts/prune_box.py --keep 2

It keeps all that the live release needs, and the last --keep accepted ones before it, so `rollback` still works.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seatrial.base import paths
from seatrial.base.cluster import require_box
from seatrial.base.console import confirm, has_terminal, say
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.files import GIB, MIB
from seatrial.box.lock import locked
from seatrial.box.state import State, load_state
from seatrial.box.state_repair import save_smaller_state
from seatrial.cli import command
from seatrial.prune.plan import PrunePlan, Unneeded, plan_prune
from seatrial.runtimes import RUNTIMES


@dataclass
class Pruned(command.Result):
    freed_bytes: int
    removed: list[Unneeded]
    kept: list[str]  # releases
    notes: list[str]
    failed: list[str]  # what could not be deleted, and why

    def text(self) -> str:
        freed = f"Freed {_size(self.freed_bytes)}." if self.removed else "There is nothing to free."
        return "\n".join([*self.notes, *self.failed, f"{freed} Releases kept: {', '.join(self.kept) or 'none'}."])

    def exit_status(self) -> int:
        return CouldNotRun.exit_code if self.failed else 0


def prune_box(keep: int = 2, *, yes: bool = False) -> Pruned:
    require_box("`prune`")
    if keep < 0:
        raise BadInput("--keep: cannot be negative.")
    shown = plan_prune(load_state(), keep)  # without the lock, so that the watcher works on while the question is open
    if not shown.items:
        return Pruned(0, [], shown.kept, shown.notes, [])
    say(_summary(shown))
    if not yes and not has_terminal():
        raise BadInput("Nothing was deleted, since there is no terminal to ask on. --yes deletes these.")
    if not yes:
        confirm("Delete these?")
    with locked("prune"):
        state = load_state()
        plan, agreed = plan_prune(state, keep), {item.name for item in shown.items}
        if not agreed >= {item.name for item in plan.items}:
            raise CouldNotRun("The box has changed meanwhile, and nothing was deleted. Run `prune` again.")
        _forget(state, plan.dropped)
        removed, failed = _remove(plan.items)
    return Pruned(sum(item.bytes for item in removed), removed, plan.kept, plan.notes, failed)


def _forget(state: State, dropped: list[str]) -> None:
    """This comes first, so that no `rollback` finds a release that has lost its files."""
    state.accepted = [digest for digest in state.accepted if digest not in dropped]
    state.waivers = {digest: waivers for digest, waivers in state.waivers.items() if digest not in dropped}
    save_smaller_state(state)


def _remove(items: list[Unneeded]) -> tuple[list[Unneeded], list[str]]:
    removed, failed = [], list[str]()
    for item in items:
        path = Path(item.name)
        if failed and path.parent == paths.home() / "releases":  # only they say what the next run has left to delete
            continue
        try:
            if item.runtime:
                RUNTIMES[item.runtime].remove_image(item.name)
            else:
                with suppress(FileNotFoundError):
                    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            removed.append(item)
        except (OSError, CouldNotRun) as error:
            failed.append(f"Cannot delete {item.name}: {error}")
    return removed, failed


def _summary(plan: PrunePlan) -> str:
    lines = []
    for kind in dict.fromkeys(item.kind for item in plan.items):
        items = [item for item in plan.items if item.kind == kind]
        lines += [f"{kind.capitalize()}: {_size(sum(item.bytes for item in items))}"]
        lines += [f"  {_size(item.bytes):>10}  {item.name}" for item in items]
    return "\n".join([*lines, f"In all: {_size(sum(item.bytes for item in plan.items))}"])


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.1f} MiB"


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, yes="Do not ask before deleting.")
    parser.add_argument("--keep", type=int, default=2, help=f"{command.HELP['keep']} Default: %(default)s.")
    return command.run_with_flags(prune_box, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
