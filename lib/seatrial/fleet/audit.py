"""The log of every change made to another machine: one JSON object a line, only ever appended."""

import json
import os
from typing import Any

from seatrial.base import paths
from seatrial.base.files import open_private, utc_now
from seatrial.box.lock import operator

FILE = "audit.jsonl"


def audit(fleet: str | None, subject: str, event: str, **facts: Any) -> None:
    entry = {"version": 1, "time": utc_now(), "who": operator(), "fleet": fleet, "subject": subject, "event": event}
    paths.home().mkdir(parents=True, exist_ok=True)
    with open_private(paths.home() / FILE) as file:  # one write, so that hosts' lines do not mix
        file.write(json.dumps(entry | facts, default=str).encode() + b"\n")
        os.fsync(file.fileno())
