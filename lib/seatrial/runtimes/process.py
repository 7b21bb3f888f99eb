"""The `process` runtime: each service is a detached process on the box.

There are no pid files to go stale. A service's processes carry marks in their environment, and are found
by them: that holds through a killed driver, a reboot and a reused pid.
"""

import functools
import os
import shutil
import subprocess
import sys
import time
import zlib
from collections import defaultdict, deque
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from seatrial.base import paths, runner
from seatrial.base.errors import CouldNotRun
from seatrial.base.files import content_hash, write_if_different
from seatrial.base.secrets import secret
from seatrial.client.api import is_healthy
from seatrial.engines import ENGINES, llamacpp_programs
from seatrial.runtimes.common import LaneInputs, path_on_box, render_gateway
from seatrial.runtimes.compose_file import STOP_GRACE_S
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY, GatewaySpec, Shape

MARK_PROJECT, MARK_NAME = "SEATRIAL_PROJECT", "SEATRIAL_SERVICE"
MARK_HASH, MARK_HEALTH = "SEATRIAL_SERVICE_HASH", "SEATRIAL_SERVICE_HEALTH"

# Only what it takes to find programs and libraries. Engines read their flags from variables too
# (LLAMA_ARG_*, VLLM_*), and the shape alone must reproduce a deployment.
INHERITED = ("PATH", "HOME", "USER", "LANG", "TMPDIR", "LD_LIBRARY_PATH", "CUDA_HOME")
BINDS_AS_ROOT = False

_children: dict[str, subprocess.Popen[bytes]] = {}  # started by this driver, so their exit codes are known
PROCESS_PORTS = range(20000, 30000)  # below the ports that Linux hands to outgoing connections


def lane_service(inputs: LaneInputs) -> Service:
    name, lane, engine = inputs.name, inputs.lane, ENGINES[inputs.lane.engine]
    # From the name, not the position, so that adding a lane restarts no other.
    port = lane.port or PROCESS_PORTS[zlib.crc32(f"{paths.project()}/{name}".encode()) % len(PROCESS_PORTS)]
    on_box = functools.partial(path_on_box, inputs.mounts)  # a process has no mounts
    model = inputs.overlay.folder if inputs.overlay else inputs.model
    program, *leading = lane.command or engine.COMMAND
    program = str(inputs.shape_path.parent / paths.expand(program)) if "/" in program else program
    return Service(
        name=name,
        command=[on_box(word) for word in (program, *leading)],
        arguments=[on_box(word) for word in engine.arguments(name, lane, model, "127.0.0.1", port, inputs.adapter)],
        port=port,
        env=engine.environment(str(paths.hub())) | {key: on_box(value) for key, value in lane.env.items()},
        secrets=dict.fromkeys(lane.secrets, True),
        mounts=inputs.mounts,
        health_url=f"http://127.0.0.1:{port}/health",
        boot_timeout_s=lane.boot_timeout_s,
    )


def gateway_files(gateway: GatewaySpec) -> dict[str, str]:
    return {}


def gateway_service(shape: Shape, lanes: dict[str, Service], files_hash: str) -> Service:
    return render_gateway(
        shape,
        {name: f"http://127.0.0.1:{service.port}" for name, service in lanes.items()},
        bind=shape.gateway.bind,
        flags=[],
        command=["python3", str(paths.gateway_folder(files_hash) / "gateway.py")],
        health_url=f"{shape.gateway.url}/health",
    )


def listen_address(service: Service) -> str | None:
    return service.publish_on or "127.0.0.1"


def store(release: Release) -> None:
    for name, text in release.gateway_files.items():
        write_if_different(paths.gateway_folder(content_hash(release.gateway_files)) / name, text.encode())


def has_argv(service: Service, seen: Observed) -> bool:
    return seen.argv[-len(service.arguments) :] == service.arguments  # an interpreter or a wrapper may come first


def versions(release: Release) -> dict[str, str]:
    for name in release.lanes:
        if release.services[name].command[0] != llamacpp_programs.SERVER:
            _executable(release.services[name])
    return {}


def prepare(release: Release) -> dict[str, str]:
    programs = {GATEWAY: f"aiohttp {metadata.version('aiohttp')}"}
    for name in release.lanes:
        service = release.services[name]
        is_embedded = service.command[0] == llamacpp_programs.SERVER
        programs[name] = llamacpp_programs.describe() if is_embedded else _executable(service)
    return programs


def observe(name: str | None = None) -> dict[str, Observed]:
    found = {}
    for service, child in _children.items():
        if name in (None, service) and child.poll() is not None:
            found[service] = Observed(service, "process", "", running=False, exit_code=child.returncode)
    for service, members in _marked().items():
        if name in (None, service) and service not in found:
            with suppress(psutil.Error, ProcessLookupError):  # it ended while we looked
                found[service] = _observed(service, members)
    return found


def start(release: Release, service: Service) -> None:
    inherited = (*INHERITED, "PYTHONPATH") if service.name == GATEWAY else INHERITED  # it runs on our own Python
    env = {name: os.environ[name] for name in inherited if name in os.environ} | service.env
    env |= {name: secret(name) for name in service.secrets}
    env |= {MARK_PROJECT: paths.project(), MARK_NAME: service.name}
    env |= {MARK_HASH: service.hash, MARK_HEALTH: service.health_url}
    env["SPT_NOENV"] = "1"  # or setproctitle, which vLLM's workers call, overwrites the marks
    log = _log_file(service.name)
    with suppress(FileNotFoundError):
        log.replace(log.with_suffix(".log.1"))
    argv = [_executable(service), *service.argv[1:]]
    _children[service.name] = runner.spawn(argv, env, log, cwd=paths.home())


def stop(name: str) -> None:
    for end, patience_s in ((psutil.Process.terminate, STOP_GRACE_S), (psutil.Process.kill, 60)):
        members = _marked().get(name, [])
        for member in members:
            with suppress(psutil.NoSuchProcess):
                end(member)
        deadline = time.monotonic() + patience_s
        while any(map(_is_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.02)
    if child := _children.pop(name, None):
        child.poll()
    if stuck := _marked().get(name):
        raise CouldNotRun(f"{name}: process {stuck[0].pid} survived SIGKILL. The box may need a reboot.")


def clean() -> None:
    """Do nothing: processes share nothing, and their logs stay to be read."""


def logs(name: str, lines: int) -> str:
    with suppress(FileNotFoundError), _log_file(name).open(encoding="utf-8", errors="replace") as log:
        return "".join(deque(log, maxlen=lines))
    return ""


def follow_command(name: str, lines: int) -> list[str]:
    return ["tail", "-n", str(lines), "-F", str(_log_file(name))]


def _log_file(name: str) -> Path:
    return paths.home() / "logs" / f"{name}.log"


def _executable(service: Service) -> str:
    program = service.command[0]
    if service.name == GATEWAY:
        return sys.executable
    if program == llamacpp_programs.SERVER:
        return str(llamacpp_programs.program(program))
    if found := shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent):
        return str(Path(found).absolute())
    raise CouldNotRun(f"{service.name}: `{program}` was not found. Install it, or set the lane's `command`.")


def _marked() -> dict[str, list[psutil.Process]]:
    project, members = paths.project(), defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error):  # it is gone, or another user's
            member = psutil.Process(pid)
            env = member.environ()
            if env.get(MARK_PROJECT) == project and MARK_NAME in env:
                members[env[MARK_NAME]].append(member)
    return members


def _is_alive(member: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        # The first thread turns zombie while the others still hold the memory and the port.
        return member.is_running() and (member.status() != psutil.STATUS_ZOMBIE or member.num_threads() > 1)
    return False


def _observed(name: str, members: list[psutil.Process]) -> Observed:
    first = min(members, key=lambda member: (member.create_time(), member.pid))
    env = first.environ()
    running = os.getsid(first.pid) == first.pid  # else the engine is gone, and these are its workers
    return Observed(
        name=name,
        runtime="process",
        hash=env.get(MARK_HASH, ""),
        running=running,
        healthy=running and is_healthy(env.get(MARK_HEALTH, "")),
        started_at=datetime.fromtimestamp(first.create_time(), timezone.utc).isoformat(),
        pid=first.pid,
        argv=first.cmdline(),
        ports=[urlsplit(env.get(MARK_HEALTH, "")).port or 0],
        env=env,
    )
