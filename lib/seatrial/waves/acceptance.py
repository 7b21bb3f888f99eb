"""The rules of `[acceptance.NAME]`, on one queue's trials. Pure."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from seatrial.base.stats import t_half_width
from seatrial.base.verdict import Check, Finding, Verdict, passes_if
from seatrial.fleet.targetfile import Acceptance, Pareto, Slope
from seatrial.waves.trials import Config, Trial, ranked, shown, sign

if TYPE_CHECKING:
    import pandas as pd


def judge(name: str, rules: Acceptance, trials: Sequence[Trial]) -> Iterator[Check]:
    """Apply the rules. Until the queue has ended each is inconclusive: later results could turn it either way."""
    is_open = any(trial.state == "pending" for trial in trials)
    for rule, finding in _findings(rules, trials):
        so_far = replace(finding, verdict="inconclusive", detail=f"so far, {finding.detail}")
        yield (so_far if is_open else finding).named(f"{name}.{rule}")


def _findings(rules: Acceptance, trials: Sequence[Trial]) -> Iterator[tuple[str, Finding]]:
    done = [trial for trial in trials if trial.state == "done"]
    if rules.min_runs:
        detail = f"{len(done)} are done, and it asks for {rules.min_runs}"
        yield "runs", Finding(passes_if(len(done) >= rules.min_runs), detail)
    if rules.min_done_share:
        share = len(done) / len(trials) if trials else 0
        detail = f"{len(done)} of {len(trials)} are done, and it asks for {100 * rules.min_done_share:g}%"
        yield "done_share", Finding(passes_if(share >= rules.min_done_share), detail)
    for parameter, least in rules.coverage.items():
        counts = _results_by(parameter, trials)["done"]
        value, count = (counts.idxmin(), int(counts.min())) if trials else ("each value", 0)
        detail = f"{value} has the fewest results, {count}, and it asks for {least}"
        yield f"coverage.{parameter}", Finding(passes_if(count >= least), detail)
    if rules.target is not None:
        yield "target", _target(rules.target, trials)
    if rules.pareto:
        yield "pareto", _pareto(rules.pareto, ranked(trials))
    if rules.slope:
        yield "slope", _slope(rules.slope, trials, done)


def _results_by(parameter: str, trials: Sequence[Trial]) -> pd.DataFrame:
    """Count the `done` and the `planned` trials at each value of the parameter."""
    import pandas as pd

    rows = [(json.dumps(trial.params[parameter]), trial.state == "done") for trial in trials]
    table = pd.DataFrame(rows, columns=["value", "done"])
    return table.groupby("value", sort=False).agg(done=("done", "sum"), planned=("done", "size"))


def _target(target: float, trials: Sequence[Trial]) -> Finding:
    if not (configs := ranked(trials)):
        return Finding("fail", "there is no result")
    best, spec = configs[0], trials[0].spec
    if not best.is_whole:
        return Finding("inconclusive", "every config has a failed seed, so their means may be biased")
    detail = f"the best {spec.metric} is {best.value:.6g}, a mean of {len(best.done)}, and the target is {target:g}"
    return Finding(passes_if((best.value - target) * sign(spec.better) <= 0), detail, {"value": best.value})


def _pareto(rule: Pareto, configs: Sequence[Config]) -> Finding:
    points = {}
    for config in configs:
        means = {figure: config.mean(figure) for figure in rule.figures}
        if missing := [figure for figure, mean in means.items() if mean is None]:
            return Finding("inconclusive", f"a trial with {shown(config.params)} printed no {missing[0]!r}")
        points[tuple((mean or 0) * sign(rule.figures[figure]) for figure, mean in means.items())] = config.params
    front: list[tuple[float, ...]] = []
    for point in sorted(points):  # in this order, only an earlier one can be as good in every figure
        rivals = front[-1:] if len(point) == 2 else front
        if not any(all(theirs <= ours for theirs, ours in zip(rival, point, strict=True)) for rival in rivals):
            front.append(point)
    named = "; ".join(shown(points[point]) for point in front[:5])
    detail = f"the front has {len(front)}, and it asks for {rule.min_points}: {named}"
    return Finding(passes_if(len(front) >= rule.min_points), detail, {"front": [points[point] for point in front]})


def _slope(rule: Slope, trials: Sequence[Trial], done: Sequence[Trial]) -> Finding:
    from scipy import stats

    xs = [trial.params[rule.over] for trial in done]
    if not all(type(x) in (int, float) and (x > 0 or not rule.log) for x in xs):
        return Finding("inconclusive", f"a value of {rule.over} is not a number{' above zero' if rule.log else ''}")
    if len(xs) < 4 or len(set(xs)) < 2:
        return Finding("inconclusive", f"a slope needs four results, at two or more values of {rule.over}")
    if len(thin := _results_by(rule.over, trials).query("done * 2 <= planned")):
        counts = f"{rule.over}={thin.index[0]} has {thin['done'].iloc[0]} results of {thin['planned'].iloc[0]}"
        return Finding("inconclusive", f"{counts}, so the slope may be biased")
    line = stats.linregress([math.log2(x) if rule.log else x for x in xs], [trial.value for trial in done])
    slope, (least, most) = float(line.slope), rule.bounds
    half = 0 if len({trial.value for trial in done}) == 1 else t_half_width(float(line.stderr), len(xs) - 2)
    low, high = slope - half, slope + half
    verdict: Verdict = (
        "pass" if least < low and high < most else "fail" if high <= least or low >= most else "inconclusive"
    )
    detail = f"{slope:+.4g} ({low:+.4g} to {high:+.4g}) for each {'doubling' if rule.log else 'unit'} of {rule.over}"
    return Finding(
        verdict, f"{detail}, and it asks for {least:g} to {most:g}", {"slope": slope, "low": low, "high": high}
    )
