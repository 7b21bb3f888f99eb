"""A running wave: it starts trials by priority, stores what ends, and reports on health and overdue pods."""

import time
from collections import Counter, deque

from seatrial.base.console import Elapsed, plain
from seatrial.base.errors import SeatrialError
from seatrial.base.masking import Mask, without_quoted
from seatrial.base.secrets import known_values, required
from seatrial.evidence.writer import Evidence
from seatrial.fleet.pods import Pods, end_due_pods
from seatrial.fleet.targetfile import TargetFile
from seatrial.waves import pools
from seatrial.waves.health import Event, Watch
from seatrial.waves.store import Store
from seatrial.waves.trials import Attempt, Trial, expand, read_figures, shown

TICK_S, PODS_RETRY_S = 0.5, 60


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
        """Start as many trials as there is room for, and tell whether any was started."""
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
        if now >= self._next_pods and (problem := self._end_due_pods()):
            self._next_pods = now + PODS_RETRY_S
            self.tell(("pods", problem))

    def _end_due_pods(self) -> str | None:
        """End the pods whose time is over, and return what stood in the way."""
        try:
            if not Pods(self.file).is_any_due:
                return None
            expiry = end_due_pods(self.file)
        except SeatrialError as error:
            return str(error)
        for name, why in expiry.ended.items():
            self.tell(("pods", f"ended {name}, which was {why}"))
        return expiry.problem
