"""What a running wave reports: silent workers, a low rate of results, and each new champion."""

from collections import deque
from collections.abc import Iterable, Iterator

from seatrial.base.tables import clock
from seatrial.fleet.targetfile import Health
from seatrial.waves.trials import Trial, shown, sign

Event = tuple[str, str]  # its kind and its text


class Watch:
    """Reports a fault when it begins, and again only once it has cleared and come back."""

    def __init__(self, rules: Health, done: Iterable[Trial], now: float) -> None:
        self.rules, self._began = rules, now
        self._best: dict[str, float] = {}
        self._heard: dict[str, float] = {}
        self._results: deque[float] = deque()
        self._flagged: set[str] = set()
        for trial in done:
            self._is_champion(trial)

    def ended(self, trial: Trial, now: float) -> Iterator[Event]:
        self._heard[trial.attempts[-1].worker] = now
        if trial.state == "done":
            self._results.append(now)
            if self._is_champion(trial):
                yield "champion", f"{trial.queue}: {trial.spec.metric} {trial.value:.6g} with {shown(trial.params)}"

    def check(self, workers: set[str], now: float) -> Iterator[Event]:
        rules, faults = self.rules, {}
        self._heard = {worker: self._heard.get(worker, now) for worker in workers}
        for worker, heard in self._heard.items():
            if rules.silent_after and now - heard > rules.silent_after:
                faults[worker] = "silent", f"{worker} has ended no trial for {clock(now - heard)}"
        while self._results and self._results[0] < now - rules.rate_window:
            self._results.popleft()
        rate, least = len(self._results) * 3600 / rules.rate_window, rules.min_results_per_hour
        if least and now - self._began >= rules.rate_window and rate < least:
            faults["rate"] = "slow", f"{rate:.1f} results an hour, and {least:g} are expected"
        yield from (event for key, event in faults.items() if key not in self._flagged)
        self._flagged = set(faults)

    def _is_champion(self, trial: Trial) -> bool:
        score = trial.value * sign(trial.spec.better)
        is_better = trial.queue not in self._best or score < self._best[trial.queue]
        self._best[trial.queue] = score if is_better else self._best[trial.queue]
        return is_better
