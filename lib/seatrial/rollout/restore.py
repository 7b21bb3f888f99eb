"""Restoring the box to its live release, and verifying that the release answers."""

from collections.abc import Callable
from contextlib import suppress

from seatrial.base.errors import INTERRUPTED, CheckFailed, CouldNotRun, NeedsPerson, Rejected, SeatrialError
from seatrial.base.secrets import pinned
from seatrial.base.verdict import Check, Verdict
from seatrial.box.boot import again_if_gateway_dies, bring_up, make_room, stop, take_down
from seatrial.box.changes import best_instances, changed_files
from seatrial.box.journal import Journal
from seatrial.box.live import Box, observe
from seatrial.box.rolling import turns_of
from seatrial.box.router import Activity
from seatrial.box.waking import awake_lanes
from seatrial.checks.acceptance import run_checks, serving_checks
from seatrial.client.access import read_routes
from seatrial.client.api import NO_ANSWER
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.rollout.staging import readmit
from seatrial.spec.release import Release
from seatrial.spec.shape import GATEWAY

CHECKS_WITHOUT_A_PROMPT = ("release", "health", "context")


def restore_and_finish(
    box: Box, journal: Journal, error: BaseException | None, outcome: str = "", restored: str = ""
) -> Recorded:
    """End a run whose release does not go live: record its error, restore the box and seal the evidence.

    BoxSession calls this. `restored` is said first if that worked. An error that is a bug is raised again.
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
        left = f"{restored} {left}{_changed_programs(box, evidence)}" if serves and live else left
    if not serves and not error:
        evidence.add_check(Check("restore", "fail", "the box was not restored"))
    interrupted = INTERRUPTED if isinstance(error, KeyboardInterrupt) else None
    recorded = evidence.finish(f"{outcome} {left.strip()}".strip(), interrupted if serves else NeedsPerson.exit_code)
    journal.close(needs_person=not serves)
    if error and not isinstance(error, SeatrialError | OSError | KeyboardInterrupt):
        raise error
    return recorded


def restore(live: Release | None, journal: Journal, record: Callable[[Check], object]) -> tuple[bool, str]:
    """Restore the box to its live release, or with none clean it up. Return whether that worked, and what to say."""
    evidence = journal.evidence
    try:
        if live is None:
            take_down(journal)
            return True, "No release was live before, so nothing is left running."
        sound = [seen for seen in observe(journal.state) if seen.healthy] if live.on_demand else []
        awake = live.with_awake(awake_lanes(live, sound))
        _restore_replicas_in_turn(awake, journal)
        kept = make_room(awake, journal, is_restore=True)
        checks, failure = _boot_and_verify(awake, journal)
        # A lane can pass /health and answer nothing. One that was left running is restarted once.
        while failure and (wedged := kept.pop(live.lane_of(failure.name) or "", None)):
            evidence.note(f"restarting {wedged.name}, since: {failure}")
            stop([wedged], journal)
            checks, failure = _boot_and_verify(awake, journal)
        for check in checks:
            record(check)
        if failure is None:
            journal.router.switch(live)
            return True, _what_serves(awake, checks) + _what_sleeps(live, awake)
        where = failure.name
    except (SeatrialError, OSError) as error:
        where = evidence.current_step
        record(Check(where, "fail" if isinstance(error, CheckFailed) else "inconclusive", str(error)))
    if live:
        _serve_what_is_sound(live, journal)
    return False, _what_to_do(live, journal, where)


def _restore_replicas_in_turn(live: Release, journal: Journal) -> None:
    """Leave the replicas that a rolling change has let users reach, each until one of the live release serves."""
    if not ((routes := read_routes()) and any(route.replica_of for route in routes.users.lanes.values())):
        return
    new = [
        seen.name
        for seen in observe(journal.state)
        if seen.healthy and seen.is_routed and seen.name != GATEWAY and live.replicas_of(seen.name)
        if seen.name not in live.services or seen.hash != live.services[seen.name].hash
    ]
    with suppress(CheckFailed):  # there may be no room for that, and then they all stop first
        for part, waiting in turns_of(live, new)[:-1]:
            bring_up(part, journal, is_restore=True, leave=waiting)
            readmit(live, part, part.lanes, journal)


def _boot_and_verify(live: Release, journal: Journal) -> tuple[list[Check], Check | None]:
    """Boot the release and run its quick checks. Return them, and the one that stopped them by not passing."""
    return again_if_gateway_dies(lambda: _try_once(live, journal), lambda result: result[1] is None, journal)


def _try_once(live: Release, journal: Journal) -> tuple[list[Check], Check | None]:
    by_name, checks = serving_checks(live, bring_up(live, journal, is_restore=True)), []
    with journal.evidence.step("prove"):
        before = _activity(journal)
        for check in run_checks({name: check for name, check in by_name.items() if name not in journal.state.waived}):
            lane = live.lane_of(check.name) or ""
            if check.detail.startswith(NO_ANSWER) and _has_users(lane, before, _activity(journal)):
                checks.append(Check(check.name, "inconclusive", f"{NO_ANSWER} in time, behind users' requests"))
                continue
            checks.append(check)
            if check.verdict != "pass":
                return checks, check
    return checks, None


def _activity(journal: Journal) -> Activity | None:
    with suppress(CouldNotRun):
        return journal.router.activity()
    return None


def _has_users(lane: str, before: Activity | None, now: Activity | None) -> bool:
    """Tell whether users may be why the lane is slow. A long prefill looks like a hang, and must not be cut as one."""
    if before is None or now is None:
        return False
    return any(request.lane == lane for request in now.active) or now.answered.get(lane) != before.answered.get(lane)


def _serve_what_is_sound(live: Release, journal: Journal) -> None:
    """Let users back to the lanes that did come back, when another did not."""
    with suppress(SeatrialError, OSError):
        up = best_instances(live, observe(journal.state), is_restore=True)
        journal.router.show(live, {name: seen for name, seen in up.items() if seen.healthy})
        readmit(live, live, live.lanes, journal)


def _what_serves(live: Release, checks: list[Check]) -> str:
    asked = {live.lane_of(check.name) for check in checks if check.name.split(".")[-1] not in CHECKS_WITHOUT_A_PROMPT}
    unproven = ", ".join(name for name in live.lanes if name not in asked)
    answers = f". The answers of {unproven} are waived, so they are not proven." if unproven else ", and answers."
    answers = answers if live.lanes else "."
    if busy := ", ".join(sorted({live.lane_of(check.name) or "" for check in checks if check.verdict != "pass"})):
        answers = f". The answers of {busy} are not proven: it has users' requests, so it was not restarted."
    changes = "".join(f" But {change}." for change in changed_files(live))
    return f"{live.title} is live at {live.url}{answers}{changes}"


def _what_sleeps(live: Release, awake: Release) -> str:
    asleep = ", ".join(name for name in live.lanes if name not in awake.lanes)
    return f" Asleep, and so not asked: {asleep}." if asleep else ""


def _changed_programs(box: Box, evidence: Evidence) -> str:
    """Name the services that came back on another program. A release keeps no copy of its programs."""
    restored = evidence.run.restore.services if evidence.run.restore else {}
    before = [seen for seen in box.observed if seen.program and seen.hash == restored.get(seen.name, {}).get("hash")]
    now = [(seen, restored[seen.name].get("program")) for seen in before]
    return "".join(
        f" But {seen.name} now runs on {program}, not on {seen.program}."
        for seen, program in now
        if program != seen.program
    )


def _what_to_do(live: Release | None, journal: Journal, where: str) -> str:
    running = "unknown"
    with suppress(SeatrialError):
        seen = [service for service in observe(journal.state) if service.running]
        names = [service.name if service.healthy else f"{service.name} (not healthy)" for service in seen]
        running = ", ".join(names) or "nothing"
    what = f"{live.title} could not be restored" if live else "The box could not be cleaned up"
    return (
        f"{what}: it failed at {where}. Running now: {running}.\n"
        "Read `seatrial logs`, fix the cause, then run `seatrial rollback`. Or roll out another shape."
    )
