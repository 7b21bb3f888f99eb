"""What each panel of the report shows. Pure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from seatrial.ab.rule import Gain, level_of
from seatrial.base.verdict import Verdict, worst
from seatrial.evidence.record import Step
from seatrial.report.charts import Axis, Chart, Dot, Series, thinned
from seatrial.research import runs

if TYPE_CHECKING:
    import pandas as pd

Record = Mapping[str, Any]

TIMELINE_POINTS = 160
WIDEST_GAIN = 1.0  # an interval beyond it runs off its chart, so that the threshold stays readable
SENSORS = (  # column of the timeline, title, the check with its limit, and which way is worse
    (1, "available memory, MiB", "limits.memory", min),
    (2, "temperature, °C", "limits.temperature", max),
)


@dataclass(frozen=True)
class RunPanel:
    name: str
    record: Record
    seconds: float | None
    charts: list[Chart]


@dataclass(frozen=True)
class Comparison:
    name: str
    record: Record
    axis: Axis
    gains: list[tuple[str, str, Gain]]  # by challenger and metric
    rounds: list[Chart]


@dataclass(frozen=True)
class HeatMap:
    title: str
    tokens: list[int]
    depths: list[float]
    cells: dict[tuple[int, float], Record]


@dataclass(frozen=True)
class Research:
    run: runs.ResearchRun
    chart: Chart | None


@dataclass(frozen=True)
class Link:
    stage: str
    made: str
    verdict: Verdict | None
    checks: list[Record]
    was_skipped: bool


def chain(record: Record) -> list[Link]:
    """List the stages from an adapter's data to its lane."""
    links = []
    for stage, makes in (("export", "data"), ("train", "adapter"), ("gate", ""), ("serve", "release")):
        checks = [check for check in record["checks"] if check["name"].partition(".")[0] == stage]
        made = f"{makes} {record['hashes'][makes]}" if makes in record["hashes"] else ""
        verdict = worst(check["verdict"] for check in checks) if checks else None
        links.append(Link(stage, made, verdict, checks, stage in record.get("skipped", [])))
    return links


def research(run: runs.ResearchRun) -> Research:
    """Chart a line through the best so far, and a hollow dot for each correct experiment that was not kept."""
    timed = [(row, row.geomean) for row in run.rows if row.correctness and row.geomean]
    dots = [Dot(row.number, ratio, is_doubtful=row.status not in ("baseline", "keep")) for row, ratio in timed]
    if not (kept := [(dot.x, dot.y) for dot in dots if not dot.is_doubtful]):
        return Research(run, None)
    last = max(run.rows[-1].number, 4)
    ends = [*(x for x, _ in kept[1:]), run.rows[-1].number]
    steps = [point for (x, y), end in zip(kept, ends, strict=True) for point in ((x, y), (end, y))]
    x, y = Axis.around([0, last]), Axis.around(dot.y for dot in dots)
    return Research(run, Chart("speed over the reference's", "experiment", x, y, [Series("", steps, dots)]))


def run(name: str, record: Record) -> RunPanel:
    seconds = _since(record["started"], record["finished"]) if record["finished"] else None
    return RunPanel(name, record, seconds, list(_timelines(record)))


def comparison(name: str, record: Record) -> Comparison:
    gains = [
        (arm, metric, Gain(**gain))
        for arm, challenger in record["judgement"]["challengers"].items()
        for metric, gain in challenger["metrics"].items()
    ]
    ends = [end for *_, gain in gains for end in (gain.low, gain.gain, gain.high) if end is not None]
    widest = max([WIDEST_GAIN, *(gain.gain or 0 for *_, gain in gains)])
    threshold = record["rule"]["min_gain"]
    axis = Axis.around([-threshold, 2 * threshold, *(min(end, widest) for end in ends)], _signed_percent)
    rounds = [chart for metric in record["rule"]["deciding"] if (chart := _rounds(metric, record))]
    return Comparison(name, record, axis, gains, rounds)


def heat_maps(history: Sequence[Record]) -> Iterator[HeatMap]:
    for row in history:
        by_date = sorted(_cells(row, "needle", "tokens", "depth"), key=lambda cell: str(cell.get("date")))
        cells = [(str(cell.get("variant", "single")), (cell["tokens"], cell["depth"]), cell) for cell in by_date]
        for variant, group in _grouped(cells, ["variant", "place", "cell"]):
            newest = dict(zip(group["place"], group["cell"], strict=True))
            tokens, depths = (sorted(set(side)) for side in zip(*newest, strict=True))
            yield HeatMap(f"{title(row)} · {variant}", tokens, depths, newest)


def load_curves(history: Sequence[Record]) -> Iterator[tuple[str, Chart]]:
    for row in history:
        points = []
        for cell in _cells(row, "load", "output_tps"):
            work, latency = cell["workload"], cell.get("e2e_ms")
            load = work.get("rate") or work.get("concurrency")
            if isinstance(latency, dict) and _is_number(latency.get("p50")) and _is_number(load):
                is_doubtful = bool(cell.get("failed")) or not (cell.get("clean") and cell.get("cold"))
                label = f"{load:g}/s" if work.get("rate") else f"{load:g}"
                name = f"{work.get('prompt_tokens')} in, {work.get('gen_tokens')} out"
                name = str(work["replay"]) if work.get("replay") else name
                name += f", depth {work['depth']}" if work.get("depth") else ""
                dot = Dot(cell["output_tps"], latency["p50"] / 1000, label, is_doubtful)
                points.append((f"{name}, by rate" if work.get("rate") else name, load, dot))
        if ordered := {name: list(curve["dot"]) for name, curve in _grouped(points, ["name", "load", "dot"])}:
            yield title(row), _line_chart("median latency, s", "output tokens/s", ordered)


def title(row: Record) -> str:
    return " · ".join(str(row[key]) for key in ("config", "model", "board") if row.get(key)) or "unnamed"


def _timelines(record: Record) -> Iterator[Chart]:
    samples = record.get("samples") or {}
    if len(timeline := samples.get("timeline", [])) < 2:
        return
    steps = [(_since(samples["started"], step.started), step) for step in map(Step.from_json, record["steps"])]
    unit, seconds = ("minutes", 60) if timeline[-1][0] > 600 else ("seconds", 1)
    bands = [
        (at / seconds, (at + step.seconds) / seconds, step.action, step.name)
        for at, step in steps
        if step.seconds and -step.seconds < at < timeline[-1][0]
    ]
    limits = {check["name"]: check["figures"].get("limit") for check in record["checks"]}
    for column, name, check, worse in SENSORS:
        points = [(point[0] / seconds, point[column]) for point in timeline if point[column] is not None]
        if points:
            points, limit = thinned(points, TIMELINE_POINTS, worse), limits.get(check)
            y = Axis.around([*(value for _, value in points), *([] if limit is None else [limit])])
            yield Chart(name, unit, Axis.around([0, timeline[-1][0] / seconds]), y, [Series("", points)], limit, bands)


def _rounds(metric: str, record: Record) -> Chart | None:
    rows = [(row["arm"], row["round"], row["value"]) for row in record["measurements"] if row["metric"] == metric]
    means = {
        arm: samples.groupby("round")["value"].agg(level_of)
        for arm, samples in _grouped(rows, ["arm", "round", "value"])
    }
    dots = {arm: list(map(Dot, means[arm].index, means[arm])) for arm in record["rule"]["arms"] if arm in means}
    if not dots:
        return None
    chart, last = _line_chart(metric, "round", dots), max(dot.x for series in dots.values() for dot in series)
    step = math.ceil(last / 10)
    return replace(chart, x=Axis(1, 1 + step * max(math.ceil((last - 1) / step), 1), step, "{:g}".format))


def _grouped(rows: Sequence[tuple[Any, ...]], columns: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Group rows by their first column, each group sorted by the second."""
    if rows:
        import pandas as pd

        for key, group in pd.DataFrame(rows, columns=columns).groupby(columns[0], sort=False):
            yield str(key), group.sort_values(columns[1], kind="stable")


def _line_chart(y_title: str, x_title: str, dots: Mapping[str, list[Dot]]) -> Chart:
    every = [dot for series in dots.values() for dot in series]
    x, y = Axis.around([0, *(dot.x for dot in every)]), Axis.around([0, *(dot.y * 1.1 for dot in every)])
    lines = [Series(name, [(dot.x, dot.y) for dot in own], own) for name, own in dots.items()]
    return Chart(y_title, x_title, x, y, lines)


def _cells(row: Record, probe: str, *numbers: str) -> Iterator[Record]:
    """Yield the probe's cells that have the numbers to draw. Any program may write to the history."""
    for cell in row["cells"] if isinstance(row.get("cells"), list) else []:
        work = cell.get("workload") if isinstance(cell, dict) else None
        if isinstance(work, dict) and work.get("probe") == probe and all(_is_number(cell.get(key)) for key in numbers):
            yield cell


def _signed_percent(share: float) -> str:
    return f"{share:+.0%}" if share else "0"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e15


def _since(start: str, end: str) -> float:
    first, last = (datetime.fromisoformat(moment.removesuffix("Z")) for moment in (start, end))
    return (last - first).total_seconds()
