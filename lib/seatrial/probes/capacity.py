"""Finding the most users at once whose requests meet a latency target."""

from collections.abc import Callable
from dataclasses import dataclass, field

from seatrial.base.verdict import Finding
from seatrial.probes.load_cell import LoadCell

ATTAINMENT = 0.9  # the share of requests that must meet the target
MAX_USERS = 256
LEAST_REQUESTS, REQUESTS_FOR_EACH_USER = 20, 4
TRIES = 2  # for a cell that something disturbed


@dataclass
class CapacitySearch:
    """Doubles the users until the target is missed, and then halves the gap. The answer must meet it twice."""

    measure: Callable[[int], LoadCell]
    max_users: int = MAX_USERS
    cells: list[LoadCell] = field(default_factory=list)
    capacity: int | None = None  # None: a measurement could not be trusted

    def run(self) -> Finding:
        met: list[int] = []
        missed = self.max_users + 1
        while met.count(best := max(met, default=0)) < 2 and missed > 1:
            is_climbing = missed > self.max_users
            users = min(2 * best or 1, self.max_users) if is_climbing else (best + missed) // 2
            cell = self._measure_with_retry(users)
            if (finding := cell.finding()).verdict == "inconclusive":
                return Finding("inconclusive", f"{users} at once could not be measured: {finding.detail}")
            if meets_target(cell):
                met.append(users)
            else:
                met, missed = [count for count in met if count < users], users
        self.capacity = best
        return self._finding(best, missed)

    def _measure_with_retry(self, users: int) -> LoadCell:
        for _ in range(TRIES):
            if (cell := self.measure(users)).finding().verdict != "inconclusive":
                break
        self.cells.append(cell)
        return cell

    def _finding(self, best: int, missed: int) -> Finding:
        if missed > self.max_users:
            detail = f"at least {best} at once meet the target, and no more were tried. Raise --max-users"
            return Finding("pass", detail, {"capacity": best})
        cell = next(cell for cell in reversed(self.cells) if cell.concurrency == missed)
        miss = cell.finding().detail if cell.failed else f"only {cell.slo_attainment or 0:.0%} of the requests meet it"
        if not best:
            return Finding("fail", f"even one user misses the target: {miss}", {"capacity": 0})
        detail = f"{best} at once meet the target, and with {missed}, {miss}. Set max_active = {best} in the lane"
        return Finding("pass", detail, {"capacity": best})


def requests_for(users: int) -> int:
    return max(LEAST_REQUESTS, REQUESTS_FOR_EACH_USER * users)


def meets_target(cell: LoadCell) -> bool:
    return not cell.failed and (cell.slo_attainment or 0) >= ATTAINMENT
