"""Finding a service's processes on the box, and whether they hold its port.

There are no pid files to go stale. A service's processes carry marks in their environment, and are found by them: that
holds through a killed driver, a reboot and a reused pid. A command such as `env -i` drops the marks. Its processes are
found by their session, or by the log that they write, and the log's trimmer carries the marks for them.
"""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from seatrial.base import paths
from seatrial.runtimes.process_logs import LOG_NAME, log_folder

MARK_PROJECT, MARK_NAME = "SEATRIAL_PROJECT", "SEATRIAL_SERVICE"
MARK_HASH, MARK_HEALTH = "SEATRIAL_SERVICE_HASH", "SEATRIAL_SERVICE_HEALTH"
MARK_PROGRAM, MARK_PROGRAM_FILES = "SEATRIAL_SERVICE_PROGRAM", "SEATRIAL_SERVICE_PROGRAM_FILES"
MARK_TRIMMER = "SEATRIAL_LOG_TRIMMER"


@dataclass
class ServiceProcesses:
    members: list[psutil.Process] = field(default_factory=list)  # the engine and its workers
    trimmers: list[psutil.Process] = field(default_factory=list)
    marks: dict[str, str] = field(default_factory=dict)  # the trimmer's


def find_services(leaders: dict[int, str]) -> dict[str, ServiceProcesses]:
    """Return this home's services by name. `leaders` names the processes that this driver started, by pid."""
    project, logs, services = (
        paths.project(),
        log_folder().resolve(),
        defaultdict[str, ServiceProcesses](ServiceProcesses),
    )
    sessions, unmarked = dict(leaders), []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):  # it is gone, or another user's
            process = psutil.Process(pid)
            env, session = process.environ(), os.getsid(pid)
            name = env.get(MARK_NAME) if env.get(MARK_PROJECT) == project else _log_written(pid, logs)
            if name and MARK_TRIMMER in env:
                services[name].trimmers.append(process)
                services[name].marks = env
            elif name:
                services[name].members.append(process)
                sessions |= {session: name} if session == pid else {}
            else:
                unmarked.append((session, process))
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


def _log_written(pid: int, logs: Path) -> str | None:
    for stream in (1, 2):
        with suppress(FileNotFoundError):
            target = Path(f"/proc/{pid}/fd/{stream}").readlink()
            if target.parent == logs and (found := LOG_NAME.fullmatch(target.name)):
                return found[1]
    return None
