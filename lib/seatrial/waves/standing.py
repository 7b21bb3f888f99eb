"""A wave's status: its counts, its best configs, and its checks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from seatrial.base.errors import suggest
from seatrial.base.tables import table
from seatrial.base.verdict import Check, Verdict, passes_if
from seatrial.fleet.targetfile import TargetSpec
from seatrial.waves import acceptance
from seatrial.waves.store import Store
from seatrial.waves.trials import Trial, expand, ranked, shown

LEADERS, PROBLEMS, EVENTS = 5, 5, 10


@dataclass
class QueueStatus:
    done: int
    failed: int  # the quarantined among them
    quarantined: int
    pending: int
    leaders: list[dict[str, Any]]
    problems: list[str]

    @classmethod
    def of(cls, name: str, trials: list[Trial], waiting: int) -> QueueStatus:
        counts = Counter(trial.state for trial in trials)
        leaders = [
            {"queue": name, "params": c.params, "metric": c.done[0].spec.metric, "value": c.value, "runs": len(c.done)}
            for c in ranked(trials)[:LEADERS]
        ]
        faults = ((t, t.fault(t.attempts[-1])) for t in trials if t.state in ("failed", "quarantined"))
        problems = [f"{t.id} ({shown(t.params)}) {fault[0]}: {fault[1]}" for t, fault in faults if fault][:PROBLEMS]
        failed = counts["failed"] + counts["quarantined"]
        return cls(counts["done"], failed, counts["quarantined"], counts["pending"] + waiting, leaders, problems)


@dataclass
class WaveStatus:
    done: int
    failed: int
    quarantined: int
    pending: int
    best: dict[str, Any] | None  # of the first queue, or of its battery once that has results
    queues: dict[str, QueueStatus]
    checks: list[Check]
    events: list[dict[str, str]]

    def summary(self) -> str:
        rows = [
            [name, status.done, status.failed, status.quarantined, status.pending]
            for name, status in self.queues.items()
        ]
        lines = [table(["queue", "done", "failed", "of them quarantined", "pending"], rows)]
        for name, status in self.queues.items():
            for best in status.leaders[:1]:
                mean = f", the mean of {best['runs']} seeds" if best["runs"] > 1 else ""
                lines.append(f"Best of {name}: {best['metric']} {best['value']:.6g} with {shown(best['params'])}{mean}")
            lines += [f"  {problem}" for problem in status.problems]
        return "\n".join(lines)


def standing(target: TargetSpec, store: Store) -> WaveStatus:
    trials, queues = expand(target, store.attempts()), {}
    for name, spec in target.queue.items():
        waits = any(trial.state == "pending" for trial in trials.get(spec.battery_of, ()))
        queues[name] = QueueStatus.of(name, trials[name], spec.size if waits else 0)
    first = next((name for name, spec in target.queue.items() if not spec.battery_of), "")
    deciding = [name for name, spec in target.queue.items() if spec.battery_of == first] + ([first] if first else [])
    best = next((queues[name].leaders[0] for name in deciding if queues[name].leaders), None)
    done, failed, quarantined, pending = (
        sum(getattr(status, key) for status in queues.values()) for key in ("done", "failed", "quarantined", "pending")
    )
    checks = list(_checks(target, trials, queues))
    return WaveStatus(done, failed, quarantined, pending, best, queues, checks, store.events(EVENTS))


def _checks(target: TargetSpec, trials: dict[str, list[Trial]], queues: dict[str, QueueStatus]) -> Iterator[Check]:
    """Yield the wave's checks. Every trial must be done, unless a rule says how many are enough."""
    counted = {target.queue_of(rules) for rules in target.acceptance.values() if rules.min_runs or rules.min_done_share}
    for name, status in queues.items():
        if status.pending or name not in counted:
            verdict: Verdict = "inconclusive" if status.pending else passes_if(status.done > 0 and not status.failed)
            detail = f"{status.done} done, {status.failed} failed, {status.pending} pending"
            yield Check(f"queue.{name}", verdict, detail)
    yield from _unbounded(target, trials)
    for name, rules in target.acceptance.items():
        if trials[queue := target.queue_of(rules)] or not queues[queue].pending:
            yield from acceptance.judge(name, rules, trials[queue])


def _unbounded(target: TargetSpec, trials: dict[str, list[Trial]]) -> Iterator[Check]:
    """Report results that lack a bounded figure, and so went unchecked. A queue that never prints it is exempt."""
    printed = {
        name: {f for t in queue for attempt in t.attempts for f in attempt.figures} for name, queue in trials.items()
    }
    anywhere = set().union(*printed.values())
    for figure in target.purge.plausible if anywhere else ():
        results = [trial.result for name, queue in trials.items() if figure in printed[name] for trial in queue]
        if figure not in anywhere:
            detail = f"no trial printed it as a number. {suggest(figure, anywhere)}"
            yield Check(f"plausible.{figure}", "inconclusive", detail)
        elif lacking := sum(result is not None and figure not in result for result in results):
            yield Check(f"plausible.{figure}", "inconclusive", f"{lacking} of the results lack it, and are unchecked")
