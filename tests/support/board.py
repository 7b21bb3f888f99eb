"""A stand-in for a board with unified memory: its files, and its nvpmodel, nvidia-smi, tegrastats and sudo.

Like a Thor, it keeps a stopped engine's memory until the caches are dropped.
`python -m tests.support.board FOLDER ARGS` is the `seatrial` command on the board in that folder.
"""

import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from seatrial.__main__ import main

ORIN = {
    "model": "NVIDIA Jetson AGX Orin Developer Kit\0",
    "tegra": "# R39 (release), REVISION: 2.0, GCID: 1, BOARD: generic, EABI: aarch64\n",
    "modes": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >\n",
    "mode": "MAXN",
    "name": "Orin (nvgpu)",
    "driver_version": "595.78",
    "memory.total,memory.used": "[N/A], [N/A]",
    "sudo": "allowed",
}
TOTAL_GIB, HOST_GIB = 61.34, 5.8
PROGRAMS = {
    "nvpmodel": 'echo "NV Power Mode: $(cat mode)"; echo 0',
    "nvidia-smi": 'cat "${1#--query-gpu=}"',
    "tegrastats": "while :; do echo 'RAM 9/62841MB tj@71.5C VDD_GPU_SOC 30000mW/20000mW'; sleep 0.2; done",
    "sync": "true",
    "sudo": '[ "$(cat sudo) $*" = "allowed -n sysctl -w vm.drop_caches=3" ] || exit 1; echo >> drops\n'
    'for pid in $(ls held); do grep -qs "^State:.[^Z]" /proc/$pid/status || rm held/$pid; done',
}


class StandInBoard:
    def __init__(self, folder):
        self.folder = Path(folder)

    def create(self):
        for name in ("bin", "held"):
            (self.folder / name).mkdir(parents=True)
        self.set(**ORIN, drops="")
        for name, script in PROGRAMS.items():
            self.add_program(name, f"cd {shlex.quote(str(self.folder))}\n{script}")
        return self

    def set(self, **files):
        for name, text in files.items():
            (self.folder / name).unlink() if text is None else (self.folder / name).write_text(text)

    def add_program(self, name, script):
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def hold(self, pid, gib):
        (self.folder / "held" / str(pid)).write_text(str(gib))

    def free_gib(self):
        return TOTAL_GIB - HOST_GIB - sum(float(file.read_text()) for file in (self.folder / "held").iterdir())

    def read_text(self):
        """The board is its own /proc/meminfo."""
        kib = {"MemTotal": TOTAL_GIB, "MemFree": self.free_gib(), "Buffers": 0, "Cached": 0, "Shmem": 0}
        return "".join(f"{name}: {round(gib * 2**20)} kB\n" for name, gib in (kib | {"SReclaimable": 0}).items())

    def install(self, patch):
        """Make this process see the board, as a user who is not root and has memory to spare."""
        plenty = psutil.virtual_memory()._replace(available=2**33)
        patch.setenv("PATH", f"{self.folder / 'bin'}:{os.environ['PATH']}")
        patch.setattr(os, "geteuid", lambda: 1000)
        patch.setattr(psutil, "virtual_memory", lambda: plenty)
        patch.setattr("seatrial.spec.board.DEVICE_TREE_MODEL", self.folder / "model")
        patch.setattr("seatrial.checks.board_checks.TEGRA_RELEASE", self.folder / "tegra")
        patch.setattr("seatrial.checks.board_checks.POWER_MODES", self.folder / "modes")
        patch.setattr("seatrial.box.budget_inputs.MEMINFO", self)

    @property
    def command(self):
        root = Path(__file__).parents[2]
        return ["env", f"PYTHONPATH={root}", sys.executable, "-m", "tests.support.board", str(self.folder)]


if __name__ == "__main__":
    StandInBoard(sys.argv.pop(1)).install(pytest.MonkeyPatch())
    main()
