"""The `seatrial` command, killed with SIGKILL right after its Nth write of the journal or start of a service."""

import os
import signal
import sys

from seatrial.__main__ import main
from seatrial.runtimes import RUNTIMES
from seatrial.state import State

left = int(sys.argv.pop(1))


def fatal(function):
    def wrapped(*args):
        global left
        function(*args)
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    return wrapped


State.save = fatal(State.save)
for runtime in RUNTIMES.values():
    runtime.start = fatal(runtime.start)
main()
