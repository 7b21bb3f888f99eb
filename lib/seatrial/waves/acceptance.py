"""The gates of `[acceptance.NAME]`, on one queue's trials. Pure."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from seatrial.base.verdict import Check, Finding, Verdict, passes_if
from seatrial.fleet.targetfile import Acceptance, Pareto, Slope
from seatrial.waves.trials import Config, Trial, ranked, shown, sign


def judge(name: str, gate: Acceptance, trials: Sequence[Trial]) -> Iterator[Check]:
    """Until the queue has ended, each is inconclusive: later results could turn it either way."""
    is_open = any(trial.state == "pending" for trial in trials)
    for rule, finding in _findings(gate, trials):
        so_far = replace(finding, verdict="inconclusive", detail=f"so far, {finding.detail}")
        yield (so_far if is_open else finding).named(f"{name}.{rule}")


def _findings(gate: Acceptance, trials: Sequence[Trial]) -> Iterator[tuple[str, Finding]]:
    done = [trial for trial in trials if trial.state == "done"]
    if gate.min_runs:
        yield (
            "runs",
            Finding(passes_if(len(done) >= gate.min_runs), f"{len(done)} are done, and it asks for {gate.min_runs}"),
        )
    if gate.min_done_share:
        share = len(done) / len(trials) if trials else 0
        detail = f"{len(done)} of {len(trials)} are done, and it asks for {100 * gate.min_done_share:g}%"
        yield "done_share", Finding(passes_if(share >= gate.min_done_share), detail)
    for parameter, least in gate.coverage.items():
        counts = Counter(json.dumps(trial.params[parameter]) for trial in done)
        values = dict.fromkeys(json.dumps(trial.params[parameter]) for trial in trials)
        value = min(values, key=counts.__getitem__, default="each value")
        detail = f"{value} has the fewest results, {counts[value]}, and it asks for {least}"
        yield f"coverage.{parameter}", Finding(passes_if(counts[value] >= least), detail)
    if gate.target is not None:
        yield "target", _target(gate.target, trials)
    if gate.pareto:
        yield "pareto", _pareto(gate.pareto, ranked(trials))
    if gate.slope:
        yield "slope", _slope(gate.slope, trials, done)


def _target(target: float, trials: Sequence[Trial]) -> Finding:
    if not (configs := ranked(trials)):
        return Finding("fail", "there is no result")
    best, spec = configs[0], trials[0].spec
    if not best.is_whole:
        return Finding("inconclusive", "every config lost a seed, so their means are of the lucky ones")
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
    named = "; ".join(shown(points[each]) for each in front[:5])
    detail = f"the front has {len(front)}, and it asks for {rule.min_points}: {named}"
    return Finding(passes_if(len(front) >= rule.min_points), detail, {"front": [points[each] for each in front]})


def _slope(rule: Slope, trials: Sequence[Trial], done: Sequence[Trial]) -> Finding:
    from scipy import stats

    xs = [trial.params[rule.over] for trial in done]
    if not all(type(x) in (int, float) and (x > 0 or not rule.log) for x in xs):
        return Finding("inconclusive", f"a value of {rule.over} is not a number{' above zero' * rule.log}")
    if len(xs) < 4 or len(set(xs)) < 2:
        return Finding("inconclusive", f"a slope needs four results, at two or more values of {rule.over}")
    kept, planned = Counter(map(json.dumps, xs)), Counter(json.dumps(trial.params[rule.over]) for trial in trials)
    if thin := [value for value, count in planned.items() if kept[value] * 2 <= count]:
        counts = f"{rule.over}={thin[0]} has {kept[thin[0]]} results of {planned[thin[0]]}"
        return Finding("inconclusive", f"{counts}, so the slope would be that of the survivors")
    line = stats.linregress([math.log2(x) if rule.log else x for x in xs], [trial.value for trial in done])
    slope, (least, most) = float(line.slope), rule.bounds
    half = 0 if len({trial.value for trial in done}) == 1 else float(line.stderr * stats.t.ppf(0.975, len(xs) - 2))
    low, high = slope - half, slope + half
    verdict: Verdict = (
        "pass" if least < low and high < most else "fail" if high <= least or low >= most else "inconclusive"
    )
    detail = f"{slope:+.4g} ({low:+.4g} to {high:+.4g}) for each {'doubling' if rule.log else 'unit'} of {rule.over}"
    return Finding(
        verdict, f"{detail}, and it asks for {least:g} to {most:g}", {"slope": slope, "low": low, "high": high}
    )
