"""Which lanes on demand can be awake together, by the budget. Pure."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from seatrial.box.budget import Budget, Demand, MemoryPool, is_hold_known, predict

MAX_CHOICES = 2048  # sets of lanes to try. Past that, a simpler rule chooses


@dataclass(frozen=True)
class Sharing:
    always_on: Sequence[Demand]
    on_demand: Mapping[str, Demand]  # in boot order
    pools: Sequence[MemoryPool]

    @classmethod
    def of(cls, demands: Sequence[Demand], on_demand: Collection[str], pools: Sequence[MemoryPool]) -> "Sharing":
        always_on = [demand for demand in demands if demand.name not in on_demand]
        return cls(always_on, {demand.name: demand for demand in demands if demand.name in on_demand}, pools)

    def with_measured(self, held_gib: Mapping[str, float | None]) -> "Sharing":
        """Count each running lane at what it holds now, where that is more than was predicted."""

        def grown(demand: Demand) -> Demand:
            predicted, now = predict([demand], *self.pools).lanes.get(demand.name), held_gib.get(demand.name)
            if not now or demand.is_spread or (predicted and (predicted.holds_gib or 0) >= now):
                return demand
            return replace(demand, facts=demand.facts.model_copy(update={"resident_gib": now}))

        on_demand = {name: grown(demand) for name, demand in self.on_demand.items()}
        return Sharing([*map(grown, self.always_on)], on_demand, self.pools)

    def demands(self, awake: Sequence[str]) -> list[Demand]:
        return [*self.always_on, *(self.on_demand[name] for name in awake)]

    def budget(self, awake: Sequence[str]) -> Budget:
        return predict(self.demands(awake), *self.pools)

    def admits(self, name: str, awake: Collection[str]) -> bool:
        """Tell whether the lane may boot while these are awake. A lane of unknown size shares with no other.

        Alone, only measured figures refuse it, as in a rollout.
        """
        new, others = self.on_demand[name], [self.on_demand[other] for other in awake if other != name]
        neighbours = [other for other in others if set(other.gpus) & set(new.gpus) or not other.is_placed]
        neighbours = neighbours if new.is_placed else others
        if not neighbours:
            return len(self.budget([name]).refusals) <= len(self.budget([]).refusals) or self._has_room(name, [])
        if not all(is_hold_known(demand) and demand.is_placed for demand in (new, *neighbours)):
            return False
        return self._has_room(name, [other.name for other in neighbours])

    def fit_together(self, names: Collection[str]) -> bool:
        in_order = [name for name in self.on_demand if name in names]
        return all(self.admits(name, in_order[:at]) for at, name in enumerate(in_order) if at)

    def turns(self, first: Collection[str] = ()) -> list[list[str]]:
        """Put each lane into the first group that has room for it. The lanes in `first` choose first."""
        groups: list[list[str]] = []
        for name in sorted(self.on_demand, key=lambda name: name not in first):
            if group := next((group for group in groups if self.fit_together([*group, name])), None):
                group.append(name)
            else:
                groups.append([name])
        return groups

    def awake_together(self) -> list[list[str]]:
        """Return the largest sets of lanes that fit together. With more than 11 lanes, just their turns."""
        names, found = list(self.on_demand), list[list[str]]()
        if 2 ** len(names) > MAX_CHOICES:
            return self.turns()
        for size in range(len(names), 0, -1):
            for group in map(list, itertools.combinations(names, size)):
                if not any(set(group) <= set(larger) for larger in found) and self.fit_together(group):
                    found.append(group)
        return found

    def must_sleep(self, name: str, awake: Collection[str], may_sleep: Sequence[str]) -> list[str] | None:
        """Return the fewest of `may_sleep` that make room for the lane, and of equals the earliest in that list.

        Return None if all of them do not.
        """

        def makes_room(lanes: Collection[str]) -> bool:
            return self.admits(name, [other for other in awake if other not in lanes])

        if not makes_room(may_sleep):
            return None
        sizes = range(len(may_sleep) + 1)
        fewest_first = (lanes for size in sizes for lanes in itertools.combinations(may_sleep, size))
        choices = itertools.chain(itertools.islice(fewest_first, MAX_CHOICES), (may_sleep[:size] for size in sizes))
        return next(list(lanes) for lanes in choices if makes_room(list(lanes)))

    def _has_room(self, name: str, awake: Sequence[str]) -> bool:
        lane = self.budget([*awake, name]).lanes.get(name)
        if lane is None or lane.holds_gib is None:
            return False
        return max(lane.holds_gib + self.pools[0].min_left_gib, lane.needs_gib or 0) <= lane.free_gib
