"""Show a research run's ledger, or export it to research/runs/ to be committed.

python scripts/show_research.py [--tag TAG] [--export]
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.files import write_whole
from seatrial.base.tables import table
from seatrial.cli import command
from seatrial.report import panels, templates
from seatrial.research.repository import Repository
from seatrial.research.runs import EXPORTS, HEADER, LEDGER, ResearchRun

BAR = 20


@dataclass
class ResearchProgress(command.Result):
    tag: str
    board: str
    best: str | None
    gain: float | None  # of the best over the baseline
    parked: list[str]
    rows: list[dict[str, Any]]
    exported: Path | None = None

    def text(self) -> str:
        top = max((row["geomean"] or 0 for row in self.rows if row["correctness"]), default=0) or 1
        rows = []
        for row in self.rows:
            ratio = row["geomean"] if row["correctness"] else None
            bar = "#" * round(BAR * min((ratio or 0) / top, 1))
            figures = [ratio and f"{ratio:.3f}", bar.ljust(BAR, ".")]
            rows.append([row["number"], row["commit"][:12], row["status"], *figures, row["hypothesis"][:70]])
        lines = [table(["#", "commit", "status", "ratio", "progress", "hypothesis"], rows)]
        lines += [f"The best of {self.tag} is {self.best:.12}, {self.gain:+.1%} on its baseline."] if self.best else []
        return "\n".join(lines + ([f"Exported to {self.exported}"] if self.exported else []))


def show_research(tag: str = "", *, export: bool = False) -> ResearchProgress:
    repository = Repository.around()
    run = ResearchRun.find(repository, tag)
    best = run.best
    return ResearchProgress(
        tag=run.header.tag,
        board=run.header.board,
        best=best.commit if best else None,
        gain=best.geomean / run.rows[0].geomean - 1 if best and best.geomean and run.rows[0].geomean else None,
        parked=[row.commit for row in run.rows if row.status == "parked"],
        rows=[row.model_dump(exclude={"sweeps"}) for row in run.rows],
        exported=_export(repository, run) if export else None,
    )


def _export(repository: Repository, run: ResearchRun) -> Path:
    folder = repository.root / EXPORTS / run.header.tag
    for name in (HEADER, LEDGER):
        write_whole(folder / name, (run.folder / name).read_bytes())
    page = templates.render("progress.html.jinja", research=panels.research(run))
    write_whole(folder / "progress.html", page)
    if run.best:
        repository.write_patch(run.header.base, run.best.commit, run.header.setup.editable, folder / "best.patch")
    return folder


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "tag")
    parser.add_argument("--export", action="store_true", help="Write the ledger, its chart and the best patch.")
    return command.run_with_flags(show_research, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
