"""The memory budget of a release on this box, as it is shown and recorded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter

from seatrial.base.verdict import Finding, Verdict
from seatrial.box.budget import Budget, Demand, LaneBudget
from seatrial.box.budget_demands import lacking_gpus, read_demands, summarize_lane
from seatrial.box.budget_inputs import FROM_THE_BOARD, IN_A_CLUSTER, read_pools
from seatrial.box.budget_remedies import remedies
from seatrial.box.sharing import Sharing
from seatrial.cli import command
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release

SHOWN_SETS = 12
NO_BUDGET = "Memory: not judged. Kubernetes places each pod, and a lane with no room for its candidate is replaced."
NO_REMEDY = "No change to one lane makes it fit. Choose a smaller model, drop a lane, or free memory."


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
    left_by_gpu: list[float | None] = field(
        default_factory=list
    )  # with several GPUs. The other figures are the first's
    mismatches: list[str] = field(default_factory=list)  # the warnings that are not about memory
    awake_together: list[list[str]] = field(default_factory=list)  # the largest sets of lanes on demand that fit

    @property
    def is_sure_to_fit(self) -> bool:
        """Whether every size is known or estimated, and not even an estimate gives a warning."""
        return self.left_gib is not None and not self.refusals and self.warnings == self.mismatches

    def text(self) -> str:
        mismatches = [f"Warning: {warning}." for warning in self.mismatches]
        if self.total_gib is None and self.source == IN_A_CLUSTER:
            return "\n".join([NO_BUDGET, *mismatches])
        if self.total_gib is None:
            unknown = "Memory: unknown from here, since this board has no fixed size. plan_budget takes --total-gib."
            return "\n".join([unknown, *mismatches])
        where = f" on the first of {len(self.left_by_gpu)} GPUs" if self.left_by_gpu else ""
        used = f"of which the host uses {self.host_used_gib:.2f} ({self.source})"
        lines = [f"Memory: {self.total_gib:.2f} GiB{where}, {used}"]
        lines += [f"  {name}: {_described(lane)}" for name, lane in self.lanes.items()]
        lefts = {f"left on GPU {gpu}": left for gpu, left in enumerate(self.left_by_gpu)} or {"left": self.left_gib}
        lines += [f"  {label}: {'unknown' if left is None else f'{left:.2f} GiB'}" for label, left in lefts.items()]
        if self.awake_together:
            sets = [" + ".join(lanes) if lanes[1:] else f"{lanes[0]} alone" for lanes in self.awake_together]
            more = [f"and {len(sets) - SHOWN_SETS} more sets"] if len(sets) > SHOWN_SETS else []
            lines += [f"  on demand, awake together: {'; '.join([*sets[:SHOWN_SETS], *more])}"]
        lines += [f"Does not fit: {refusal}." for refusal in self.refusals]
        lines += [f"Warning, from an estimate: {text}." for text in self.warnings if text not in self.mismatches]
        lines += mismatches
        lines += [f"It would fit with {remedy}" for remedy in self.remedies]
        return "\n".join([*lines, NO_REMEDY] if self.refusals and not self.remedies else lines)

    def finding(self) -> Finding:
        if not self.refusals:
            needs = f"needs {self._most_held_gib():.1f} GiB{' (estimated)' if self.estimated else ''}"
            free = "unknown" if self.total_gib is None else f"{self.total_gib - self.host_used_gib:.1f} GiB"
            detail = f"{'its size is unknown' if self.left_gib is None else needs}, {free} free"
            if self.left_by_gpu and self.left_gib is not None:
                detail = f"{self.left_gib:.1f} GiB left on the fullest GPU{' (estimated)' if self.estimated else ''}"
            warnings = [*(["it may not fit"] if self.warnings != self.mismatches else []), *self.mismatches]
            return Finding("pass", ". Warning: ".join([detail, *warnings]))
        remedy = f"It would fit with {'; or '.join(self.remedies)}" if self.remedies else NO_REMEDY
        return Finding("fail", f"{'; '.join(self.refusals)}.\n{remedy}")

    def _most_held_gib(self) -> float:
        held = {name: lane.holds_gib or 0 for name, lane in self.lanes.items()}
        always_on = set(held).difference(*self.awake_together)
        return max(sum(held.get(name, 0) for name in (*always_on, *awake)) for awake in self.awake_together or [[]])


def plan_budget(
    release: Release, observed: list[Observed], host_used_gib: float | None = None, total_gib: float | None = None
) -> BudgetPlan:
    pools = read_pools(release, observed)
    demands, is_counted = read_demands(release, pools), pools[0].source != FROM_THE_BOARD
    gpus = len(pools) if (is_counted or not release.board.has_discrete_gpus) and not release.cluster else None
    if gpus is None:  # the box is taken to have the cards that its lanes use, all alike
        pools *= 1 + max(gpu for demand in demands for gpu in demand.gpus)
    if host_used_gib is not None:
        pools = [replace(pool, host_used_gib=host_used_gib, source="given") for pool in pools]
    pools = [replace(pool, total_gib=total_gib or pool.total_gib) for pool in pools]
    pool, sharing = pools[0], Sharing.of(demands, release.on_demand, pools)
    together = sharing.awake_together()
    budget, tightest = _worst_case(sharing, together)
    mismatches = [text for demand in demands for text in _mismatches(release, demand, gpus)]
    budget.warnings += mismatches
    return BudgetPlan(
        verdict="inconclusive" if pool.total_gib is None else "fail" if budget.refusals else "pass",
        total_gib=pool.total_gib and round(pool.total_gib, 2),
        host_used_gib=round(pool.host_used_gib, 2),
        source=pool.source,
        estimated=not (
            all(pool.is_exact for pool in pools)
            and budget.lanes
            and all(lane.measured for lane in budget.lanes.values())
        ),
        remedies=remedies(sharing.demands(tightest), *pools),
        awake_together=together,
        mismatches=mismatches,
        **vars(budget),
    )


def _worst_case(sharing: Sharing, together: list[list[str]]) -> tuple[Budget, list[str]]:
    """Return the budget of the set of awake lanes that leaves the least, and that set.

    Each lane on demand is shown as it boots alone, and the problems are those of every set.
    """
    budgets = [(sharing.budget(awake), awake) for awake in together or [[]]]
    worst, awake = min(budgets, key=lambda pair: (not pair[0].refusals, pair[0].has_room, pair[0].left_gib or 0))
    for name in sharing.on_demand if worst.lanes else ():
        worst.lanes.pop(name, None)
        if alone := sharing.budget([name]).lanes.get(name):
            worst.lanes[name] = alone

    def of_all(problems: Callable[[Budget], list[str]]) -> list[str]:
        return problems(sharing.budget([])) or [
            f"with {' + '.join(lanes)} awake, {problem}" for budget, lanes in budgets for problem in problems(budget)
        ]

    return replace(worst, refusals=of_all(attrgetter("refusals")), warnings=of_all(attrgetter("warnings"))), awake


def _mismatches(release: Release, demand: Demand, gpus: int | None) -> Iterator[str]:
    """Yield what a lane asks for that its model or the box does not have. `gpus` is None if they were not counted."""
    name, cache, lane = demand.name, demand.cache, release.shape.lanes[demand.name]
    window = summarize_lane(release, name).max_context
    if window and demand.context > window and not cache.extends_context:
        past = f"{name}'s context of {demand.context:,} is past its model's own of {window:,}"
        yield f"{past}. The engine may refuse it, and answers beyond that may be poor"
    if demand.is_table_stale:
        yield f"{name}'s memory table is too small for its weights, and is left out. Learn it again"
    if release.board.gpu_access != "none" and (lacking := lacking_gpus(name, lane, cache, gpus)):
        yield lacking


def _described(lane: LaneBudget) -> str:
    parts = [] if lane.needs_gib is None else [f"needs {lane.needs_gib:.2f} of the {lane.free_gib:.2f} GiB free"]
    label = " (an estimate)"
    parts += [] if lane.holds_gib is None else [f"holds {lane.holds_gib:.2f} GiB{'' if lane.measured else label}"]
    if lane.kv_gib is not None:
        parts.append(f"KV {max(lane.kv_gib, 0):.2f} GiB{label if lane.is_kv_gib_estimated else ''}")
    parts += [] if lane.kv_tokens is None else [f"{lane.kv_tokens:,} tokens"]
    return "; ".join(filter(None, [", ".join(parts), lane.note]))
