"""A host's side of a fleet: read one JSON request on stdin, and answer it. The fleet's commands call this over ssh,
and so does the head of a lane with workers.

echo '{"do": "look"}' | python scripts/answer_fleet.py --json
"""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.console import has_terminal
from seatrial.base.errors import BadInput, SeatrialError
from seatrial.base.wheel import build
from seatrial.box.hosted_nodes import hosted_nodes
from seatrial.box.state import load_state
from seatrial.cli import command
from seatrial.fleet.bundle import unpack, unpacked_experiments
from seatrial.fleet.worker_box import NODE_JOBS
from seatrial.render.shapefile import choose_shape, load_shape
from seatrial.render.store import load_release
from seatrial.render.validation import load_as_written
from seatrial.scripts.follow_run import follow_run
from seatrial.scripts.show_status import show_status
from seatrial.scripts.stop_release import stop_release


@dataclass
class Answer(command.Result):
    body: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        return self.body

    def text(self) -> str:
        return json.dumps(self.body, indent=2, default=str)


def answer_fleet() -> Answer:
    jobs: dict[str, Any] = {"look": _look, "start": _start, "collect": _collect, "down": _down, **NODE_JOBS}
    try:
        request = json.loads("" if has_terminal() else sys.stdin.read())
        job = jobs[request.pop("do")]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadInput("This reads a fleet's request on stdin. You may want `seatrial fleet.status`.") from None
    return Answer(job(**request))


def _look() -> dict[str, Any]:
    """Describe this host. Any version may ask this, so its keys must stay."""
    status, live = show_status(), None
    problems = [*status.drift, *filter(None, [status.interrupted])]
    problems += [
        f"{name}: it is not healthy" for name, lane in status.lanes.items() if lane.running and not lane.healthy
    ]
    if status.release:
        release, written = load_release(status.release), None
        with suppress(SeatrialError):  # its file may be gone, or edited since
            if load_shape(release.source, release.arm or "").hash == release.shape_hash:
                written = load_as_written(Path(release.source), release.arm or "").written()
        live = {"release": release.hash, "shape": release.name, "written": written, "waived": status.waived}
        live |= {key: getattr(release, key) for key in ("arm", "shape_hash", "source", "runtime", "url")}
        live["experiments"] = unpacked_experiments(Path(release.source))
    problems = ["it is not healthy"] if status.verdict == "fail" and not problems else problems
    return {
        "build": build(),
        "live": live,
        "drift": problems,
        "busy": status.locked_by,
        "hosted": [node.model_dump(include={"head", "lane"}) for node in hosted_nodes()],
        "record": load_state().last_record,
    }


def _start(bundle: dict[str, Any] | None, arm: str, runtime: str, waiver: list[Any]) -> dict[str, Any]:
    from seatrial.rollout.request import RolloutRequest
    from seatrial.rollout.steps import detach_rollout

    source = load_shape(unpack(bundle), arm) if bundle else choose_shape(arm=arm)
    detached = detach_rollout(RolloutRequest.of_shape(source, runtime).waiving(*waiver), yes=True)
    return {"record": str(detached.transcript.with_suffix(".json"))}


def _collect(record: str) -> dict[str, Any]:
    """Wait for a run to end, and return its record and transcript."""
    if record == load_state().last_record:
        with suppress(SeatrialError):
            follow_run()
    return {suffix: Path(record).with_suffix(f".{suffix}").read_text("utf-8") for suffix in ("json", "txt")}


def _down() -> dict[str, Any]:
    return stop_release(yes=True).as_json()


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__).parse_args(argv)
    return command.run(answer_fleet, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
