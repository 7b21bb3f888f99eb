"""The report's panels of tuning runs, capacity searches and trainings. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.probes.capacity import ATTAINMENT
from seatrial.probes.load_figures import LatencyTarget
from seatrial.report.charts import Axis, Chart, Dot, Series
from seatrial.report.panels import Record


@dataclass(frozen=True)
class ChartedRun:
    name: str
    record: Record
    charts: list[Chart]
    caption: str = ""


def tuning(name: str, record: Record) -> ChartedRun:
    """Chart each trial that was measured: the lane as it was, the best, and the rest."""
    groups: dict[str, list[Dot]] = {"trials": [], "as it was": [], "best": []}
    for trial in record["tune"]["trials"]:
        if trial["latency_ms"] and (throughput := trial["metrics"].get("output_tps")):
            group = (
                "best" if trial["number"] == record["tune"]["best"] else "trials" if trial["number"] else "as it was"
            )
            groups[group].append(
                Dot(throughput, trial["latency_ms"] / 1000, str(trial["number"]), trial["state"] != "passed")
            )
    if not (dots := [dot for group in groups.values() for dot in group]):
        return ChartedRun(name, record, [])
    x, y = Axis.around(dot.x for dot in dots), Axis.around(dot.y for dot in dots)
    series = [Series(group, [], own) for group, own in groups.items() if own]
    return ChartedRun(name, record, [Chart("median latency, s", "output tokens/s", x, y, series)])


def capacity(name: str, record: Record) -> ChartedRun:
    cells = sorted(record["capacity"]["cells"], key=lambda cell: cell["concurrency"])
    users = Axis.around([0, 4, *(cell["concurrency"] for cell in cells)])

    def curve(values: Sequence[float]) -> list[Series]:
        dots = [
            Dot(cell["concurrency"], value, is_doubtful=(cell["slo_attainment"] or 0) < ATTAINMENT)
            for cell, value in zip(cells, values, strict=True)
        ]
        return [Series("", [(dot.x, dot.y) for dot in dots], dots)]

    within, rates = [100 * (cell["slo_attainment"] or 0) for cell in cells], [cell["output_tps"] or 0 for cell in cells]
    percent = Axis(0, 100, 25, "{:g}%".format)
    charts = [
        Chart("requests within the target", "users at once", users, percent, curve(within), 100 * ATTAINMENT),
        Chart("output tokens/s", "users at once", users, Axis.around([0, *rates]), curve(rates)),
    ]
    target = LatencyTarget(**record["capacity"]["slo"])
    return ChartedRun(name, record, charts, f"The target is {target}. A hollow point misses it.")


def training(name: str, record: Record) -> ChartedRun:
    points = [(step, loss) for step, loss in record["training"]["loss_curve"]]
    x, y = Axis.around([0, 4, points[-1][0]]), Axis.around([0, *(loss for _, loss in points)])
    heldout = record["training"]["heldout_loss"]
    caption = "" if heldout is None else f"The held-out loss at the end is {heldout:.3f}."
    return ChartedRun(name, record, [Chart("loss, nats a token", "step", x, y, [Series("", points)])], caption)
