import importlib
import sys
from dataclasses import replace

from seatrial.cli import command
from seatrial.evidence.writer import Evidence

# Those that need torch, vLLM, a cluster or an hour are run by name.
SUITES = ["overhead", "gateway", "client", "decisions", "corpus", "fleet", "acceptance", "handover", "watcher"]
SUITES += ["quality", "tuning", "replicas"]


def run(suite):
    with Evidence("bench", suite) as evidence:
        return measure(suite, evidence)


def measure(suite, evidence):
    for benchmark in importlib.import_module(f"bench.{suite}").BENCHMARKS:
        with evidence.step(benchmark.__name__):
            method = " ".join(benchmark.__doc__.split())
            evidence.note(method, quiet=True)
            for number, check in enumerate(benchmark()):
                evidence.add_check(replace(check, figures=check.figures | {"method": "The same" if number else method}))
    return evidence.finish("Measured.")


if __name__ == "__main__":  # the soak starts interpreters that import this
    sys.exit(max(command.run(lambda suite=suite: run(suite), as_json=False) for suite in sys.argv[1:] or SUITES))
