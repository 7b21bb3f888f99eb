"""The docs' tables of figures. Each stands between two comments, and is written from the newest record of its kind."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from seatrial.ab.rule import Gain
from seatrial.base.errors import BadInput, suggest
from seatrial.base.tables import shown
from seatrial.evidence.reader import order_of
from seatrial.waves import trials

Record = Mapping[str, Any]
Rows = list[Sequence[Any]]

START = re.compile(r"^<!-- figures: (.+?) -->(\r?\n)", re.MULTILINE)
FENCE = re.compile(r"^(```|~~~)", re.MULTILINE)
END = "<!-- /figures -->"


def rewritten(text: str, records: Iterable[Record], where: str) -> str:
    """Fill in each `<!-- figures: KIND NAME -->` with the table of the newest finished run of that kind and name."""
    finished = sorted((record for record in records if record["verdict"]), key=order_of)
    first, *rest = START.split(text)
    for asked, newline, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if len(FENCE.findall(first)) % 2:  # an example of a marker
            first += f"<!-- figures: {asked} -->{newline}{after}"
            continue
        kind, _, rest_asked = asked.partition(" ")
        name, *only = rest_asked.split() or [""]
        if kind not in TABLES:
            raise BadInput(f"{where}: figures: there is no table {kind!r}. {suggest(kind, TABLES)}")
        if END not in after:
            raise BadInput(f"{where}: figures: {asked} has no {END} after it.")
        tables = (
            TABLES[kind](record, only) for record in finished[::-1] if (record["kind"], record["shape"]) == (kind, name)
        )
        rows = next((table for table in tables if len(table) > 1), None)  # a run that was cut short may have none
        lines = _markdown(rows) if rows else ["No run has measured this yet."]
        first += newline.join([f"<!-- figures: {asked} -->", *lines, after[after.index(END) :]])
    return first


def _bench(record: Record, only: list[str]) -> Rows:
    """Tabulate a benchmark. With checks named, give only those, without the method. With `rows`, give its own table."""
    if only == ["rows"]:
        own = [row for check in record["checks"] for row in check["figures"].get("rows", [])]
        return [list(own[0]), *(list(row.values()) for row in own)] if own else []
    rows = [
        [
            check["figures"].get("label", check["name"]),
            check["detail"] + ("" if check["verdict"] == "pass" else ". MISSED"),
            check["figures"].get("method", ""),
        ]
        for check in record["checks"]
        if check["name"] in only or not only
    ]
    return [row[: 2 if only else 3] for row in [["Figure", "Measured", "Method"], *rows]]


def _ab(record: Record, only: list[str]) -> Rows:
    rows: Rows = [
        [arm, metric, shown(gain["incumbent"]), shown(gain["challenger"]), Gain(**gain), gain["rounds"]]
        for arm, challenger in record.get("judgement", {}).get("challengers", {}).items()
        for metric, gain in challenger["metrics"].items()
    ]
    return [["Arm", "Metric", record["rule"]["arms"][0], "The arm", "Gain (interval)", "Rounds"], *rows]


def _tune(record: Record, only: list[str]) -> Rows:
    """Tabulate the trials. With `ab` after the name, give the gains of the A/B instead."""
    if only:
        return _ab(record, only) if "rule" in record else []
    tune = record.get("tune", {"trials": [], "deciding": []})
    keys = list(dict.fromkeys(key for trial in tune["trials"] for key in trial["settings"]))
    rows: Rows = [
        [trial["number"], *(trial["settings"].get(key, "") for key in keys)]
        + ["best" if trial["number"] == tune["best"] else trial["state"]]
        + [shown(trial["metrics"].get(metric)) for metric in tune["deciding"]]
        for trial in tune["trials"]
    ]
    return [["Trial", *keys, "State", *tune["deciding"]], *rows]


def _calibrate(record: Record, only: list[str]) -> Rows:
    formats = {"kl": ".4f", "top1": ".1%", "saturation": ".3%", "bytes_per_token": ","}
    rows: Rows = [
        [name, *(format(scores[key], spec) for key, spec in formats.items())]
        for name, scores in record.get("formats", {}).items()
    ]
    return [[record["shape"].rpartition("/")[2], "KL", "Top-1", "Saturated", "Bytes a token"], *rows]


def _checks(record: Record, only: list[str]) -> Rows:
    checks = [[check["name"], check["verdict"], check["detail"]] for check in record["checks"]]
    times = ", ".join(f"{step['name']} {step['seconds'] or 0:.0f} s" for step in record["steps"])
    return [["Check", "Verdict", "Found"], *checks, ["time", "", times]]


def _wave(record: Record, only: list[str]) -> Rows:
    leaders = [best for queue in record.get("wave", {}).get("queues", {}).values() for best in queue["leaders"]]
    rows: Rows = [
        [b["queue"], trials.shown(b["params"]), f"{b['metric']} {b['value']:.3g}", b["runs"]] for b in leaders
    ]
    return [["Queue", "Its best configs", "Mean", "Seeds"], *rows]


def _markdown(rows: Rows) -> list[str]:
    def cell(value: Any) -> str:
        return re.sub(r"[\\|<\[*`&]", r"\\\g<0>", " ".join(str(value).split()))

    lines = [f"| {' | '.join(map(cell, row))} |" for row in rows]
    return [lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]


TABLES: dict[str, Callable[[Record, list[str]], Rows]] = {
    "bench": _bench,
    "ab": _ab,
    "tune": _tune,
    "quality": _checks,
    "calibrate": _calibrate,
    "adapt": _checks,
    "wave": _wave,
}
