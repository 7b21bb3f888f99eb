"""Announcing the watcher's events: to the log, to its output, and to the shape's `notify` command."""

import collections
import shutil
import socket
import threading
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

from seatrial.base import paths, runner
from seatrial.base.console import plain, say
from seatrial.base.errors import CouldNotRun, SeatrialError
from seatrial.base.files import MIB, utc_now
from seatrial.base.masking import Mask
from seatrial.base.secrets import known_values, secret
from seatrial.box.events import MAX_MESSAGE_CHARS, Event, Level, append_event, read_events
from seatrial.spec.release import Release

NOTIFY_TIMEOUT_S = 30
MAX_UNSENT = 100  # past that, the oldest are only in the log
NOTIFY_FAILED = "notify_failed"


def notify_command(release: Release) -> list[str]:
    """Return the argv, with a program's path taken from the shape's folder."""
    program, *arguments = release.shape.watch.notify or [""]
    program = str(Path(release.source).parent / paths.expand(program)) if "/" in program else program
    return [program, *arguments] if program else []


def missing_notify_command(release: Release) -> list[str]:
    argv = notify_command(release)
    return (
        [f"watch.notify: {argv[0]} is not a program that can be run here"] if argv and not shutil.which(argv[0]) else []
    )


class Announcer:
    """The command runs in a thread of its own, once for each event and in order. It can delay only later events."""

    def __init__(self) -> None:
        self._release: Release | None = None
        self._mask, self._has_failed = Mask(), False
        self._writing, self._wanted = threading.Lock(), threading.Event()
        logged = read_events(MAX_UNSENT)
        self._last_id = logged[-1].id if logged else 0
        sent = _last_sent()  # a watcher that was killed may have left some unsent
        self._unsent = collections.deque([e for e in logged if sent is not None and e.id > sent], maxlen=MAX_UNSENT)
        if sent is None:
            _note_sent(self._last_id)
        threading.Thread(target=self._send_all, daemon=True).start()

    def follow(self, release: Release) -> None:
        self._release = release
        with suppress(SeatrialError):
            listed = (secret(name) for service in release.services.values() for name in service.secrets)
            self._mask.hide([*known_values(), *listed])
        self._wanted.set()

    def info(self, kind: str, lane: str | None, message: str) -> None:
        self._announce("info", kind, lane, message)

    def warn(self, kind: str, lane: str | None, message: str) -> None:
        self._announce("warning", kind, lane, message)

    def _announce(self, level: Level, kind: str, lane: str | None, message: str) -> None:
        text, release = self._mask(plain(message))[:MAX_MESSAGE_CHARS], self._release.hash if self._release else None
        with self._writing:
            self._last_id += 1
            event = Event(self._last_id, utc_now(), level, kind, lane, text, socket.gethostname(), release)
            append_event(event)
            self._unsent.append(event)
        self._wanted.set()
        with suppress(OSError):
            if paths.watcher_log().stat().st_size > MIB:
                paths.watcher_log().write_bytes(b"")
        say(str(event))

    def _send_all(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            while self._release and self._unsent:
                event = self._unsent.popleft()
                if (argv := notify_command(self._release)) and event.kind != NOTIFY_FAILED:
                    self._send(argv, event, Path(self._release.source).parent)
                _note_sent(event.id)

    def _send(self, argv: list[str], event: Event, folder: Path) -> None:
        """Say so once when the command starts to fail."""
        cwd = folder if folder.is_dir() else None
        try:
            code = runner.outcome(
                argv, feed=event.as_line(), timeout_s=NOTIFY_TIMEOUT_S, cwd=cwd, stdout=DEVNULL
            ).returncode
            problem = f"{argv[0]} exited with code {code}." if code else None
        except CouldNotRun as error:
            problem = str(error)
        if problem and not self._has_failed:
            self.warn(NOTIFY_FAILED, None, f"watch.notify: {problem} It is run again for each later event.")
        self._has_failed = bool(problem)


def _last_sent() -> int | None:
    with suppress(OSError, ValueError):
        return int(_sent_file().read_text())
    return None


def _note_sent(event_id: int) -> None:
    with suppress(OSError):
        draft = _sent_file().with_suffix(".part")
        draft.write_text(str(event_id))
        draft.replace(_sent_file())


def _sent_file() -> Path:
    return paths.events_file().with_suffix(".sent")
