"""The rule that judges one experiment against the best so far. Pure, and part of the stable API."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from statistics import geometric_mean
from typing import Any, Literal

__all__ = ["judge"]

Status = Literal["crash", "discard", "noisy", "baseline", "parked", "keep"]

MAX_REFERENCE_MOVE = 0.15
NOISY_LENGTHS = 3


def judge(
    row: Mapping[str, Any], best: Mapping[str, Any] | None, min_gain: float = 0.02, noise: float = 0.03
) -> tuple[Status, str, dict[Any, float]]:
    """Return the status, its reason, and `rel`: the row's `per_L` over best's, at each L that was compared.

    A row has `correctness`, `per_L` (the reference's time over the candidate's) and `ref_us`, both by L.
    """
    ratios = row.get("per_L") or {}
    if not ratios or not all(map(_is_figure, ratios.values())):
        return "crash", "it gave no timings", {}
    if not row.get("correctness"):
        return "discard", "its results are wrong", {}
    if not best or not best.get("per_L"):
        return "baseline", "it is the first", {}
    old_ratios, new_us, old_us = map(_by_name, (best["per_L"], row.get("ref_us"), best.get("ref_us")))
    if missing := old_ratios.keys() - _by_name(ratios).keys():  # or leaving out its slowest L would be a gain
        return "crash", f"it gave no timing at L={min(missing)}", {}
    moved = [at for at in old_us if at in new_us and abs(_gain([new_us[at] / old_us[at]])) > MAX_REFERENCE_MOVE]
    rel = {at: ratio / old_ratios[str(at)] for at, ratio in ratios.items() if str(at) in old_ratios.keys() - moved}
    aside = f"the reference moved over {MAX_REFERENCE_MOVE:.0%} at L={', '.join(moved)}"
    if len(moved) >= NOISY_LENGTHS or not rel:
        return "noisy", aside, rel

    ordered = sorted(rel.values())
    gain, without_best = _gain(ordered), _gain(ordered[:-1] or ordered)
    slower = sum(_gain([ratio]) < -noise for ratio in ordered)
    reason = f"{gain:+.1%} overall, {without_best:+.1%} without its best L, and {slower} L slower than the noise"
    reason += f"; lengths were set aside where {aside}" if moved else ""

    def clears(needed: float) -> bool:
        return gain > needed and without_best > needed / 2 and slower <= 1

    return "keep" if clears(min_gain) else "parked" if clears(min_gain / 2) else "discard", reason, rel


def _is_figure(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


def _by_name(figures: Mapping[Any, Any] | None) -> dict[str, float]:
    """Key figures by their length as text, as JSON does, so that a stored row matches a fresh one."""
    return {str(at): value for at, value in (figures or {}).items() if _is_figure(value)}


def _gain(ratios: Iterable[float]) -> float:
    return round(geometric_mean(ratios) - 1, 9)  # rounded, so that 102 over 100 is not over 2%
