"""Changes to a shape that would make it fit. Each is checked against the budget before it is offered."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from seatrial.box.budget import Demand, MemoryPool, predict

Option = tuple[str, Demand]  # the change in the shape's own words, and the lane after it


def remedies(demands: Sequence[Demand], pool: MemoryPool, *more_gpus: MemoryPool) -> list[str]:
    pools = (pool, *more_gpus)
    if predict(demands, *pools).has_room:
        return []
    fitting = [
        text
        for index, demand in enumerate(demands)
        for options in (_fractions(demand, pool), _contexts(demand), _cache_types(demand))
        if (text := _first_that_fits(options, demands[:index], demands[index + 1 :], pools))
    ]
    largest_first = sorted(demands, key=lambda demand: demand.cache.fraction or 0, reverse=True)
    if largest_first != list(demands):
        order = "boot_order = [" + ", ".join(f'"{demand.name}"' for demand in largest_first) + "]"
        if predict(largest_first, *pools).has_room:
            return [order, *fitting]
        if not fitting:
            return [f"{order} and {text}" for text in remedies(largest_first, *pools)]
    return fitting


def _first_that_fits(
    options: Iterator[Option], before: Sequence[Demand], after: Sequence[Demand], pools: Sequence[MemoryPool]
) -> str | None:
    for text, changed in options:
        budget = predict([*before, changed, *after], *pools)
        lane = budget.lanes.get(changed.name)
        # Without the weights' size, any fraction would seem to leave the lane a cache.
        if budget.has_room and lane and lane.fits and (lane.kv_gib is not None or not changed.cache.fraction):
            return text
    return None


def _fractions(demand: Demand, pool: MemoryPool) -> Iterator[Option]:
    """Yield other fractions, the nearest first. A pinned cache does not shrink with them, so they must hold it."""
    if (now := demand.cache.fraction) is None:
        return
    pinned_gib, weights_gib = demand.cache.pinned_gib, demand.facts.consumed_gib or demand.weights_gib or 0
    least = (pinned_gib + weights_gib) / (pool.total_gib or math.inf) if pinned_gib else 0
    for fraction in sorted((step / 100 for step in range(1, 99)), key=lambda fraction: abs(fraction - now)):
        if fraction >= least:
            changed = replace(demand, cache=replace(demand.cache, fraction=fraction))
            yield f"lanes.{demand.name}.memory_fraction = {fraction}", changed


def _contexts(demand: Demand) -> Iterator[Option]:
    for step in range(31, 0, -1):
        if size := demand.context * step // 32 // 256 * 256:
            yield f"lanes.{demand.name}.context = {size}", replace(demand, context=size)


def _cache_types(demand: Demand) -> Iterator[Option]:
    if demand.token_bytes and demand.cache.smaller_type:
        setting, value_bytes = demand.cache.smaller_type
        token_bytes = math.ceil(demand.token_bytes * value_bytes / demand.cache.value_bytes)
        fact = f", with memory.kv_bytes_per_token = {token_bytes}" if demand.facts.kv_bytes_per_token else ""
        yield f"lanes.{demand.name}.args: {setting}{fact}", replace(demand, token_bytes=token_bytes)
