"""Real processes that write one history."""

import subprocess
import sys
from pathlib import Path

import pytest

from seatrial.history import load_records

PATH = Path("history.jsonl")
WRITER = """
import sys
from seatrial.history import append_record
me, count = sys.argv[1], int(sys.argv[2])
for n in range(count):
    key = {"board": "b", "model": "m", "image": "i", "config": "shared"} if n % 2 else {}
    append_record("history.jsonl", key | {"cells": [{"workload": [me, n]}]})
    print(n, flush=True)
"""


def stored_workloads():
    return sorted(tuple(each["workload"]) for row in load_records(PATH) for each in row["cells"])


def test_eight_writers_of_200_rows_lose_none():
    argvs = [[sys.executable, "-c", WRITER, str(me), "200"] for me in range(8)]
    writers = [subprocess.Popen(argv, stdout=subprocess.DEVNULL) for argv in argvs]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert stored_workloads() == [(str(me), n) for me in range(8) for n in range(200)]


@pytest.mark.filterwarnings("ignore::seatrial.history.HistoryWarning")
def test_a_killed_writer_loses_nothing_that_it_had_written():
    acknowledged = set()
    for me in range(5):
        with subprocess.Popen([sys.executable, "-c", WRITER, str(me), "100000"], stdout=subprocess.PIPE) as writer:
            lines = [writer.stdout.readline() for _ in range(10 + me)]
            writer.kill()
            acknowledged |= {(str(me), int(line)) for line in [*lines, *writer.stdout] if line.endswith(b"\n")}
    assert acknowledged <= set(stored_workloads())
