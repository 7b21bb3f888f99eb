"""The files that users give the adapter pipeline: leg packs in any wrapping, chat data, and the gate's probes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from seatrial.adapt import data, gate_rule
from seatrial.adapt.data import ChatRow
from seatrial.base import paths, rows, sheets
from seatrial.base.errors import BadInput
from seatrial.base.files import read_text
from seatrial.models import chat

SHEET_SUFFIXES = (".csv", ".tsv")
MAX_SHEET_MIB = 256
PACK_TEXT = "scrubbed_provlog"

Item = tuple[str, Any]  # its place for a message, and a pack or a chat row with its keys in lower case
PROBE_COLUMNS = [
    (ask, answer) for answer in ("expect", "answer", "expected", "keywords") for ask in ("prompt", "question")
]
MAX_PROBES = 10_000
Probe = tuple[str, list[str]]  # a question, and the words that score in its answer


def listed(inputs: Sequence[Path]) -> list[Path]:
    """List the input files. A folder stands for the JSON and CSV files in it, without its manifests."""
    found = []
    for path in inputs:
        if path.is_dir():
            named = (file for file in path.glob("[!.]*") if "manifest" not in file.name.lower())
            found += sorted(p for p in named if p.suffix.lower() in (*rows.JSON_SUFFIXES, *SHEET_SUFFIXES))
        elif path.is_file():
            found.append(path)
        else:
            raise BadInput(f"{path}: no such file.")
    return found


def read_items(path: Path, opened: list[Path]) -> Iterator[Item]:
    """Yield the file's packs or rows. Each file that is read is added to `opened`, and none is read twice."""
    if path.resolve() in opened:
        return
    opened.append(path.resolve())
    if not rows.is_json(path):
        yield from sheet_rows(path, [*chat.PAIRS, (PACK_TEXT, "crs")])
        return
    for place, value in rows.json_rows(path):
        item = chat.lowered(value) if isinstance(value, dict) else value
        if isinstance(item, dict) and item.keys() & {"packs", "packs_preview", "disk_export_path"}:
            yield from _batch(item, place, path, opened)
        else:
            yield place, item


def sheet_rows(path: Path, headers: Sequence[Sequence[str]]) -> Iterator[Item]:
    text = read_text(path, MAX_SHEET_MIB)
    start = text[:65536].splitlines(keepends=True)[:20]
    for columns in headers:
        with suppress(BadInput):
            sheets.find_header(path, start, columns)
            break
    else:
        forms = ", or ".join(" and ".join(names) for names in headers[:3])
        raise BadInput(f"{path}: neither JSON Lines nor a table with a known header, such as {forms}.")
    for line, row in sheets.parse_sheet(path, text, columns).rows.items():
        yield f"{path}: line {line}", row


def _batch(batch: dict[str, Any], place: str, path: Path, opened: list[Path]) -> Iterator[Item]:
    packs, promised, named = batch.get("packs") or [], batch.get("pack_count"), batch.get("disk_export_path")
    if not isinstance(packs, list):
        raise BadInput(f"{place}: `packs` is not a list.")
    is_whole = bool(packs) and not (isinstance(promised, int) and promised > len(packs))
    target = (path.parent / paths.expand(named)) if isinstance(named, str) and named and "\0" not in named else None
    if is_whole:
        for number, pack in enumerate(packs, 1):
            yield f"{place}: pack {number}", chat.lowered(pack) if isinstance(pack, dict) else pack
    elif target and target.resolve() != path.resolve():
        if not target.is_file():
            raise BadInput(f"{place}: its packs are at {target}, which does not exist. Pass that file instead.")
        count = None if target.resolve() in opened else 0
        for count, item in enumerate(read_items(target, opened), 1):  # noqa: B007
            yield item
        if count is not None and isinstance(promised, int) and count < promised:
            raise BadInput(f"{place}: pack_count is {promised}, and {target} holds {count}. Export it again.")
    elif "packs_preview" in batch:
        raise BadInput(f"{place}: a manifest holds only a preview of its packs. Pass the batch that it describes.")
    elif promised:
        raise BadInput(f"{place}: pack_count is {promised}, and it holds {len(packs)}. Export it again.")


def read_regression(path: Path) -> list[ChatRow]:
    general = []
    for place, item in read_items(path, []):
        if (row := data.chat_row(item, place)) is None:
            raise BadInput(f"{place}: not a conversation. Give `messages`, or `prompt` and `completion`.")
        general.append(replace(row, source=""))  # each row counts by itself, whatever its source
    return general


def read_probes(path: Path) -> list[Probe]:
    probes = []
    for place, item in rows.json_rows(path) if rows.is_json(path) else sheet_rows(path, PROBE_COLUMNS):
        row = chat.lowered(item) if isinstance(item, dict) else {}
        given = [(row[a], row[b]) for a, b in PROBE_COLUMNS if row.get(a) and row.get(b) not in (None, "", [])]
        if not given:
            raise BadInput(f"{place}: a probe needs `prompt` and `expect`.")
        prompt, expected = chat.text_of(str(given[0][0])), given[0][1]
        phrases = list(map(str, expected if isinstance(expected, list) else [expected]))
        probes.append((prompt, gate_rule.earning(prompt, phrases)))
        if len(probes) > MAX_PROBES:
            raise BadInput(f"{path}: more than the limit of {MAX_PROBES:,} probes.")
    if not probes:
        raise BadInput(f"{path}: it has no probes.")
    return probes
