"""Show the transcript of the run in progress, or of the last one, and exit as that run did.

    python scripts/follow_run.py

Ctrl-C stops only the following.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from seatrial.base.console import say
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.verdict import Verdict
from seatrial.box.lock import lock_holder
from seatrial.box.state import load_state
from seatrial.cli import command


@dataclass
class Followed(command.Result):
    verdict: Verdict
    outcome: str
    exit_code: int
    transcript: Path

    def text(self) -> str:
        return f"{self.verdict}: {self.outcome}\nTranscript: {self.transcript}"

    def exit_status(self) -> int:
        return self.exit_code


def follow_run() -> Followed:
    last = load_state().last_record
    if last is None:
        raise BadInput("Nothing has been rolled out here yet.")
    transcript = Path(last).with_suffix(".txt")
    if not transcript.exists():
        raise BadInput(f"The last run's transcript, {transcript}, is not on this machine.")
    with transcript.open(encoding="utf-8", errors="replace") as file:
        while True:
            holder, newest, record = lock_holder(), load_state().last_record, json.loads(Path(last).read_text())
            if text := file.read():
                say(text.removesuffix("\n"))
            if newest and newest != last and json.loads(Path(newest).read_text())["pid"] == record["pid"]:
                return follow_run()  # an A/B went on to roll out its winner
            if holder is None or holder.pid != record["pid"]:
                break
            time.sleep(0.2)
    if record["verdict"] is None:
        raise CouldNotRun("That run died before it ended. `seatrial status` says what it left.")
    return Followed(record["verdict"], record["outcome"], record["exit_code"], transcript)


def main(argv: list[str] | None = None) -> int:
    return command.run(follow_run, command.parser(__doc__).parse_args(argv).json)


if __name__ == "__main__":
    raise SystemExit(main())
