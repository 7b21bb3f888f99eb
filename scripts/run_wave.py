"""Run the trials of a target file's queues, here or on Ray. The same command resumes a wave that was killed.

python scripts/run_wave.py --target mission.target.toml [--address 127.0.0.1:6379]
"""

from dataclasses import dataclass
from pathlib import Path

from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput
from seatrial.base.signals import Signals
from seatrial.base.verdict import Verdict, overall
from seatrial.box.lock import exclusive
from seatrial.cli import command
from seatrial.evidence.writer import Evidence
from seatrial.fleet.targetfile import PLACEHOLDER, SEED, TargetFile, load_target
from seatrial.waves import pools
from seatrial.waves.driver import Driver
from seatrial.waves.standing import WaveStatus, standing
from seatrial.waves.store import FILE, Store


@dataclass
class Waved(WaveStatus, command.Result):
    verdict: Verdict
    results: Path
    transcript: Path | None = None

    def text(self) -> str:
        lines = [self.summary(), *map(str, self.checks), f"{self.verdict}. Results: {self.results}"]
        return "\n".join([*lines, f"Transcript: {self.transcript}"] if self.transcript else lines)

    def exit_status(self) -> int:
        return 1 if self.pending and not self.transcript else super().exit_status()


def run_wave(target: str = "", address: str = "", *, check: bool = False) -> Waved:
    file = load_target(target)
    if not file.target.queue:
        raise BadInput(f"{file.path}: it has no [queue.NAME], so there is nothing to run.")
    if check:
        with Store.opened(file.folder) as store:
            status = standing(file.target, store)
        return Waved(**vars(status), verdict=overall(status.checks), results=file.folder / FILE)
    file.claim()
    with (
        exclusive(file.folder / "wave.lock", f"Another wave of {file.name}"),
        Store.opened(file.folder, create=True) as store,
        pools.opened(address, file.target.wave.max_pending) as pool,
    ):
        warnings = _review(file, pool, is_local=not address)
        with Signals(), Evidence("wave", file.name) as evidence:
            with evidence.step("run"), Elapsed("running") as progress:
                for warning in warnings:
                    evidence.note(f"Warning: {warning}")
                Driver(file, store, pool, evidence).run(progress)
            status = standing(file.target, store)
            evidence.note(status.summary(), quiet=True)
            for finding in status.checks:
                evidence.add_check(finding)
            evidence.attach(status, "wave", without="checks")
            recorded = evidence.finish(f"{status.done:,} trials are done, and {status.failed:,} failed.")
    return Waved(**vars(status), verdict=recorded.verdict, results=file.folder / FILE, transcript=recorded.transcript)


def _review(file: TargetFile, pool: pools.WorkerPool, *, is_local: bool) -> list[str]:
    """Return warnings about the queues. One that could never run on this machine is an error."""
    warnings = []
    for name in file.target.queue:
        spec = file.target.resolved(name)
        if (lacking := pool.lacks(spec)) and is_local:
            raise BadInput(f"{file.path}: queue.{name}.{lacking}: this machine has fewer. Lower it, or use --address.")
        warnings += [f"no node has the {lacking} for {name} yet, so it waits for one"] if lacking else []
        used = {found[2] for found in PLACEHOLDER.finditer(" ".join(spec.command or []))}
        warnings += [
            f"the command of {name} has no {{{parameter}}}" for parameter in spec.parameters if parameter not in used
        ]
        if spec.battery_of and (first := file.target.queue[spec.battery_of]).command == spec.command:
            again = [seed for seed in spec.seeds or () if seed in (first.seeds or first.grid.get(SEED) or ())]
            warnings += [f"{name} repeats the seeds {again} that chose its configs, which biases it"] if again else []
    return warnings


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "target", "address", check="Run nothing, and exit 1 if a trial is pending.")
    return command.run_with_flags(run_wave, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
