"""One box through the soak's phases, and what is left at the end."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from bench.soak.operator import NotHealed, Operator, running_watcher
from bench.soak.traffic import Tally, tally
from seatrial.base import paths
from seatrial.box.events import read_events
from seatrial.box.live import read_box
from seatrial.box.watcher import watcher_status
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.process_table import MARK_NAME, MARK_PROJECT, is_alive
from tests.support.box import ScratchBox

KEEPS_RELEASE = {
    "roll_out_broken": 3,
    "tune": 0.5,
    "restart": 2,
    "prune": 1,
    "change_key": 2,
    "kill": 3,
}  # with weights
EVERY_ACTION = KEEPS_RELEASE | {"roll_out": 5, "roll_back": 3, "tune_and_adopt": 1}
SOME_VICTIMS = ["lane", "lane", "command"]
# Each phase: its share of the time, what is done, what is killed, and whose growth is counted from its start.
PHASES = [
    (0.35, EVERY_ACTION, [*SOME_VICTIMS, "gateway", "watcher"], None),
    (0.05, EVERY_ACTION, SOME_VICTIMS, None),
    (0.2, EVERY_ACTION, SOME_VICTIMS, "gateway"),
    (0.2, KEEPS_RELEASE, SOME_VICTIMS, None),
    (0.2, KEEPS_RELEASE, SOME_VICTIMS, "watcher"),
]
MUST_HAPPEN = ["rollout", "broken rollout", "rollback", "tune", "restart", "prune", "keys"]
MUST_HAPPEN += [f"kill {victim}" for victim in ("lane", "gateway", "watcher", "command")]
REST_S = 10  # for idle connections to close


@dataclass(frozen=True)
class Usage:
    pid: int
    mib: float
    files: int


@dataclass
class SoakReport:
    minutes: float = 0
    done: dict = field(default_factory=dict)
    requests: Tally = field(default_factory=Tally)
    longest_outage_s: float = 0
    slowest_s: float = 0  # of the requests that no tuning run held
    adoptions: int = 0
    faults: list = field(default_factory=list)
    strays: list = field(default_factory=list)
    usage: dict = field(default_factory=dict)  # by process: before and after


def soak(runtime, seed, minutes):
    """Run in a process of its own, since it sets the home. The box's folder is kept if anything went wrong."""
    folder = Path(tempfile.mkdtemp(prefix=f"soak-{runtime}-"))
    os.environ.update(SEATRIAL_HOME=f"{folder}/home", SEATRIAL_EVIDENCE=f"{folder}/evidence")
    box, report, began = ScratchBox(folder, runtime), SoakReport(), time.monotonic()
    box.watch = None
    try:
        operator = Operator(box, f"{runtime} {seed}")
        try:
            report.usage = run_phases(operator, minutes)
            report.strays += stray_processes()
        except NotHealed as error:
            operator.faults.append(str(error))
        report.minutes, report.done = (time.monotonic() - began) / 60, dict(operator.done)
        report.requests = tally(operator.traffic.replies, operator.kills)
        outages = [kill.is_back_at - kill.began for kill in operator.kills if kill.victim == "gateway"]
        report.longest_outage_s = min(max(outages, default=0), time.monotonic() - began)
        report.faults = [*operator.faults, *operator.traffic.faults, *logged_faults(box), *replaced(report.usage)]
        report.faults += [f"it ran no {kind}" for kind in MUST_HAPPEN if not operator.done[kind]]
        report.slowest_s, report.adoptions = slowest_s(operator), operator.adoptions
    finally:
        box.run("down", "--yes")
    time.sleep(1)
    report.strays += stray_processes()
    if report.faults or report.strays or report.requests.failed or report.requests.unaccepted:
        print(f"The box's files are in {folder}.")
    else:
        shutil.rmtree(folder)
    return report


def run_phases(operator, minutes):
    """The first actions are one of each, so that even a short run has them all."""
    before, deadline, first = {}, time.monotonic(), operator.rng.sample([*EVERY_ACTION], len(EVERY_ACTION))
    for share, actions, operator.victims, counted in PHASES:
        before |= {counted: usage_at_rest(counted)} if counted else {}
        deadline += share * minutes * 60
        with operator.traffic.flowing():
            while first or time.monotonic() < deadline:
                action = first.pop() if first else operator.rng.choices([*actions], [*actions.values()])[0]
                getattr(operator, action)()
                operator.wait_until_sound()
                time.sleep(operator.rng.uniform(0, 4))
    return {name: (usage, usage_at_rest(name)) for name, usage in before.items()}


def usage_at_rest(name):
    """Take a low count of open files, since each poll of the watcher opens a few for a moment."""
    time.sleep(REST_S)
    process = running_watcher() if name == "watcher" else psutil.Process(read_box().instances[name].pid or -1)
    counts = []
    for _ in range(120):
        counts.append(process.num_fds())
        time.sleep(0.13)
    usage = Usage(process.pid, process.memory_info().rss / 2**20, sorted(counts)[len(counts) // 5])
    print(f"The {name} at rest: {usage.mib:.2f} MiB, and {usage.files} open files", flush=True)
    return usage


def replaced(usage):
    return [f"the {name} was replaced unasked" for name, (before, after) in usage.items() if before.pid != after.pid]


def slowest_s(operator):
    return max(
        reply.ended - reply.began
        for reply in operator.traffic.replies
        if not any(reply.began < ended and reply.ended > began for began, ended in operator.tuning_spans)
    )


def logged_faults(box):
    files = [box.folder / "watchers.log", paths.watcher_log()]
    logs = {file.name: file.read_text(errors="replace") for file in files if file.exists()}
    logs["the gateway's log"] = RUNTIMES[box.runtime].logs("gateway", 10**6)
    events = [str(event) for event in read_events(10**6) if event.kind in ("error", "gave_up", "hung")]
    return events + [f"a traceback in {name}" for name, log in logs.items() if "Traceback" in log]


def stray_processes():
    """List what runs for this home and is not the watcher or a part of an instance that users reach."""
    box, watcher = read_box(), watcher_status().pid
    serving = {seen.instance for seen in box.instances.values() if seen.running and seen.is_routed}
    strays = [f"the instance {seen.instance}" for seen in box.observed if seen.instance not in serving]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if not is_alive(process):
                strays += [f"the watcher's zombie {process.name()}"] if process.ppid() == watcher else []
                continue
            env = process.environ()
            is_ours = env.get("SEATRIAL_HOME") == str(paths.home()) or env.get(MARK_PROJECT) == paths.project()
            if is_ours and process.pid not in (watcher, os.getpid()) and env.get(MARK_NAME) not in serving:
                strays.append(" ".join(process.cmdline()))
    return strays
