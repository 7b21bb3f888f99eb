"""The report's page: it reads what lies beside the records, and hands each panel to the template."""

import warnings
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.box.events import read_events
from seatrial.evidence.reader import order_of
from seatrial.evidence.validation import audit, own_shapes_first
from seatrial.history import Row, load_records
from seatrial.probes.accuracy import Suite, load_results
from seatrial.report import experiments, panels, templates
from seatrial.research.runs import ResearchRun, run_folders
from seatrial.waves import trials

SHOWN_EVENTS = 1000


def render_page(folder: Path, records: dict[str, dict[str, Any]], problems: list[str]) -> bytes:
    """Render the page, and add whatever it leaves out to `problems`."""
    shapes = own_shapes_first(audit(folder, records, problems).shapes, records)
    history = _history(folder, problems)
    newest_first = sorted(records.items(), key=lambda item: order_of(item[1]), reverse=True)

    def newest_with(key: str) -> list[dict[str, Any]]:
        """Return, for each name, its newest record that has the key."""
        return list({record["shape"]: record for _, record in newest_first[::-1] if key in record}.values())

    return templates.render(
        "page.html.jinja",
        research=_research(folder, problems),
        events=read_events(SHOWN_EVENTS)[::-1],
        shapes=shapes,
        problems=problems,
        runs=[panels.run(*run) for run in newest_first],
        comparisons=[panels.comparison(name, record) for name, record in newest_first if "judgement" in record],
        quality=[(name, record, pair) for name, record in newest_first for pair in record.get("quality", [])],
        tunings=[experiments.tuning(name, record) for name, record in newest_first if "tune" in record],
        capacities=[experiments.capacity(name, record) for name, record in newest_first if "capacity" in record],
        trainings=[experiments.training(*run) for run in newest_first if run[1].get("training", {}).get("loss_curve")],
        heat_maps=list(panels.heat_maps(history)),
        load_curves=list(panels.load_curves(history)),
        accuracy=_accuracy(folder, problems),
        calibrations=newest_with("formats"),
        fleets=newest_with("plan"),
        waves=newest_with("wave"),
        params=trials.shown,
        chains=[(name, record, panels.chain(record)) for name, record in newest_first if "hashes" in record],
        title=panels.title,
    )


def _history(folder: Path, problems: list[str]) -> list[Row]:
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always")
        rows = load_records(folder / "history.jsonl")
    problems += [str(warning.message).removeprefix(f"{folder}/") for warning in skipped]
    return rows[::-1]


def _accuracy(folder: Path, problems: list[str]) -> list[Suite]:
    try:
        return load_results(folder / "accuracy.json")
    except BadInput as error:
        problems.append(str(error).removeprefix(f"{folder}/"))
        return []


def _research(folder: Path, problems: list[str]) -> list[panels.Research]:
    found = []
    for run_folder in run_folders(folder.parent, Path()):
        try:
            found.append(panels.research(ResearchRun.load(run_folder)))
        except BadInput as error:
            problems.append(str(error))
    return found
