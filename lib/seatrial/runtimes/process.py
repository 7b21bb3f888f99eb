"""The `process` runtime: each service is a detached process on the box, with a small one that trims its log."""

import functools
import os
import subprocess
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from urllib.parse import urlsplit

import psutil

from seatrial.base import paths, runner
from seatrial.base.errors import CouldNotRun
from seatrial.base.secrets import secret
from seatrial.client.local import is_healthy
from seatrial.engines import ENGINES, llamacpp_programs
from seatrial.engines.common import KnownImage
from seatrial.engines.vllm_six_bit import with_plugin
from seatrial.runtimes import process_logs, process_programs
from seatrial.runtimes.common import ImageNeeds, LaneInputs, render_gateway, write_gateway_files
from seatrial.runtimes.compose_file import STOP_GRACE_S
from seatrial.runtimes.observed import Observed, newest_of_each
from seatrial.runtimes.process_table import (
    MARK_HASH,
    MARK_HEALTH,
    MARK_NAME,
    MARK_PROGRAM,
    MARK_PROGRAM_FILES,
    MARK_PROJECT,
    MARK_TRIMMER,
    ServiceProcesses,
    find_services,
    hold_port,
    is_alive,
    marks_file,
)
from seatrial.spec.board import Board
from seatrial.spec.lane_paths import path_on_box
from seatrial.spec.release import Release, Service, instance_name, split_instance_name
from seatrial.spec.replicas import lane_name
from seatrial.spec.shape import GATEWAY, GatewaySpec

# Only what it takes to find programs and libraries. Engines read their flags from variables too
# (LLAMA_ARG_*, VLLM_*), and the shape alone must reproduce a deployment.
INHERITED = ("PATH", "HOME", "USER", "LANG", "TMPDIR", "LD_LIBRARY_PATH", "CUDA_HOME")
BINDS_AS_ROOT = False

_children: dict[str, subprocess.Popen[bytes]] = {}  # by instance: started by this driver, so their exit codes are known
_trimmers: dict[str, subprocess.Popen[bytes]] = {}
PROCESS_PORTS = range(20000, 30000)  # below the ports that Linux hands to outgoing connections


def lane_service(inputs: LaneInputs) -> Service:
    name, lane, engine = inputs.name, inputs.lane, ENGINES[inputs.lane.engine]
    port = lane.port or _port_of(name)
    on_box = functools.partial(path_on_box, inputs.mounts)  # a process has no mounts
    model = inputs.overlay.folder if inputs.overlay else inputs.model
    program, *leading = lane.command or engine.COMMAND
    program = str(inputs.shape_path.parent / paths.expand(program)) if "/" in program else program
    env = engine.environment(str(paths.hub())) | {key: on_box(value) for key, value in lane.env.items()}
    if lane.gpus:  # CUDA numbers the fastest card first, unless it is told to follow nvidia-smi
        env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, lane.gpus))}
    return Service(
        name=name,
        command=[on_box(word) for word in (program, *leading)],
        arguments=[
            on_box(word) for word in engine.arguments(lane_name(name), lane, model, "127.0.0.1", port, inputs.adapter)
        ],
        port=port,
        env=with_plugin(env, inputs.plugin),
        secrets=dict.fromkeys(lane.secrets, True),
        mounts=inputs.mounts,
        health_url=f"http://127.0.0.1:{port}/health",
        boot_timeout_s=lane.boot_timeout_s,
        workers=lane.workers,
        link=lane.link,
        is_node=bool(lane.workers),
    )


def gateway_files(gateway: GatewaySpec) -> dict[str, str]:
    return {}


def gateway_service(gateway: GatewaySpec, files_hash: str) -> Service:
    return render_gateway(
        gateway,
        bind=gateway.bind,
        folder=paths.routing_folder(),
        flags=[],
        command=["python3", str(paths.gateway_folder(files_hash) / "gateway.py")],
        health_url=f"{gateway.url}/health",
    )


def in_slot(service: Service, slot: int) -> Service:
    if slot == service.slot:
        return service
    port, arguments = _port_of(instance_name(service.name, slot)), list(service.arguments)
    arguments[arguments.index("--port") + 1] = str(port)
    moved = {"slot": slot, "port": port, "arguments": arguments, "health_url": f"http://127.0.0.1:{port}/health"}
    return service.model_copy(update=moved)


def lane_url(service: Service) -> str:
    return f"http://127.0.0.1:{service.port}"


def listen_address(service: Service) -> str | None:
    return service.publish_on or "127.0.0.1"


def store(release: Release) -> None:
    process_logs.make_logs_private()
    write_gateway_files(release)


def has_argv(service: Service, seen: Observed) -> bool:
    arguments = in_slot(service, seen.slot).arguments
    return seen.argv[-len(arguments) :] == arguments  # an interpreter or a wrapper may come first


def versions(release: Release) -> dict[str, str]:
    for name in release.lanes:
        if release.services[name].command[0] != llamacpp_programs.SERVER:
            process_programs.executable(release.services[name])
    return {}


def gpu_access(board: Board) -> str | None:
    return None


def image_needs(service: Service, known: KnownImage) -> ImageNeeds | None:
    return None


def program_id(service: Service) -> str | None:
    with suppress(CouldNotRun):
        return None if process_programs.needs_fetching(service) else process_programs.files_fingerprint(service)
    return None


def run_once(service: Service, argv: list[str], timeout_s: float) -> subprocess.CompletedProcess[str]:
    argv = [process_programs.executable(service) if argv[0] == service.command[0] else argv[0], *argv[1:]]
    env, folder = _inherited(INHERITED) | service.env, paths.home() if paths.home().exists() else None
    return runner.outcome(argv, env=env, timeout_s=timeout_s, inherit=False, cwd=folder)


def prepare(release: Release) -> dict[str, str]:
    write_gateway_files(release)
    return {
        name: process_programs.describe(release.services[name])
        for name in sorted(release.services, key=lambda name: name != GATEWAY)
    }


def program_change(service: Service, seen: Observed) -> str | None:
    if seen.program is None:
        return None
    if process_programs.needs_fetching(service):
        return f"its program, {seen.program}, is no longer on the PATH"
    try:
        program, files = process_programs.describe(service), process_programs.files_fingerprint(service)
    except CouldNotRun:  # preflight says why
        return None
    if program != seen.program:
        return f"its program changed: {seen.program} -> {program}"
    return None if files == seen.program_files else f"its program, {program}, was replaced since it started"


def instances(name: str | None = None) -> list[Observed]:
    found = {}
    for instance, child in _children.items():
        service, slot = split_instance_name(instance)
        if name in (None, service) and child.poll() is not None:
            found[instance] = Observed(service, "process", "", running=False, exit_code=child.returncode, slot=slot)
    for instance, processes in _services().items():
        if name in (None, split_instance_name(instance)[0]) and processes.members:
            with suppress(psutil.Error, ProcessLookupError):  # it ended while we looked
                seen = _observed(instance, processes)
                if seen.running or instance not in found:  # another driver may have started it again
                    found[instance] = seen
    return list(found.values())


def observe(name: str | None = None) -> dict[str, Observed]:
    return newest_of_each(instances(name))


def start(release: Release, service: Service) -> None:
    own = _inherited((*INHERITED, "PYTHONPATH") if service.name == GATEWAY else INHERITED)  # it runs on our own Python
    argv, marks = [process_programs.executable(service), *service.argv[1:]], _marks(service)
    env = own | service.env | {name: secret(name) for name in service.secrets} | marks
    env["SPT_NOENV"] = "1"  # or setproctitle, which vLLM's workers call, overwrites the marks
    with marks_file(marks) as stdin:
        log = process_logs.start_new_log(service.instance)
        _children[service.instance] = runner.spawn(argv, env, log, paths.home(), stdin)
    trimmer = process_logs.trimmer_command(service.instance)
    _trimmers[service.instance] = runner.spawn(trimmer, own | marks | {MARK_TRIMMER: "1"}, None, paths.home())


def prepare_start(release: Release, service: Service) -> None:
    _marks(service)  # the program's version is remembered


def undo_prepared() -> None:
    """Do nothing: a process leaves nothing before it starts."""


def stop(name: str, slot: int | None = None) -> None:
    for instance in _instance_names(name) if slot is None else [instance_name(name, slot)]:
        _stop_instance(instance, _ask_to_end, STOP_GRACE_S)


def kill(name: str) -> None:
    for instance in _instance_names(name):
        # Frozen first: vLLM answers a waiting request with an empty 200 on SIGTERM, and with a 500 if its core dies.
        _stop_instance(instance, psutil.Process.suspend, 0)


def built_images(release: Release) -> list[str]:
    return []


def image_bytes(release: Release, image: str) -> int | None:
    return None


def remove_image(image: str) -> None:
    """Do nothing: a process has no image."""


def _ask_to_end(member: psutil.Process) -> None:
    member.terminate()
    member.resume()  # a stopped process would not see SIGTERM


def _stop_instance(name: str, first: Callable[[psutil.Process], None], grace_s: float) -> None:
    members: list[psutil.Process] = []
    for end, patience_s in ((first, grace_s), (psutil.Process.kill, 60)):
        found = _services().get(name, ServiceProcesses())
        members = [*filter(is_alive, members), *found.members, *found.trimmers]
        for member in members:
            with suppress(psutil.NoSuchProcess):
                end(member)
        deadline = time.monotonic() + patience_s
        while any(map(is_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.01)
    for started in (_children, _trimmers):
        if child := started.pop(name, None):
            child.poll()
    if stuck := [*filter(is_alive, members), *_services().get(name, ServiceProcesses()).members]:
        raise CouldNotRun(f"{name}: process {stuck[0].pid} survived SIGKILL. The box may need a reboot.")


def clean() -> None:
    """Do nothing: processes share nothing, and their logs stay to be read."""


def logs(name: str, lines: int, slot: int | None = None) -> str:
    return process_logs.last_lines(_logged_as(name, slot), lines)


def follow_command(name: str, lines: int, slot: int | None = None) -> list[str]:
    return ["tail", "-n", str(lines), "-F", str(process_logs.log_file(_logged_as(name, slot)))]


def _logged_as(name: str, slot: int | None) -> str:
    newest = observe(name).get(name) if slot is None else None
    return newest.instance if newest else instance_name(name, slot or 0)


def _instance_names(name: str) -> set[str]:
    return {instance for instance in (*_children, *_services()) if split_instance_name(instance)[0] == name}


def _port_of(instance: str) -> int:
    """Derive the port from the name, not the position, so that adding a lane restarts no other."""
    return PROCESS_PORTS[zlib.crc32(f"{paths.project()}/{instance}".encode()) % len(PROCESS_PORTS)]


def _inherited(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _marks(service: Service) -> dict[str, str]:
    program = process_programs.executable(service)
    with suppress(CouldNotRun):  # a version that cannot be asked must not stop a restore
        program = process_programs.describe(service)
    return {
        MARK_PROJECT: paths.project(),
        MARK_NAME: service.instance,
        MARK_HASH: service.hash,
        MARK_HEALTH: service.health_url,
        MARK_PROGRAM: program,
        MARK_PROGRAM_FILES: process_programs.files_fingerprint(service),
    }


def _services() -> dict[str, ServiceProcesses]:
    # An engine that has exited may have left workers in its session, unless its pid is another process's by now.
    leaders = {
        child.pid: name for name, child in _children.items() if child.poll() is None or not psutil.pid_exists(child.pid)
    }
    return find_services(leaders)


def _observed(instance: str, processes: ServiceProcesses) -> Observed:
    first = min(processes.members, key=lambda member: (member.create_time(), member.pid))
    env = first.environ()
    marks = processes.marks.get(first.pid, {})
    running = os.getsid(first.pid) == first.pid  # else the engine is gone, and these are its workers
    health_url = marks.get(MARK_HEALTH, "")
    name, slot = split_instance_name(instance)
    return Observed(
        name=name,
        slot=slot,
        runtime="process",
        hash=marks.get(MARK_HASH, ""),
        running=running,
        healthy=running and is_healthy(health_url) and hold_port(processes.members, health_url),
        started_at=datetime.fromtimestamp(first.create_time(), timezone.utc).isoformat(),
        pid=first.pid,
        argv=first.cmdline(),
        ports=[urlsplit(health_url).port or 0],
        env=env,
        program=marks.get(MARK_PROGRAM),
        program_files=marks.get(MARK_PROGRAM_FILES, ""),
    )
