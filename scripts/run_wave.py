"""Run the trials of a target file's queues, here or on Ray. The same command resumes a wave that was killed.

python scripts/run_wave.py --target mission.target.toml [--address 127.0.0.1:6379]
"""

import time
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

from seatrial.base.console import Elapsed, plain
from seatrial.base.errors import BadInput, CouldNotRun, SeatrialError
from seatrial.base.masking import Mask, without_quoted
from seatrial.base.secrets import known_values, required
from seatrial.base.signals import Signals
from seatrial.base.verdict import Verdict, overall
from seatrial.box.lock import exclusive
from seatrial.cli import command
from seatrial.evidence.writer import Evidence
from seatrial.fleet.pods import Pods
from seatrial.fleet.targetfile import PLACEHOLDER, SEED, TargetFile, load_target
from seatrial.waves import pools
from seatrial.waves.health import Event, Watch
from seatrial.waves.standing import WaveStatus, standing
from seatrial.waves.store import FILE, Store
from seatrial.waves.trials import Attempt, Trial, expand, read_figures, shown

TICK_S, PODS_RETRY_S = 0.5, 60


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


class Driver:
    def __init__(self, file: TargetFile, store: Store, pool: pools.WorkerPool, evidence: Evidence) -> None:
        self.file, self.target, self.store, self.pool, self.evidence = file, file.target, store, pool, evidence
        self.secrets = {
            name: {variable: required(variable, f"queue.{name}") for variable in self.target.resolved(name).secrets}
            for name in self.target.queue
        }
        self._mask = Mask([*known_values(), *(value for listed in self.secrets.values() for value in listed.values())])
        self.waiting: dict[str, deque[Trial]] = {}
        trials = self._expand()
        self.watch = Watch(self.target.health, (trial for trial in trials if trial.state == "done"), time.monotonic())
        self._next_check = self._next_pods = 0.0

    def run(self, progress: Elapsed) -> None:
        ended = 0
        self._check()
        while self._start() or self.pool.running:
            for trial, outcome in self.pool.wait(TICK_S):
                self._store(trial, outcome["last_line"], outcome["error"], outcome["worker"], outcome["seconds"])
                ended += 1
            waiting = sum(map(len, self.waiting.values()))
            progress.label = f"{ended:,} ended, {len(self.pool.running)} in flight, {waiting:,} waiting"
            self._check()

    def tell(self, event: Event) -> None:
        self.store.add_event(*event)
        self.evidence.note(": ".join(event))

    def _expand(self) -> list[Trial]:
        """Fill each queue that has no trials yet: at the start all, and later a battery whose turn has come."""
        queues = expand(self.target, self.store.attempts())
        for name, trials in queues.items():
            if trials and name not in self.waiting:
                self.waiting[name] = deque(trial for trial in trials if trial.state == "pending")
        return [trial for trials in queues.values() for trial in trials]

    def _start(self) -> bool:
        in_flight, before = Counter(trial.queue for trial in self.pool.running.values()), len(self.pool.running)
        for name in sorted(self.waiting, key=lambda name: -self.target.resolved(name).priority):
            waiting = self.waiting[name]
            while waiting and in_flight[name] < (waiting[0].spec.max_pending or self.target.wave.max_pending):
                if len(self.pool.running) >= self.target.wave.max_pending or not self.pool.has_room(waiting[0].spec):
                    return len(self.pool.running) > before  # a lower priority must not take the room that frees up
                trial = waiting.popleft()
                env = trial.spec.env | self.secrets[name] | {"SEATRIAL_TRIAL": trial.id}
                self.pool.start(trial, env, str(self.file.path.parent))
                in_flight[name] += 1
        return len(self.pool.running) > before

    def _store(self, trial: Trial, last_line: str, error: str | None, worker: str, seconds: float) -> None:
        error = error and without_quoted(error, self.secrets[trial.queue].values())
        error = error and self._mask(" ".join(plain(error).split()))
        error = f"{error[:40]} ... {error[-300:]}" if error and len(error) > 345 else error
        self.store.add(trial, Attempt(read_figures(last_line), error, worker, seconds, time.time()))
        if fault := trial.fault(trial.attempts[-1]):
            self.tell((fault[0], f"{trial.queue}, {shown(trial.params)}, attempt {len(trial.attempts)}: {fault[1]}"))
        for event in self.watch.ended(trial, time.monotonic()):
            self.tell(event)
        if trial.state == "pending":
            self.waiting[trial.queue].append(trial)
        elif not self.waiting[trial.queue] and all(other.queue != trial.queue for other in self.pool.running.values()):
            self._expand()

    def _check(self) -> None:
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + TICK_S
        for event in self.watch.check(self.pool.workers(), now):
            self.tell(event)
        if now >= self._next_pods:
            try:
                self._stop_overdue_pods()
            except SeatrialError as error:
                self._next_pods = now + PODS_RETRY_S
                self.tell(("pods", str(error)))

    def _stop_overdue_pods(self) -> None:
        if not ((pods := Pods(self.file)).overdue() or pods.due_to_join()):
            return
        with Pods.locked(self.file) as pods:
            for name, why in pods.why_ended(pods.stop_overdue()).items():
                self.tell(("pods", f"ended {name}, which was {why}"))
        if pods.why_unchecked:
            raise CouldNotRun(pods.why_unchecked)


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
