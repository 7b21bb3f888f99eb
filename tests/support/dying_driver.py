"""The `seatrial` command, killed with SIGKILL after its Nth write of the journal or the routes, or start of a service.

With `start` in place of N, right after its first start of a service.
"""

import os
import signal
import sys

from seatrial.__main__ import main
from seatrial.box.router import Router
from seatrial.box.state import State
from seatrial.runtimes import RUNTIMES

when = sys.argv.pop(1)
left = 1 if when == "start" else int(when)


def fatal(function):
    def wrapped(*args):
        global left
        function(*args)
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    return wrapped


if when != "start":
    State.save, Router._write = fatal(State.save), fatal(Router._write)
    State.save_even_if_full = fatal(State.save_even_if_full)
for runtime in RUNTIMES.values():
    runtime.start = fatal(runtime.start)
main()
