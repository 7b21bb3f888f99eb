"""Finding a service's processes on the box, and whether they hold its port.

There are no pid files to go stale. A service's processes carry marks in their environment, and are found by them: that
holds through a killed driver, a reboot and a reused pid. A command such as `env -i` drops the environment. So the marks
are also in a file that the service has as its stdin, and the rest of its session belongs to it too.
"""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import psutil

from seatrial.base import paths

MARK_PROJECT, MARK_NAME = "SEATRIAL_PROJECT", "SEATRIAL_SERVICE"
MARK_HASH, MARK_HEALTH = "SEATRIAL_SERVICE_HASH", "SEATRIAL_SERVICE_HEALTH"
MARK_PROGRAM, MARK_PROGRAM_FILES = "SEATRIAL_SERVICE_PROGRAM", "SEATRIAL_SERVICE_PROGRAM_FILES"
MARK_TRIMMER = "SEATRIAL_LOG_TRIMMER"


@dataclass
class ServiceProcesses:
    members: list[psutil.Process] = field(default_factory=list)  # the engine and its workers
    trimmers: list[psutil.Process] = field(default_factory=list)
    marks: dict[int, dict[str, str]] = field(default_factory=dict)  # by pid


@contextmanager
def marks_file(marks: dict[str, str]) -> Iterator[BinaryIO | None]:
    """Yield a deleted file that holds the marks. It is open at its end, so a program that reads it finds no input."""
    with ExitStack() as held:
        file: BinaryIO | None = None
        with suppress(OSError):  # on a full disk, the environment's marks must do
            descriptor, name = tempfile.mkstemp(prefix=_marks_prefix(), dir=paths.home())
            opened = held.enter_context(os.fdopen(descriptor, "r+b", buffering=0))
            Path(name).unlink()
            opened.write(json.dumps(marks).encode())
            file = opened
        yield file


def find_services(leaders: dict[int, str]) -> dict[str, ServiceProcesses]:
    """Return this home's instances by name. `leaders` names the processes that this driver started, by pid."""
    project, prefix, services = paths.project(), _marks_prefix(), defaultdict[str, ServiceProcesses](ServiceProcesses)
    sessions, unmarked = dict(leaders), []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):  # it is gone, or another user's
            process = psutil.Process(pid)
            env, session = process.environ(), os.getsid(pid)
            marks = env if env.get(MARK_PROJECT) == project else _marks_in_stdin(pid, prefix)
            if (name := marks.get(MARK_NAME)) is None:
                unmarked.append((session, process))
            elif MARK_TRIMMER in marks:
                services[name].trimmers.append(process)
            else:
                services[name].members.append(process)
                services[name].marks[pid] = marks
                sessions |= {session: name} if session == pid else {}
    for session, process in unmarked:
        if session in sessions and is_alive(process):
            services[sessions[session]].members.append(process)
    return services


def is_alive(member: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        # The first thread turns zombie while the others still hold the memory and the port.
        return member.is_running() and (member.status() != psutil.STATUS_ZOMBIE or member.num_threads() > 1)
    return False


def hold_port(members: list[psutil.Process], url: str) -> bool:
    """Tell whether only these processes can answer at the URL. Two engines may share a port without an error."""
    address, pids = urlsplit(url), {member.pid for member in members}
    sockets = psutil.net_connections("tcp")
    listening = [
        found for found in sockets if found.status == psutil.CONN_LISTEN and found.laddr[1:] == (address.port,)
    ]
    wildcards = ("::",) if ":" in (address.hostname or "") else ("0.0.0.0", "::")
    for host in (address.hostname, *wildcards):  # in the order in which the kernel prefers them
        if owners := {found.pid for found in listening if found.laddr[:1] == (host,)}:
            return owners <= pids
    return bool(listening) and all(found.pid in pids for found in listening)


def _marks_prefix() -> str:
    return f".marks-{paths.project()}-"


def _marks_in_stdin(pid: int, prefix: str) -> dict[str, str]:
    stdin = Path(f"/proc/{pid}/fd/0")
    with suppress(FileNotFoundError, ValueError):
        if stdin.readlink().name.startswith(prefix):
            return dict(json.loads(stdin.read_bytes()))
    return {}
