"""Tables as spreadsheets and tools save them: any common separator, a title above the header, local digits."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.base.files import MIB, read_text

csv.field_size_limit(16 * MIB)

SEPARATORS = ",;\t|"
GROUPING = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3})")
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is a thousand, or about one
FORMS = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, group in ((".", ","), (",", "."))
}


@dataclass(frozen=True)
class Sheet:
    separator: str
    header: list[str]  # in lower case
    rows: dict[int, dict[str, str]]  # by line, without the empty ones


def read_sheet(path: Path, columns: Sequence[str], limit_mib: int) -> Sheet:
    return parse_sheet(path, read_text(path, limit_mib), columns)


def parse_sheet(path: Path, text: str, columns: Sequence[str]) -> Sheet:
    """Read the table under the first line that names all of `columns`."""
    lines = io.StringIO(text, newline="").readlines()
    at, separator, header = find_header(path, lines, columns)
    if twice := [name for name in columns if header.count(name) > 1]:
        raise BadInput(f"{path}: line {at + 1}: there are two columns named {twice[0]!r}. Keep one.")
    rows, reader = {}, csv.reader(lines[at + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line, cells = at + 1 + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise BadInput(
                    f"{path}: line {line}: more cells than the header has. Quote any that hold {separator!r}."
                )
            if any(cells) and [cell.lower() for cell in cells] != header:  # pasted tables repeat their header
                rows[line] = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise BadInput(f"{path}: line {at + 1 + reader.line_num}: not valid CSV: {error}.") from None
    return Sheet(separator, header, rows)


def decimal_mark(path: Path, cells: Iterable[str], likely: str | None = None) -> str:
    """Find the decimal mark of these numbers. If none shows it, `likely` decides those that could be read two ways."""
    shown, doubtful = {}, None
    for cell in (GROUPING.sub("", cell) for cell in cells):
        fitting = [mark for mark, form in FORMS.items() if form.fullmatch(cell)]
        if len(fitting) == 1:
            shown[fitting[0]] = cell
        elif EITHER_WAY.fullmatch(cell) and likely not in set(cell):
            doubtful = cell
    if len(shown) > 1:
        raise BadInput(f"{path}: both {shown['.']!r} and {shown[',']!r} are in it. Use one decimal mark throughout.")
    if doubtful and not shown:
        raise BadInput(f"{path}: {doubtful!r} could be read two ways. Save it with a decimal point and no grouping.")
    return next(iter(shown), likely or ".")


def read_number(cell: str, mark: str) -> float | None:
    cell = GROUPING.sub("", cell)
    if not (FORMS[mark].fullmatch(cell) and re.match(r"[+-]?[.,]?\d", cell)):
        return None
    value = float(cell.replace("," if mark == "." else ".", "").replace(",", "."))
    return value if math.isfinite(value) else None


def first_header_of(path: Path, text: str, headers: Sequence[Sequence[str]]) -> Sequence[str] | None:
    """Return the first of these sets of columns that one of the text's first lines has."""
    for columns in headers:
        with suppress(BadInput):
            find_header(path, first_lines(text), columns)
            return columns
    return None


def first_lines(text: str) -> list[str]:
    return text[:65536].splitlines(keepends=True)[:20]


def find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    nearest: list[str] = []
    for at, line in enumerate(lines):
        if len(line) > csv.field_size_limit() or "\0" in line or not any(name in line.lower() for name in columns):
            continue
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            found = [name for name in columns if name in header]
            if len(found) == len(columns):
                return at, separator, header
            nearest = max(nearest, found, key=len)
    missing = ", ".join(name for name in columns if name not in nearest)
    raise BadInput(f"{path}: no header row has the columns {', '.join(columns)}. Add: {missing}.")
