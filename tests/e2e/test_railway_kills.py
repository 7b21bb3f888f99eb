"""A real SIGKILL at every call of one apply to Railway: before the call is run, and after it but before its reply."""

import copy
import os
import queue
import shutil
import signal
import subprocess
import sys

import pytest

from seatrial.base import paths
from seatrial.scripts.reconcile_fleet import reconcile_fleet
from seatrial.scripts.show_fleet import show_fleet
from tests.support import fake_railway
from tests.support.fake_railway import PRODUCTION, QUICK

# It forks an apply for each line of input, so that no kill has to pay for the imports.
APPLIER = f"""
import importlib, os, sys
from seatrial.scripts.reconcile_fleet import reconcile_fleet
for name, value in {QUICK!r}.items():
    setattr(importlib.import_module("seatrial.fleet." + name.split(".")[0]), name.split(".")[1], value)
for _ in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        os._exit(reconcile_fleet(yes=True).exit_status())
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
BEFORE = {"kept": {"image": "kept:1"}, "changed": {"image": "changed:1"}, "removed": {"image": "removed:1"}}
AFTER = {
    "kept": BEFORE["kept"],
    "changed": {"image": "changed:1", "env": {"NEW": "1"}},
    "new": {"image": "new:1", "replicas": 2},
}


@pytest.mark.parametrize("is_run", [False, True])
def test_a_kill_at_any_call_is_repaired_by_the_next_apply(railway, monkeypatch, is_run):
    monkeypatch.setattr(fake_railway, "PAGE", 5)
    railway.declare(BEFORE)
    assert reconcile_fleet().verdict == "pass"
    ids, kept = {name: railway.ids(name) for name in BEFORE}, railway.deployment("kept")["id"]
    first_state, _ = copy.deepcopy(vars(railway)), shutil.copytree(paths.home(), "first-home")
    railway.declare(AFTER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    killed_at, pids = [], queue.Queue()
    with subprocess.Popen([sys.executable, "-c", APPLIER], text=True, bufsize=1, **pipes) as applier:

        def kill(handler, call):
            if is_run:
                call()
            killed_at.append(railway.calls[-1])
            os.kill(pids.get(), signal.SIGKILL)

        while True:
            for folder in (paths.home(), paths.evidence()):
                shutil.rmtree(folder)
            shutil.copytree("first-home", paths.home())
            vars(railway).update(copy.deepcopy(first_state))
            railway.calls, railway.faults = [], {len(killed_at) + 1: kill}
            applier.stdin.write("\n")
            pids.put(int(applier.stdout.readline()))
            if (code := int(applier.stdout.readline())) != -signal.SIGKILL:
                break

            assert (reconcile_fleet(yes=True).verdict, show_fleet().verdict) == ("pass", "pass"), killed_at
            assert railway.running() == [("changed", "changed:1", 1), ("kept", "kept:1", 1), ("new", "new:1", 2)]
            assert railway.deployment("changed")["variables"]["NEW"] == "1"
            assert ({name: railway.ids(name) for name in BEFORE}, len(railway.ids("new"))) == (ids, 1)
            assert (railway.deployment("kept")["id"], len(railway.configs[PRODUCTION])) == (kept, 3 + 3)
    print(f"{len(killed_at)} kills")
    assert (code, killed_at, railway.mutations) == (0, railway.calls, ["Patch", "Create", "Patch", "Patch", "Patch"])
