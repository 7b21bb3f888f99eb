"""Bring the live release back in boot order, and prove that it answers. The systemd unit runs this after a reboot.

    python scripts/boot_release.py

Docker restarts containers all at once, ignoring depends_on. So whatever Seatrial did not start itself is stopped,
and booted again in turn. What it did start, and is still healthy, stays.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from seatrial.base.errors import INTERRUPTED, CheckFailed, CouldNotRun, NeedsPerson, Rejected, SeatrialError
from seatrial.base.secrets import pinned
from seatrial.base.signals import Signals
from seatrial.base.verdict import Check, Verdict
from seatrial.box.boot import bring_up, make_room, stop, take_down
from seatrial.box.changes import changed_files
from seatrial.box.journal import Journal, free_reserve
from seatrial.box.live import Box, observe, read_box
from seatrial.box.preflight import require_secrets
from seatrial.box.state import locked
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.scripts.accept_lanes import answering_probes, run_probes
from seatrial.spec.release import Release

DOCKER_WAIT_S = 120
WITHOUT_AN_ANSWER = ("release", "health", "context")


@dataclass
class NothingLive(command.Result):
    release: None = None

    def text(self) -> str:
        return "No release is live, so there is nothing to boot."


def boot_release() -> command.Result:
    with locked("boot"), Signals():
        box = _read_box_once_docker_is_up()
        if box.live is None:
            return NothingLive()
        require_secrets(box.live, box.observed)
        free_reserve()
        with Evidence("boot", box.live.name, box.live, must_write=False) as evidence:  # serving comes first
            journal = Journal(box.state, evidence, box.live)
            serves, outcome = restore(box.live, journal, evidence.add_check)
            recorded = evidence.finish(outcome, None if serves else NeedsPerson.exit_code)
            journal.close(needs_person=not serves)
            return recorded


def give_back(
    box: Box, journal: Journal, error: BaseException | None, outcome: str = "", restored: str = ""
) -> Recorded:
    """End a run whose release does not go live: record its error, restore the box and seal the evidence.

    The caller holds the signals. `restored` is said first if that worked. An error that is a bug is raised again.
    """
    evidence, live = journal.evidence, box.live
    journal.begin_restore()
    if error and not isinstance(error, Rejected):
        detail = str(error) or ("interrupted" if isinstance(error, KeyboardInterrupt) else type(error).__name__)
        verdict: Verdict = "fail" if isinstance(error, CheckFailed) else "inconclusive"
        evidence.add_check(Check(evidence.current_step, verdict, detail))
    serves, left = True, "Nothing was stopped."
    if journal.run.touched:
        with pinned(box.secrets_in_use()):  # a mistyped new one may be why this run failed
            evidence.start_restore(live.title if live else "an empty box")
            serves, left = restore(live, journal, evidence.add_restore_check)
        left = f"{restored} {left}" if serves and live else left
    if not serves and not error:
        evidence.add_check(Check("restore", "fail", "the box was not put back"))
    interrupted = INTERRUPTED if isinstance(error, KeyboardInterrupt) else None
    recorded = evidence.finish(f"{outcome} {left.strip()}".strip(), interrupted if serves else NeedsPerson.exit_code)
    journal.close(needs_person=not serves)
    if error and not isinstance(error, SeatrialError | OSError | KeyboardInterrupt):
        raise error
    return recorded


def restore(live: Release | None, journal: Journal, record: Callable[[Check], object]) -> tuple[bool, str]:
    """Put the box back on its live release, or with none clean it up. Returns whether that worked, and what to say."""
    evidence = journal.evidence
    try:
        if live is None:
            take_down(journal)
            return True, "No release was live before, so nothing is left running."
        kept = make_room(live, journal)
        while (checks := _prove(live, journal))[-1].verdict != "pass":
            # A lane can pass /health and answer nothing. One that was left running gets the cure of a restart.
            if (wedged := kept.pop(checks[-1].name.partition(".")[0], None)) is None:
                break
            evidence.note(f"restarting {wedged.name}, since: {checks[-1]}")
            stop([wedged], journal)
        for check in checks:
            record(check)
        if checks[-1].verdict != "pass":
            return False, _what_to_do(live, journal, checks[-1].name)
        return True, _what_serves(live, checks)
    except (SeatrialError, OSError) as error:
        record(Check(evidence.current_step, "fail" if isinstance(error, CheckFailed) else "inconclusive", str(error)))
        return False, _what_to_do(live, journal, evidence.current_step)


def _prove(live: Release, journal: Journal) -> list[Check]:
    """Up to the first check that does not pass."""
    probes, checks = answering_probes(live, bring_up(live, journal)), []
    with journal.evidence.step("prove"):
        for check in run_probes({name: each for name, each in probes.items() if name not in journal.state.waived}):
            checks.append(check)
            if check.verdict != "pass":
                break
    return checks


def _what_serves(live: Release, checks: list[Check]) -> str:
    asked = {check.name.split(".")[0] for check in checks if check.name.split(".")[1] not in WITHOUT_AN_ANSWER}
    unproven = ", ".join(name for name in live.lanes if name not in asked)
    answers = f". The answers of {unproven} are waived, so they are not proven." if unproven else ", and answers."
    return " ".join([f"{live.title} is live at {live.url}{answers}", *(f"But {each}." for each in changed_files(live))])


def _what_to_do(live: Release | None, journal: Journal, where: str) -> str:
    running = "unknown"
    with suppress(SeatrialError):
        seen = [each for each in observe(journal.state) if each.running]
        running = ", ".join(f"{each.name}{'' if each.healthy else ' (not healthy)'}" for each in seen) or "nothing"
    what = f"{live.title} could not be restored" if live else "The box could not be cleaned up"
    return (
        f"{what}: it failed at {where}. Running now: {running}.\n"
        "Read `seatrial logs`, mend the cause, then run `seatrial rollback`. Or roll out another shape."
    )


def _read_box_once_docker_is_up() -> Box:
    deadline = time.monotonic() + DOCKER_WAIT_S
    while time.monotonic() < deadline:
        with suppress(CouldNotRun):
            return read_box()
        time.sleep(1)
    return read_box()


def main(argv: list[str] | None = None) -> int:
    return command.run(boot_release, command.parser(__doc__).parse_args(argv).json)


if __name__ == "__main__":
    sys.exit(main())
