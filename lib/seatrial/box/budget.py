"""The memory budget: walk the boot order, and predict each lane's admission, its KV pool, and what is left.

Pure. A shape is rejected only on measured figures. Estimates give a warning.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from seatrial.base.files import GIB
from seatrial.engines import ENGINES
from seatrial.engines.common import CacheSettings
from seatrial.spec.shape import Memory

ESTIMATED_OVERHEAD_GIB = {name: engine.OVERHEAD_GIB for name, engine in ENGINES.items()}
ESTIMATED_GRAPHS_GIB = 1.0  # for a lane without measured facts. Boots have shown 0.3 to 1.9
EVICTION_MARGIN_GIB = 0.5  # a needless restart of a small lane costs less than a refused boot of a large one


@dataclass(frozen=True)
class MemoryPool:
    """The memory that lanes draw on: the box's, or a discrete GPU's."""

    total_gib: float | None
    host_used_gib: float
    source: str = "given"
    min_left_gib: float = 0
    is_exact: bool = True  # false for several GPUs, where one pool is only a rough picture


@dataclass(frozen=True)
class Demand:
    name: str
    engine: str
    context: int
    cache: CacheSettings
    facts: Memory = field(default_factory=Memory)
    weights_gib: float | None = None
    token_bytes: int | None = None
    state_bytes: int = 0
    is_token_bytes_exact: bool = False


@dataclass(frozen=True)
class LaneBudget:
    measured: bool  # false: an estimate
    free_gib: float  # when it boots
    needs_gib: float | None  # to be admitted
    holds_gib: float | None
    kv_gib: float | None
    kv_tokens: int | None
    fits: bool | None


@dataclass
class Budget:
    lanes: dict[str, LaneBudget] = field(default_factory=dict)
    left_gib: float | None = None
    refusals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def has_room(self) -> bool:
        return not (self.refusals or self.warnings)


def predict(demands: Sequence[Demand], pool: MemoryPool) -> Budget:
    budget = Budget()
    if pool.total_gib is None:
        return budget
    # `at_most` leaves out all that is only an estimate, so what fails by it is sure to fail.
    free = at_most = pool.total_gib - pool.host_used_gib

    def report(problem: str, is_sure: bool) -> None:
        (budget.refusals if is_sure and pool.is_exact else budget.warnings).append(problem)

    for demand in demands:
        problems = len(budget.refusals) + len(budget.warnings)
        needs = demand.cache.fraction * pool.total_gib if demand.cache.fraction else None
        kv_gib, is_kv_measured = _kv_gib(demand, needs)
        tokens = _kv_tokens(demand, kv_gib)
        holds, measured = _holds_gib(demand, needs, kv_gib)
        is_kv_sure = is_kv_measured and (demand.is_token_bytes_exact or not demand.cache.contexts)
        sure_kv_gib = max(kv_gib or 0, 0) if is_kv_sure else 0
        if needs is not None and needs > free:
            report(f"{demand.name} needs {needs:.2f} GiB free to start, and would find {free:.2f}", needs > at_most)
        if kv_gib is not None and kv_gib <= 0 and demand.token_bytes != 0:
            report(f"{demand.name} would have no memory left for its KV cache", is_kv_measured)
        elif tokens is not None and tokens < demand.context:
            problem = (
                f"{demand.name} would have a KV pool of {tokens:,} tokens, less than its context of {demand.context:,}"
            )
            report(problem, is_kv_measured and demand.is_token_bytes_exact)
        fits = problems == len(budget.refusals) + len(budget.warnings) and (holds or 0) <= free
        budget.lanes[demand.name] = LaneBudget(
            measured,
            *(round(free, 2), _rounded(needs), _rounded(holds), _rounded(kv_gib)),
            tokens,
            fits=None if fits and holds is None else fits,
        )
        free -= holds or sure_kv_gib
        at_most -= (holds or 0) if measured else sure_kv_gib
    if all(lane.holds_gib is not None for lane in budget.lanes.values()):
        budget.left_gib = round(free, 2)
    if free < pool.min_left_gib:
        report(f"{free:.2f} GiB would be left, and the minimum is {pool.min_left_gib:.2f}", at_most < pool.min_left_gib)
    return budget


def evictions(demands: Sequence[Demand], kept: set[str], pool: MemoryPool) -> list[str]:
    """Return the unchanged lanes that must stop too, so that a lane before them in the boot order is admitted."""
    staying, evicted = [demand for demand in demands if demand.name in kept], list[str]()
    order = [demand.name for demand in demands]
    while staying:
        starting = [demand for demand in demands if demand not in staying]
        lanes = predict([*staying, *starting], pool).lanes
        short = [
            name
            for name, lane in lanes.items()
            if name not in {demand.name for demand in staying}
            and lane.needs_gib is not None
            and lane.free_gib < lane.needs_gib + EVICTION_MARGIN_GIB
        ]
        if not short or order.index(staying[-1].name) < order.index(short[0]):
            break
        evicted.append(staying.pop().name)
    return evicted


def remedies(demands: Sequence[Demand], pool: MemoryPool) -> list[str]:
    """Return changes that would make the shape fit. Each has been checked against the budget."""
    if predict(demands, pool).has_room:
        return []
    fitting = [text for text, changed in _changes(demands, pool) if predict(changed, pool).has_room]
    largest_first = sorted(demands, key=lambda demand: demand.cache.fraction or 0, reverse=True)
    if largest_first != list(demands):
        order = "boot_order = [" + ", ".join(f'"{demand.name}"' for demand in largest_first) + "]"
        if predict(largest_first, pool).has_room:
            return [order, *fitting]
        if not fitting:
            return [f"{order} and {text}" for text in remedies(largest_first, pool)]
    return fitting


def _changes(demands: Sequence[Demand], pool: MemoryPool) -> Iterator[tuple[str, list[Demand]]]:
    for index, demand in enumerate(demands):
        key, cache = f"lanes.{demand.name}", demand.cache

        def with_lane(changed: Demand, index: int = index) -> list[Demand]:
            return [*demands[:index], changed, *demands[index + 1 :]]

        def nearest(options: Sequence[tuple[str, Demand]]) -> Iterator[tuple[str, list[Demand]]]:
            for text, changed in options:
                if predict(lanes := with_lane(changed), pool).has_room:
                    yield text, lanes
                    return

        if (now := cache.fraction) is not None:
            fractions = sorted((step / 100 for step in range(1, 99)), key=lambda fraction: abs(fraction - now))
            yield from nearest(
                [(f"{key}.memory_fraction = {f}", replace(demand, cache=replace(cache, fraction=f))) for f in fractions]
            )
        contexts = [size for step in range(31, 0, -1) if (size := demand.context * step // 32 // 256 * 256)]
        yield from nearest([(f"{key}.context = {size}", replace(demand, context=size)) for size in contexts])
        if demand.token_bytes and cache.smaller_type:
            setting, value_bytes = cache.smaller_type
            token_bytes = math.ceil(demand.token_bytes * value_bytes / cache.value_bytes)
            fact = f", with memory.kv_bytes_per_token = {token_bytes}" if demand.facts.kv_bytes_per_token else ""
            yield f"{key}.args: {setting}{fact}", with_lane(replace(demand, token_bytes=token_bytes))


def _kv_gib(demand: Demand, share_gib: float | None) -> tuple[float | None, bool]:
    """Return the size of the KV cache, and whether that is known and not estimated."""
    facts, cache = demand.facts, demand.cache
    if cache.contexts:
        if demand.token_bytes is None:
            return None, False
        return cache.contexts * (demand.context * demand.token_bytes + demand.state_bytes) / GIB, True
    if cache.pinned_gib is not None:
        return cache.pinned_gib, True
    if share_gib is not None and facts.consumed_gib is not None:
        return share_gib - facts.consumed_gib - (facts.activation_gib or 0), True
    # A small lane's cache is not predictable: its neighbours' allocations are counted while it is profiled.
    if share_gib is None or demand.weights_gib is None or facts.resident_gib is not None:
        return None, False
    return share_gib - demand.weights_gib - ESTIMATED_OVERHEAD_GIB[demand.engine], False


def _kv_tokens(demand: Demand, kv_gib: float | None) -> int | None:
    if kv_gib is None or not demand.token_bytes:
        return None
    if demand.cache.contexts:
        return demand.cache.contexts * demand.context
    tokens = int(max(kv_gib, 0) * GIB * demand.context / (demand.context * demand.token_bytes + demand.state_bytes))
    return tokens if demand.state_bytes else tokens // demand.cache.block_tokens * demand.cache.block_tokens


def _holds_gib(demand: Demand, share_gib: float | None, kv_gib: float | None) -> tuple[float | None, bool]:
    """Return what the lane keeps once it serves, and whether that was measured."""
    facts = demand.facts
    if facts.resident_gib is not None:
        least_gib = (kv_gib or 0) + (demand.weights_gib or 0)
        if kv_gib is None or facts.resident_gib >= (least_gib if demand.cache.contexts else kv_gib):
            return facts.resident_gib, True
        # The cache has grown since that was measured.
        return max(facts.resident_gib, least_gib + ESTIMATED_OVERHEAD_GIB[demand.engine]), False
    if facts.consumed_gib is not None and kv_gib is not None:
        return facts.consumed_gib + (facts.activation_gib or 0) + kv_gib + (facts.cuda_graph_gib or 0), True
    if share_gib is not None and demand.cache.pinned_gib is None:
        return share_gib + ESTIMATED_GRAPHS_GIB, False
    if demand.weights_gib is None:
        return None, False
    return demand.weights_gib + ESTIMATED_OVERHEAD_GIB[demand.engine] + (kv_gib or 0), False


def _rounded(gib: float | None) -> float | None:
    return None if gib is None else round(gib, 2)
