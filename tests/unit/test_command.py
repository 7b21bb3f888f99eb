import io
import json
import os
import subprocess
import sys

import psutil
import pytest

from seatrial.base.console import show
from tests.support.servers import wait_until

NOISY = """
import ctypes, os, sys
from seatrial import command, errors, runner
held = sys.stdout
def job():
    print("library"), print("handler", file=held), os.write(1, b"raw\\n"), ctypes.CDLL(None).puts(b"buffered")
    runner.attach(["echo", "child"])
    {ending}
sys.exit(command.run(job, as_json=True))
"""
FOLLOWING = """
import sys
from seatrial import command, runner
sys.exit(command.run(lambda: runner.attach(["sh", "-c", "echo line; exec sleep 60"]), as_json=False))
"""


def run_noisy(ending, closing=""):
    argv = ["sh", "-c", f'exec "$@" {closing}', "sh", sys.executable, "-c", NOISY.format(ending=ending)]
    return subprocess.run(argv, env=os.environ | {"PYTHONUNBUFFERED": ""}, capture_output=True, text=True)


def test_json_is_alone_on_stdout_whatever_else_prints():
    done = run_noisy("return command.Result()")
    assert (done.returncode, done.stdout) == (0, "{}\n")
    assert sorted(done.stderr.split()) == ["buffered", "child", "handler", "library", "raw"]


@pytest.mark.parametrize("closing", ["", "2>&-", "<&- 2>&-"])
def test_an_error_is_alone_on_stdout_too(closing):
    done = run_noisy("raise errors.BadInput('No.')", closing)
    assert (done.returncode, json.loads(done.stdout)["error"]) == (2, "No.")


def test_a_closed_stdout_stops_no_run():
    assert run_noisy("return command.Result()", ">&-").returncode == 0


def test_without_json_a_followed_log_stays_on_stdout_and_sigterm_ends_its_follower():
    with subprocess.Popen([sys.executable, "-c", FOLLOWING], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "line\n"
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        process.terminate()
        process.communicate(timeout=30)  # a follower that lived on would hold the pipe open
    assert process.returncode == 130


def test_a_terminal_that_lacks_a_character_stops_no_command(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    show("caf\u00e9")
    assert terminal.buffer.getvalue() == b"caf?\n"
