"""Fetching from conda-forge with a library that crashes as Python shuts down, which the real one does now and then."""

import os
import subprocess
import sys

import pytest

CRASHING_RATTLER = """
import atexit, os, signal
from types import SimpleNamespace

def crash():
    os.kill(os.getpid(), signal.SIGKILL)

atexit.register(crash)
print("a word from the library", flush=True)
Gateway = dict
VirtualPackage = SimpleNamespace(detect=list)

async def solve(channels, specs, **options):
    if os.environ["FAULT"] == "offline":
        raise RuntimeError("error sending request\\n\\nCaused by: dns error")
    return [
        SimpleNamespace(name=SimpleNamespace(normalized=name), version=version, build="cpu_0")
        for name, version in [("libgomp", "15"), ("llama.cpp", "7000"), ("openssl", "3")]
    ]

async def install(records, prefix, **options):
    os.makedirs(prefix, exist_ok=True)
    if os.environ["FAULT"] == "killed":
        crash()
"""
DESCRIBE = """
from seatrial.base.errors import CouldNotRun
from seatrial.engines import llamacpp_programs

try:
    print(llamacpp_programs.describe())
except CouldNotRun as error:
    print(error)
print("at hand:", llamacpp_programs.is_at_hand())
"""
REMEDY = "Retry, or put llama-server on the PATH."


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("none", ["llama.cpp 7000 cpu_0 (conda-forge)", "at hand: True"]),
        ("offline", ["Cannot fetch llama.cpp: error sending request", REMEDY, "at hand: False"]),
        ("killed", ["Cannot fetch llama.cpp: the installer exited -9", REMEDY, "at hand: False"]),
    ],
)
def test_a_program_that_fetches_llama_cpp_learns_how_it_went_and_exits_cleanly(tmp_path, fault, said):
    (library := tmp_path / "library").mkdir()
    (library / "rattler.py").write_text(CRASHING_RATTLER)
    (library / "describe.py").write_text(DESCRIBE)
    (tmp_path / "random.py").write_text("raise SystemExit('a script in the current folder was imported')")
    env = os.environ | {"PYTHONPATH": str(library), "PATH": "", "SEATRIAL_CACHE": str(tmp_path / "new"), "FAULT": fault}

    done = subprocess.run([sys.executable, library / "describe.py"], env=env, capture_output=True, text=True)

    assert (done.returncode, done.stdout.splitlines()) == (0, said), done.stderr
