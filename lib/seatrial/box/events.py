"""The watcher's events: JSON lines in the home, of which the newest two MiB are kept."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from seatrial.base import paths
from seatrial.base.files import MIB, open_private

EVENTS_VERSION = 1
MAX_FILE_BYTES = MIB
SEARCHED_FOR_A_WARNING = 500
MAX_MESSAGE_CHARS = 2000
Level = Literal["info", "warning"]


@dataclass(frozen=True)
class Event:
    id: int  # rises by one
    time: str
    level: Level
    kind: str
    lane: str | None
    message: str
    host: str
    release: str | None
    version: int = EVENTS_VERSION

    def __str__(self) -> str:
        return f"{self.time[:19].replace('T', ' ')}Z  {self.kind}: {' '.join(self.message.split())}"

    def as_line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def append_event(event: Event) -> None:
    """Add to the log. A full disk loses the line, and stops nothing."""
    path = paths.events_file()
    with suppress(OSError):
        if path.exists() and path.stat().st_size >= MAX_FILE_BYTES:
            path.replace(_older_file())
        with open_private(path) as log, path.open("rb") as written:
            written.seek(max(log.tell() - 1, 0))
            is_torn = written.read(1) not in (b"", b"\n")
            log.write((b"\n" if is_torn else b"") + event.as_line().encode())


def read_events(most: int) -> list[Event]:
    """Return the last events, oldest first. A line that a power cut has torn is left out."""
    events, names = list[Event](), [field.name for field in fields(Event)]
    for path in (paths.events_file(), _older_file()):
        lines = path.read_bytes().splitlines() if len(events) < most and path.exists() else []
        while lines and len(events) < most:
            with suppress(ValueError, LookupError, TypeError):
                stored = json.loads(lines.pop())
                events.append(Event(**{name: stored[name] for name in names}))
    return events[::-1]


def recent_events(most: int) -> list[Event]:
    """Return the last events. The last warning is among them, though lanes have woken and slept since."""
    events = read_events(SEARCHED_FOR_A_WARNING)
    last, warnings = events[-most:], [event for event in events if event.level == "warning"]
    return last if not warnings or warnings[-1] in last else [warnings[-1], *last[1:]]


def _older_file() -> Path:
    return paths.events_file().with_suffix(".older.jsonl")
