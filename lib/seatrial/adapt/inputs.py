"""The files that users give the adapter pipeline: leg packs in any wrapping, chat data, and the gate's probes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seatrial.adapt import data, forms
from seatrial.adapt.data import ChatRow
from seatrial.base import parquet, paths, rows, sheets
from seatrial.base.errors import BadInput
from seatrial.base.files import read_text
from seatrial.models import chat
from seatrial.models.chat_turns import Unusable, lowered
from seatrial.models.questions import Question, read_questions
from seatrial.quality.words import earning

SHEET_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*rows.JSON_SUFFIXES, *SHEET_SUFFIXES, *parquet.SUFFIXES)
MAX_SHEET_MIB = 256
LABEL_WORDS = 3
PACK_TEXT = "scrubbed_provlog"

Item = tuple[str, Any]  # its place for a message, and a pack or a chat row with its keys in lower case
Probe = tuple[str, list[str]]  # a question, and the words that score in its answer


def listed(inputs: Sequence[Path]) -> list[Path]:
    """List the input files. A folder stands for the JSON, CSV and Parquet files in it, without its manifests."""
    found = []
    for path in inputs:
        if path.is_dir():
            named = (file for file in path.glob("[!.]*") if "manifest" not in file.name.lower())
            found += sorted(p for p in named if p.suffix.lower() in SUFFIXES)
        elif path.is_file():
            found.append(path)
        else:
            raise BadInput(f"{path}: no such file.")
    return found


def read_items(path: Path, opened: list[Path], columns: tuple[str, str] | None = None) -> Iterator[Item]:
    """Yield the file's packs or rows. Each file that is read is added to `opened`, and none is read twice."""
    if path.resolve() in opened:
        return
    opened.append(path.resolve())
    headers = [columns] if columns else [*chat.PAIRS, (PACK_TEXT, "crs"), *((key,) for key in chat.TURNS)]
    for place, value in _table_rows(path, headers):
        item = lowered(value) if isinstance(value, dict) else value
        if isinstance(item, dict) and item.keys() & {"packs", "packs_preview", "disk_export_path"}:
            yield from _batch(item, place, path, opened)
        else:
            yield place, item


def sheet_rows(path: Path, headers: Sequence[Sequence[str]]) -> Iterator[Item]:
    text = read_text(path, MAX_SHEET_MIB)
    if (columns := sheets.first_header_of(path, text, headers)) is None:
        raise BadInput(f"{path}: {_header_problem(sheets.first_lines(text), headers)}.")
    for line, row in sheets.parse_sheet(path, text, columns).rows.items():
        yield f"{path}: line {line}", row


def _table_rows(path: Path, headers: Sequence[Sequence[str]]) -> Iterator[Item]:
    if parquet.is_parquet(path):
        return parquet.parquet_rows(path)
    return rows.json_rows(path) if rows.is_json(path) else sheet_rows(path, headers)


def _header_problem(start: list[str], headers: Sequence[Sequence[str]]) -> str:
    cells = [[cell.strip('"\r\n ').lower() for cell in re.split(f"[{sheets.SEPARATORS}]", line)] for line in start]
    if refused := next(filter(None, map(forms.refused_form, cells)), None):
        return str(refused)
    wanted = ", or ".join(" and ".join(names) for names in headers[:3])
    if len(headers) == 1:
        return f"no header row has the columns {wanted}"
    remedy = f". For other columns, give {forms.COLUMN_FLAGS}" if chat.PAIRS[0] in headers else ""
    return f"neither JSON Lines nor a table with a known header, such as {wanted}{remedy}"


def _batch(batch: dict[str, Any], place: str, path: Path, opened: list[Path]) -> Iterator[Item]:
    packs, promised, named = batch.get("packs") or [], batch.get("pack_count"), batch.get("disk_export_path")
    if not isinstance(packs, list):
        raise BadInput(f"{place}: `packs` is not a list.")
    is_whole = bool(packs) and not (isinstance(promised, int) and promised > len(packs))
    target = (path.parent / paths.expand(named)) if isinstance(named, str) and named and "\0" not in named else None
    if is_whole:
        for number, pack in enumerate(packs, 1):
            yield f"{place}: pack {number}", lowered(pack) if isinstance(pack, dict) else pack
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
        try:
            row = data.read_chat_row(item, place)
        except Unusable as error:
            problem = "not a conversation" if error.reason == "unknown_form" else error
            raise BadInput(f"{place}: {problem}. Give `messages`, or `prompt` and `completion`.") from None
        general.append(replace(row, source=""))  # each row counts by itself, whatever its source
    return general


def read_probes(path: Path) -> list[Probe]:
    """Read each prompt with the expected words that it lacks. It is kept for programs that call it."""
    return [(question.prompt, earning(question.prompt, question.expect)) for question in read_questions(path)]


def short_answers(chats: Sequence[ChatRow]) -> list[Question]:
    """Return as questions the chats that end in a label or a number, if most of them do."""
    short = [row for row in chats if 0 < len(row.messages[-1]["content"].split()) <= LABEL_WORDS and not row.tools]
    questions = [Question(list(row.messages[:-1]), [row.messages[-1]["content"].strip()]) for row in short]
    return questions if 2 * len(questions) > len(chats) else []
