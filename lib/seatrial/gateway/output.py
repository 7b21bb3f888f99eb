"""The gateway's log: JSON lines. A full disk loses a line, and never a request."""

import json
import os
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

STDOUT, STDERR = 1, 2


def write_line(descriptor: int, **fields: Any) -> None:
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    with suppress(OSError):
        os.write(descriptor, json.dumps({"time": now, **fields}).encode() + b"\n")


def warn(message: str) -> None:
    write_line(STDERR, message=message)
