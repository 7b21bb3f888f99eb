"""The `seatrial` command, killed with SIGKILL right after its Nth write of the journal or start of a service.

With `start` in place of N, right after its first start of a service.
"""

import os
import signal
import sys

from seatrial.__main__ import main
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
    State.save = fatal(State.save)
for runtime in RUNTIMES.values():
    runtime.start = fatal(runtime.start)
main()
