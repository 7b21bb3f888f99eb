"""Dropping the kernel's caches on a board with unified memory.

CUDA counts the page cache as used. And a Thor keeps a stopped engine's memory, as used, until the caches are dropped.
"""

import os
import shlex
import shutil

from seatrial.base import runner

DROP = ["sysctl", "-w", "vm.drop_caches=3"]


def try_to_drop() -> bool:
    argv = DROP if os.geteuid() == 0 else ["sudo", "-n", *DROP]
    return runner.attempt(["sync"], 300) is not None and runner.attempt(argv, 300) is not None


def drop_caches() -> str:
    """Drop the caches, and return a line for the transcript."""
    if try_to_drop():
        return "dropped the page cache"
    return f"warning: cannot drop the page cache, so this boot may be refused. Let sudo run `{shlex.join(DROP)}`."


def command_that_allows_it() -> str:
    sysctl = shutil.which(DROP[0], path="/usr/sbin:/sbin") or "/usr/sbin/sysctl"
    return f'echo "$USER ALL=(root) NOPASSWD: {sysctl} {shlex.join(DROP[1:])}" | sudo tee /etc/sudoers.d/seatrial'
