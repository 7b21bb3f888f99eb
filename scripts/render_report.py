"""Write one HTML page from the evidence, and the tables of figures in the docs beside it.

    python scripts/render_report.py --out report.html
    python scripts/render_report.py --check

The page needs no server, no network and no script.
"""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.files import read_text, write_whole
from seatrial.base.verdict import Verdict, passes_if
from seatrial.box.events import read_events
from seatrial.cli import command
from seatrial.evidence.reader import order_of, read_records
from seatrial.evidence.validation import audit, own_shapes_first
from seatrial.history import load_records
from seatrial.probes.accuracy import load_results
from seatrial.report import experiments, figures, panels, templates
from seatrial.research.runs import ResearchRun, run_folders
from seatrial.tune.space import shown_settings
from seatrial.waves import trials

MAX_DOC_MIB = 16
SHOWN_EVENTS = 1000


@dataclass
class Report(command.Result):
    verdict: Verdict
    page: Path | None
    runs: int
    stale: list[Path]  # docs whose figures were not those of the evidence
    problems: list[str]

    def text(self) -> str:
        lines = [f"Left out: {problem}" for problem in self.problems]
        if self.page is None:
            stale = [f"FAIL  {path}: its figures are stale. Run `seatrial report`." for path in self.stale]
            return "\n".join([*lines, *(stale or ["pass: the docs' figures are those of the evidence."])])
        return "\n".join([*lines, *(f"Updated {path}" for path in self.stale), f"{self.runs} runs: {self.page}"])


def render_report(out: Path | None = None, *, check: bool = False) -> Report:
    """Write the page and the docs' tables. With `check`, write nothing and report stale tables."""
    folder = paths.evidence()
    out = out or folder / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise BadInput(f"--out: {out} is not the name of an .html file.")
    records, problems = read_records(folder)
    stale = {}
    for path in [*folder.parent.glob("README.md"), *sorted(folder.parent.glob("docs/*.md"))]:
        if b"<!-- figures: " in path.read_bytes():
            text = read_text(path, MAX_DOC_MIB)
            if (fresh := figures.rewritten(text, records.values(), str(path))) != text:
                stale[path] = fresh
    if check:
        return Report(passes_if(not stale), None, len(records), list(stale), problems)
    write_whole(out, _page(folder, records, problems))
    for path, text in stale.items():
        write_whole(path, text)
    return Report("pass", out, len(records), list(stale), problems)


def _page(folder: Path, records: dict[str, dict[str, Any]], problems: list[str]) -> bytes:
    """Render the page, and add whatever it leaves out to `problems`."""
    shapes, history, accuracy = own_shapes_first(audit(folder, records, problems).shapes, records), [], []
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always")
        history = load_records(folder / "history.jsonl")[::-1]
    problems += [str(warning.message).removeprefix(f"{folder}/") for warning in skipped]
    try:
        accuracy = load_results(folder / "accuracy.json")
    except BadInput as error:
        problems.append(str(error).removeprefix(f"{folder}/"))
    newest_first = sorted(records.items(), key=lambda item: order_of(item[1]), reverse=True)

    def newest_with(key: str) -> list[dict[str, Any]]:
        return list({record["shape"]: record for _, record in newest_first[::-1] if key in record}.values())

    research = []
    for run_folder in run_folders(folder.parent, Path()):
        try:
            research.append(panels.research(ResearchRun.load(run_folder)))
        except BadInput as error:
            problems.append(str(error))
    return templates.render(
        "page.html.jinja",
        research=research,
        events=read_events(SHOWN_EVENTS)[::-1],
        shapes=shapes,
        problems=problems,
        runs=[panels.run(*run) for run in newest_first],
        comparisons=[panels.comparison(name, record) for name, record in newest_first if "judgement" in record],
        quality=[(name, record, pair) for name, record in newest_first for pair in record.get("quality", [])],
        tunings=[experiments.tuning(name, record) for name, record in newest_first if "tune" in record],
        capacities=[experiments.capacity(name, record) for name, record in newest_first if "capacity" in record],
        trainings=[experiments.training(*run) for run in newest_first if run[1].get("training", {}).get("loss_curve")],
        settings=shown_settings,
        heat_maps=list(panels.heat_maps(history)),
        load_curves=list(panels.load_curves(history)),
        accuracy=accuracy,
        calibrations=newest_with("formats"),
        fleets=newest_with("plan"),
        waves=newest_with("wave"),
        params=trials.shown,
        chains=[(name, record, panels.chain(record)) for name, record in newest_first if "hashes" in record],
        title=panels.title,
    )


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "check")
    parser.add_argument("--out", help="The page's file. Default: report.html in the evidence folder.")
    args = parser.parse_args(argv)
    return command.run(lambda: render_report(Path(args.out) if args.out else None, check=args.check), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
