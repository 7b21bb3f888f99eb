import importlib
import sys

from seatrial import command
from seatrial.evidence import Evidence

SUITES = ["overhead", "client"]


def run(suite):
    evidence = Evidence("bench", suite)
    for benchmark in importlib.import_module(f"bench.{suite}").BENCHMARKS:
        with evidence.step(benchmark.__name__):
            evidence.note(" ".join(benchmark.__doc__.split()), quiet=True)
            for check in benchmark():
                evidence.add_check(check)
    return evidence.finish("Measured.")


sys.exit(max(command.run(lambda suite=suite: run(suite), as_json=False) for suite in sys.argv[1:] or SUITES))
