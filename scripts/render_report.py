"""Write one HTML page from the evidence, and the tables of figures in the docs beside it.

    python scripts/render_report.py --out report.html
    python scripts/render_report.py --check

The page needs no server, no network and no script.
"""

from dataclasses import dataclass
from pathlib import Path

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.files import read_text, write_whole
from seatrial.base.verdict import Verdict, passes_if
from seatrial.cli import command
from seatrial.evidence.reader import read_records
from seatrial.report import figures
from seatrial.report.page import render_page

MAX_DOC_MIB = 16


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
    write_whole(out, render_page(folder, records, problems))
    for path, text in stale.items():
        write_whole(path, text)
    return Report("pass", out, len(records), list(stale), problems)


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "check")
    parser.add_argument("--out", help="The page's file. Default: report.html in the evidence folder.")
    args = parser.parse_args(argv)
    return command.run(lambda: render_report(Path(args.out) if args.out else None, check=args.check), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
