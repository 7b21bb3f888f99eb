"""The eval gate's own input files: regression chats, and probe questions with their expected words."""

from dataclasses import replace
from pathlib import Path

from seatrial.adapt import data, gate_rule, inputs
from seatrial.adapt.data import ChatRow
from seatrial.base import rows
from seatrial.base.errors import BadInput
from seatrial.models import chat

PROBE_COLUMNS = [
    (ask, answer) for answer in ("expect", "answer", "expected", "keywords") for ask in ("prompt", "question")
]
MAX_PROBES = 10_000
Probe = tuple[str, list[str]]  # a question, and the words that score in its answer


def read_regression(path: Path) -> list[ChatRow]:
    general = []
    for place, item in inputs.read_items(path, []):
        if (row := data.chat_row(item, place)) is None:
            raise BadInput(f"{place}: not a conversation. Give `messages`, or `prompt` and `completion`.")
        general.append(replace(row, source=""))  # each row counts by itself, whatever its source
    return general


def read_probes(path: Path) -> list[Probe]:
    probes = []
    for place, item in rows.json_rows(path) if rows.is_json(path) else inputs.sheet_rows(path, PROBE_COLUMNS):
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
