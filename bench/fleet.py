"""Planning a large fleet, and a large wave."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import tomlkit

from bench.measure import at_most, wall_s

SLOW_SSH = "#!/bin/sh\nsleep 1; echo seatrial-box $$; exit 97\n"  # a host that has no Seatrial yet


def median_s(target, *argv):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mission.target.toml").write_text(tomlkit.dumps({"schema": 1, **target}))
        Path(folder, "ssh").write_text(SLOW_SSH)
        Path(folder, "ssh").chmod(0o755)
        env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "SEATRIAL_HOME": folder}
        # The output is searched, since a plan with something to do exits 1.
        script = '"$0" -m seatrial "$1" --check --json | grep -q "$2"'
        return statistics.median(
            wall_s(["sh", "-c", script, sys.executable, *argv], cwd=folder, env=env) for _ in range(5)
        )


def planning_50_hosts():
    """The whole of `fleet.plan`, with a stand-in for ssh that answers after 1 s. The median of 5."""
    hosts = {f"h{number}": {"ssh": f"h{number}", "shape": "cpu-small"} for number in range(50)}
    yield at_most(
        "fleet.plan",
        "Planning 50 hosts",
        median_s({"fleet": {"hosts": hosts}}, "fleet.plan", '"h49": {"action": "add"'),
        5,
        "{value:.1f} s (target: at most {target:g})",
    )


def planning_10000_trials():
    """The whole of `wave --check` on a grid of 10,000 trials. The median of 5."""
    grid = {name: list(range(10)) for name in "abcd"}
    queue = {"command": ["true", "{a}", "{b}", "{c}", "{d}"], "grid": grid, "metric": "loss", "better": "lower"}
    yield at_most(
        "wave.plan",
        "Planning 10,000 trials",
        median_s({"queue": {"q": queue}}, "wave", '"pending": 10000'),
        2,
        "{value:.1f} s (target: at most {target:g})",
    )


BENCHMARKS = [planning_50_hosts, planning_10000_trials]
