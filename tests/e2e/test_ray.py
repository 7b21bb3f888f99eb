import os
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from seatrial.fleet.targetfile import load_target
from tests.support.box import unavailable
from tests.support.servers import wait_until
from tests.support.targets import queue, write_target

# A trial notes its start, and goes on once the test allows its number.
TRIAL = """n = int(a[0]) + 10 * int(a[1]); print(n, file=open('log', 'a'), flush=True)
while n >= int(open('allowed').read() or 0): time.sleep(0.05)
out(loss=n)"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    if not find_spec("ray"):
        unavailable("ray is not installed")
    # Without this file, a head asks the clouds' metadata addresses where it is, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps it on loopback
    script, pipe = Path(__file__).parents[1] / "support" / "ray_cluster.py", subprocess.PIPE
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short,  # its sockets' paths are limited
        subprocess.Popen(
            [sys.executable, script],
            env=os.environ | {"RAY_TMPDIR": short},
            stdin=pipe,
            stdout=pipe,
            text=True,
            bufsize=1,
        ) as process,
    ):
        process.address = next(line for line in process.stdout if line.startswith("address")).split()[1]
        yield process


def stored():
    if not (path := load_target().folder / "wave.sqlite").exists():
        return []
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT json_extract(figures, '$.loss'), error, worker FROM attempts").fetchall()


def test_a_wave_survives_a_dead_node_and_a_dead_driver_with_one_result_for_each_trial(box, cluster):
    def started():
        return Counter(map(int, Path("log").read_text().split()))

    Path("log").touch()
    Path("allowed").write_text("0")
    first = queue(TRIAL, "{x}", "{seed}", grid={"x": list(range(6))}, seeds=[0], max_pending=2)
    queues = {"q": first, "again": {"battery_of": "q", "top": 6, "seeds": [1], "max_pending": 1}}
    write_target(queue=queues, purge={"max_attempts": 1}, health={"silent_after": "2s"})
    driver = box.start("wave", "--address", cluster.address, "--json")
    try:
        wait_until(lambda: len(started()) == 2, 180)
        Path("allowed").write_text("4")
        wait_until(lambda: len(started()) == 6 and len(stored()) == 4)
        assert len({worker for *_, worker in stored()}) == 2
        cluster.stdin.write("\n")
        assert "killed\n" in cluster.stdout
        Path("allowed").write_text("12")
        wait_until(lambda: started()[12], 120)
        wait_until(lambda: "silent: " in box.start("fleet.status").communicate()[0])
        assert sorted([started()[4], started()[5]]) == [1, 2]  # Ray ran the dead node's trial again
    finally:
        driver.kill()
        printed, _ = driver.communicate()
    assert printed == ""  # Ray prints its news of the dead node, which must not come before the JSON
    before = started()
    Path("allowed").write_text("99")
    result = box.run("wave", "--address", cluster.address)
    assert (result["done"], result["failed"], result["pending"], result["best"]["params"]) == (12, 0, 0, {"x": 0})
    assert sorted((n, error) for n, error, _ in stored()) == [(n, None) for n in [*range(6), *range(10, 16)]]
    assert started() - before == Counter(range(12, 16))
