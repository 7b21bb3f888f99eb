"""The memory budget of a release on this box, as it is shown and recorded."""

from dataclasses import dataclass, field, replace

from seatrial.base.verdict import Finding, Verdict
from seatrial.box.budget import LaneBudget, predict, remedies
from seatrial.box.budget_inputs import read_demands, read_pool
from seatrial.cli import command
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release

NO_REMEDY = "No change to one lane makes it fit. Drop a lane, or free memory."


@dataclass
class BudgetPlan(command.Result):
    verdict: Verdict
    total_gib: float | None
    host_used_gib: float
    source: str  # of the host's use
    estimated: bool
    lanes: dict[str, LaneBudget]
    left_gib: float | None
    refusals: list[str]
    warnings: list[str]
    remedies: list[str] = field(default_factory=list)

    def text(self) -> str:
        if self.total_gib is None:
            return "Memory: unknown from here, since this board has no fixed size. plan_budget takes --total-gib."
        lines = [f"Memory: {self.total_gib:.2f} GiB, of which the host uses {self.host_used_gib:.2f} ({self.source})"]
        lines += [f"  {name}: {_described(lane)}" for name, lane in self.lanes.items()]
        lines += [] if self.left_gib is None else [f"  left: {self.left_gib:.2f} GiB"]
        lines += [f"Does not fit: {refusal}." for refusal in self.refusals]
        lines += [f"Warning, from an estimate: {warning}." for warning in self.warnings]
        lines += [f"It would fit with {remedy}" for remedy in self.remedies]
        return "\n".join([*lines, NO_REMEDY] if self.refusals and not self.remedies else lines)

    def finding(self) -> Finding:
        if not self.refusals:
            sizes = [lane.holds_gib for lane in self.lanes.values()]
            needs = f"needs {sum(filter(None, sizes)):.1f} GiB{' (estimated)' if self.estimated else ''}"
            free = "unknown" if self.total_gib is None else f"{self.total_gib - self.host_used_gib:.1f} GiB"
            detail = f"{needs if sizes and None not in sizes else 'its size is unknown'}, {free} free"
            return Finding("pass", f"{detail}. Warning: it may not fit" if self.warnings else detail)
        remedy = f"It would fit with {'; or '.join(self.remedies)}" if self.remedies else NO_REMEDY
        return Finding("fail", f"{'; '.join(self.refusals)}.\n{remedy}")


def plan_budget(
    release: Release, observed: list[Observed], host_used_gib: float | None = None, total_gib: float | None = None
) -> BudgetPlan:
    pool, demands = read_pool(release, observed), read_demands(release)
    if host_used_gib is not None:
        pool = replace(pool, host_used_gib=host_used_gib, source="given")
    pool = replace(pool, total_gib=total_gib or pool.total_gib)
    budget = predict(demands, pool)
    return BudgetPlan(
        verdict="inconclusive" if pool.total_gib is None else "fail" if budget.refusals else "pass",
        total_gib=pool.total_gib and round(pool.total_gib, 2),
        host_used_gib=round(pool.host_used_gib, 2),
        source=pool.source,
        estimated=not (pool.is_exact and budget.lanes and all(lane.measured for lane in budget.lanes.values())),
        remedies=remedies(demands, pool),
        **vars(budget),
    )


def _described(lane: LaneBudget) -> str:
    parts = [] if lane.needs_gib is None else [f"needs {lane.needs_gib:.2f} of the {lane.free_gib:.2f} GiB free"]
    parts += [
        "its size is unknown until it is fetched" if lane.holds_gib is None else f"holds {lane.holds_gib:.2f} GiB"
    ]
    parts += [] if lane.kv_gib is None else [f"KV {lane.kv_gib:.2f} GiB"]
    parts += [] if lane.kv_tokens is None else [f"{lane.kv_tokens:,} tokens"]
    return ", ".join(parts) + ("" if lane.measured or lane.holds_gib is None else " (an estimate)")
