"""Take the box to a shape and prove it, or put back the release that was live.

python scripts/run_rollout.py --board cpu
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from seatrial import command, preflight
from seatrial.boot import bring_up, stop_all
from seatrial.box import Box, read_box
from seatrial.console import confirm, say
from seatrial.errors import INTERRUPTED, CheckFailed, NeedsPerson, SeatrialError
from seatrial.evidence import Evidence, Recorded
from seatrial.release import Release
from seatrial.render import render_release
from seatrial.runtimes import RUNTIMES, observe_all
from seatrial.scripts.accept_lanes import release_results
from seatrial.scripts.fetch_shape import fetch_release
from seatrial.scripts.plan_rollout import plan_release
from seatrial.secrets import API_KEY, api_key, secrets_file
from seatrial.shapefile import ShapeFile, choose_shape
from seatrial.state import locked
from seatrial.store import store_release
from seatrial.verdict import Check, Verdict


@dataclass
class Rollout(Recorded):
    release: str  # the one that was tried
    live: str | None  # the one that serves now
    url: str | None
    curl: str | None
    exit_code: int

    def text(self) -> str:
        stop = "seatrial down" if "invoke" not in sys.argv[0] else f"{shlex.quote(sys.argv[0])} down"
        usage = [f"Try it:     {self.curl}", f"Stop it:    {stop}"] if self.curl else []
        return "\n".join([super().text(), *usage])

    def exit_status(self) -> int:
        return self.exit_code


def run_rollout(source: ShapeFile, runtime: str = "", *, yes: bool = False) -> Rollout:
    return roll_out(render_release(source, runtime), source.kept, "rollout", yes=yes)


def roll_out(release: Release, kept: dict[str, bytes], kind: str, *, yes: bool) -> Rollout:
    preflight.require_board(release)
    preflight.require_files(release, kept)
    with locked(f"the {kind} of {release.title}"):
        box = read_box(release.runtime)
        preflight.require_secrets(release, box.observed)
        plan = plan_release(release, box)
        say(plan.summary())
        if plan.stops_something and not yes:
            confirm("This stops live services. Go on?")
        evidence = Evidence(kind, release.name, release)
        evidence.describe(plan.summary())
        touched = False
        try:
            _prepare(release, kept, box, evidence)
            touched = True
            _boot_and_accept(release, box, evidence)
        except BaseException as error:  # whatever it was, a bug included, the box comes first
            return _give_up(release, box, evidence, error, touched)
        recorded = evidence.finish(f"{release.title} is live at {release.url}.")
        return _result(recorded, release, release, 0)


def _prepare(release: Release, kept: dict[str, bytes], box: Box, evidence: Evidence) -> None:
    """All that can fail without costing downtime."""
    with evidence.step("preflight"):
        evidence.add_versions(RUNTIMES[release.runtime].versions(release))
        preflight.require_ports(release, box.observed)
        store_release(release, kept)
    with evidence.step("fetch"):
        fetched = fetch_release(release)
        evidence.note(fetched.text())
        for name, program in fetched.programs.items():
            evidence.add_facts(name, program=program, models=fetched.models.get(name))


def _boot_and_accept(release: Release, box: Box, evidence: Evidence) -> None:
    state = box.state
    state.runtimes = list(dict.fromkeys([*state.runtimes, release.runtime]))
    state.save()
    healthy = bring_up(release, state, evidence)
    with evidence.step("accept"):
        _require(release_results(release, healthy, evidence), evidence)
    with evidence.step("commit"):
        accepted = [*(each for each in state.accepted if each != release.hash), release.hash]
        state.model_copy(update={"live": release.hash, "accepted": accepted, "runtimes": [release.runtime]}).save()


class Rejected(SeatrialError):
    """A check did not pass. It is in the evidence already."""


def _require(checks: Iterable[Check], evidence: Evidence) -> None:
    for check in checks:
        evidence.add_check(check)
        if check.verdict != "pass":
            raise Rejected(check.name)


def _give_up(release: Release, box: Box, evidence: Evidence, error: BaseException, touched: bool) -> Rollout:
    evidence.must_write = False
    if not isinstance(error, Rejected):
        verdict: Verdict = "fail" if isinstance(error, CheckFailed) else "inconclusive"
        evidence.add_check(Check(evidence.current_step, verdict, str(error) or type(error).__name__))
    code, live, outcome = None, box.live, "Nothing was stopped."
    if touched:
        try:
            outcome = _restore(box, evidence)
        except (SeatrialError, OSError) as second:
            code, live, outcome = NeedsPerson.exit_code, None, f"The restore failed too: {second}"
    recorded = evidence.finish(outcome)
    if not isinstance(error, SeatrialError | OSError | KeyboardInterrupt):
        raise error
    code = code or (INTERRUPTED if isinstance(error, KeyboardInterrupt) else recorded.exit_status())
    return _result(recorded, release, live, code)


def _restore(box: Box, evidence: Evidence) -> str:
    if box.live is None:
        stop_all(observe_all(box.state.runtimes), evidence)
        for name in box.state.runtimes:
            RUNTIMES[name].clean()
        return "No release was live before, so all that this run started is stopped."
    bring_up(box.live, box.state, evidence)
    return f"{box.live.title} is live again."


def _result(recorded: Recorded, tried: Release, live: Release | None, code: int) -> Rollout:
    curl = _curl(tried) if code == 0 else None
    return Rollout(
        **vars(recorded),
        release=tried.hash,
        live=live.hash if live else None,
        url=live.url if live else None,
        curl=curl,
        exit_code=code,
    )


def _curl(release: Release) -> str:
    key = f' -H "Authorization: Bearer ${API_KEY}"' if api_key() else ""
    curl = "curl" if os.environ.get(API_KEY) or not key else f". {shlex.quote(str(secrets_file()))} && curl"
    for name, lane in release.shape.lanes.items():
        if lane.task == "chat":
            body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello"}]})
            return f"{curl} {release.url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'"
    return f"{curl} {release.url}/v1/models{key}"


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "shape", "board", "arm", "runtime", "yes").parse_args(argv)

    def job() -> Rollout:
        return run_rollout(choose_shape(args.board, args.shape, args.arm), args.runtime, yes=args.yes)

    return command.run(job, args.json)


if __name__ == "__main__":
    sys.exit(main())
