"""The memory budget: walk the boot order, and predict each lane's admission, its KV pool, and what is left.

Pure. A shape is rejected only on measured figures. Estimates give a warning.
"""

from collections.abc import Sequence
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
    is_exact: bool = True  # false if the host's use may include our own lanes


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
    why_estimated: str = ""  # of token_bytes
    why_unknown: str = ""  # of the weights
    least_weights_gib: float = 0  # what is sure to be loaded
    gpus: tuple[int, ...] = (0,)  # the pools that it draws on
    is_cache_elsewhere: bool = False  # in the host's memory, beside a discrete GPU
    is_table_stale: bool = False  # its memory table was for smaller weights, and is left out
    is_placed: bool = True  # false if `gpus` is a guess

    @property
    def is_size_known(self) -> bool:
        return any(gib is not None for gib in (self.weights_gib, self.facts.consumed_gib, self.facts.resident_gib))

    @property
    def is_spread(self) -> bool:
        """Whether its engine divides it between several GPUs, in shares that are not known beforehand."""
        return self.cache.spreads_over_gpus and len(self.gpus) > 1


@dataclass(frozen=True)
class LaneBudget:
    measured: bool  # false: an estimate
    free_gib: float  # when it boots
    needs_gib: float | None  # to be admitted
    holds_gib: float | None
    kv_gib: float | None
    kv_tokens: int | None
    fits: bool | None  # None: unknown
    note: str = ""  # what is unknown, or why its cache is an estimate
    is_kv_gib_estimated: bool = False


@dataclass
class Budget:
    lanes: dict[str, LaneBudget] = field(default_factory=dict)
    left_gib: float | None = None
    refusals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_by_gpu: list[float | None] = field(default_factory=list)  # with several GPUs. left_gib is then the least

    @property
    def has_room(self) -> bool:
        return not (self.refusals or self.warnings)


def predict(demands: Sequence[Demand], pool: MemoryPool, *more_gpus: MemoryPool) -> Budget:
    """Predict the budget. With several GPUs each has its own, and a lane is shown as on the fullest of its cards."""
    if not more_gpus:
        return _predict_one(demands, pool)
    whole, are_placed = Budget(), all(demand.is_placed for demand in demands)
    for number, card in enumerate((pool, *more_gpus)):
        on_card = _on_gpu(demands, number)
        is_exact = card.is_exact and are_placed and not any(demand.is_spread for demand in on_card)
        budget = _predict_one(on_card, replace(card, is_exact=is_exact))
        whole.refusals += [f"on GPU {number}, {problem}" for problem in budget.refusals]
        whole.warnings += [f"on GPU {number}, {problem}" for problem in budget.warnings]
        whole.left_by_gpu.append(budget.left_gib)
        for name, predicted in budget.lanes.items():
            lane = replace(predicted, note="; ".join(filter(None, [f"on GPU {number}", predicted.note])))
            whole.lanes[name] = min(
                lane, whole.lanes.get(name, lane), key=lambda on: (on.fits is not False, on.free_gib)
            )
    whole.lanes = {demand.name: whole.lanes[demand.name] for demand in demands if demand.name in whole.lanes}
    whole.left_gib = None if None in whole.left_by_gpu else min(left or 0 for left in whole.left_by_gpu)
    return whole


def _on_gpu(demands: Sequence[Demand], number: int) -> list[Demand]:
    return [demand for demand in demands if number in demand.gpus]


def _predict_one(demands: Sequence[Demand], pool: MemoryPool) -> Budget:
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
        here_gib = 0 if demand.is_cache_elsewhere else kv_gib
        holds, measured = _holds_gib(demand, needs, here_gib)
        is_kv_sure = is_kv_measured and (demand.is_token_bytes_exact or not demand.cache.contexts)
        sure_kv_gib = max(here_gib or 0, 0) if is_kv_sure else 0
        if demand.is_spread:
            holds, sure_kv_gib, measured = holds and holds / len(demand.gpus), sure_kv_gib / len(demand.gpus), False
        if needs is not None and needs > free:
            report(f"{demand.name} needs {needs:.2f} GiB free to start, and would find {free:.2f}", needs > at_most)
        room = needs if needs and demand.cache.pinned_gib is None else pool.total_gib
        if demand.is_placed and demand.least_weights_gib > room:  # no use of the host's bears on this
            weights = f"{demand.name} has {demand.weights_gib:.2f} GiB of weights"
            budget.refusals.append(f"{weights}, and only {room:.2f} GiB to load them into")
        elif kv_gib is not None and kv_gib <= 0 and demand.token_bytes != 0:
            report(f"{demand.name} would have no memory left for its KV cache", is_kv_measured)
        elif tokens is not None and tokens < demand.context:
            problem = (
                f"{demand.name} would have a KV pool of {tokens:,} tokens, less than its context of {demand.context:,}"
            )
            report(problem, is_kv_measured and demand.is_token_bytes_exact)
        fits = problems == len(budget.refusals) + len(budget.warnings) and (holds or 0) <= free
        is_known = demand.is_size_known and (demand.token_bytes is not None or demand.facts.resident_gib is not None)
        budget.lanes[demand.name] = LaneBudget(
            measured,
            *(round(free, 2), _rounded(needs), _rounded(holds), _rounded(kv_gib)),
            tokens,
            fits=None if fits and (holds is None or not is_known) else fits,
            note=_note(demand, tokens),
            is_kv_gib_estimated=kv_gib is not None and not is_kv_sure,
        )
        free -= holds or sure_kv_gib
        at_most -= (holds or 0) if measured else sure_kv_gib
    if all(lane.holds_gib is not None for lane in budget.lanes.values()) and all(map(is_hold_known, demands)):
        budget.left_gib = round(free, 2)
    if free < pool.min_left_gib:
        report(f"{free:.2f} GiB would be left, and the minimum is {pool.min_left_gib:.2f}", at_most < pool.min_left_gib)
    return budget


def evictions(demands: Sequence[Demand], kept: set[str], pool: MemoryPool, *more_gpus: MemoryPool) -> list[str]:
    """Return the unchanged lanes that must stop too, so that a lane before them in the boot order is admitted."""
    if more_gpus:
        by_gpu = [evictions(_on_gpu(demands, number), kept, card) for number, card in enumerate((pool, *more_gpus))]
        return list(dict.fromkeys(name for names in by_gpu for name in names))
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


def is_hold_known(demand: Demand) -> bool:
    is_cache_missing = demand.cache.contexts and demand.token_bytes is None and demand.facts.resident_gib is None
    return demand.is_size_known and not is_cache_missing


def _note(demand: Demand, tokens: int | None) -> str:
    if not demand.is_size_known:
        return f"its size is unknown, since {demand.why_unknown or 'its weights were not found'}"
    if demand.token_bytes is None and demand.facts.resident_gib is None:
        return f"the tokens that fit are unknown, since {demand.why_unknown or demand.why_estimated}"
    notes = ["its cache is in the host's memory"] if demand.is_cache_elsewhere else []
    notes += [f"its cache is an estimate, since {demand.why_estimated}"] if tokens and demand.why_estimated else []
    return "; ".join(notes)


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
        return max(share_gib, demand.weights_gib or 0) + ESTIMATED_GRAPHS_GIB, False
    if demand.weights_gib is None:
        return None, False
    return demand.weights_gib + ESTIMATED_OVERHEAD_GIB[demand.engine] + (kv_gib or 0), False


def _rounded(gib: float | None) -> float | None:
    return None if gib is None else round(gib, 2)
