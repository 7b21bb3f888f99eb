import json
import os
import sys
from dataclasses import dataclass

import pytest

from seatrial import command, runner
from seatrial.errors import CouldNotRun


@dataclass
class Counted(command.Result):
    done: int

    def text(self):
        return f"{self.done} done"


NOISES = {
    "a library": lambda: print("noise"),
    "native code": lambda: os.write(1, b"noise\n"),
    "a child": lambda: runner.attach([sys.executable, "-c", "print('noise')"]),
}


def noisy(source, error=None):
    def job():
        NOISES[source]()
        if error:
            raise error
        return Counted(3)

    return job


@pytest.mark.parametrize("source", NOISES)
@pytest.mark.parametrize(("error", "key"), [(None, "done"), (CouldNotRun("No."), "error")])
def test_json_is_alone_on_stdout_whatever_else_prints(capfd, source, error, key):
    command.run(noisy(source, error), as_json=True)
    os.write(1, b"later")
    out, err = capfd.readouterr()
    assert out.endswith("later")
    assert key in json.loads(out.removesuffix("later"))
    assert "noise" in err


def test_without_json_a_followed_log_stays_on_stdout(capfd):
    command.run(noisy("a child"), as_json=False)
    assert capfd.readouterr().out == "noise\n3 done\n"
