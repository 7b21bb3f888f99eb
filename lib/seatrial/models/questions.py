"""A questions file: what to ask a model, and what a right answer has. docs/quality.md describes it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, get_args

from seatrial.base import parquet, rows, sheets
from seatrial.base.console import encodable
from seatrial.base.errors import BadInput, quoted, suggest
from seatrial.base.files import MIB, read_text
from seatrial.models.chat_turns import Message, has_value, lowered, unpacked

Match = Literal["words", "exact", "number", "regex"]

MAX_QUESTIONS = 10_000
MAX_MIB = 256
MAX_EXPECTED_CHARS = 1000
ASKING_KEYS = ("prompt", "question", "messages")
EXPECTING_KEYS = ("expect", "answer", "expected", "keywords")
UNSENT_KEYS = ("choices", "options", "context", "passage", "instruction", "input")  # as public data sets have them
ROLES = ("system", "developer", "user", "assistant", "tool")
HEADERS = [(ask, expect) for expect in EXPECTING_KEYS for ask in ASKING_KEYS]
MATCHES: dict[str, Match] = {match: match for match in get_args(Match)}


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    expect: list[str]  # a right answer has all of them
    match: Match = "words"
    place: str = ""  # in its file, such as "line 3"
    tools: list[Any] | None = None

    @property
    def prompt(self) -> str:
        """The text of the last turn."""
        return text_in(self.messages[-1:])

    @property
    def whole_text(self) -> str:
        return text_in(self.messages)


def read_questions(path: Path) -> list[Question]:
    """Read the questions. One that is repeated counts once, since asking it again would tell nothing new."""
    if path.is_file() and path.stat().st_size > MAX_MIB * MIB:
        raise BadInput(f"{path}: larger than the limit of {MAX_MIB} MiB. Is it the right file?")
    questions: dict[str, Question] = {}
    for count, (place, row) in enumerate(_rows(path), 1):
        if count > MAX_QUESTIONS:
            raise BadInput(f"{path}: more than the limit of {MAX_QUESTIONS:,} questions.")
        try:
            question = _question(lowered(row) if isinstance(row, dict) else {}, place.removeprefix(f"{path}: "))
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
        questions.setdefault(json.dumps(vars(question) | {"place": ""}, sort_keys=True, default=str), question)
    if not questions:
        raise BadInput(f"{path}: it has no questions.")
    return list(questions.values())


def text_in(messages: list[Message]) -> str:
    """Join the text of these turns, without their pictures or tool calls."""
    contents = [message.get("content") for message in messages]
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return encodable("\n".join(text for text in texts if isinstance(text, str)))


def is_chat(messages: Any) -> bool:
    """Tell whether this is a list of turns in the OpenAI form."""
    is_list = isinstance(messages, list) and bool(messages)
    return is_list and all(isinstance(turn, dict) and isinstance(turn.get("role"), str) for turn in messages)


def as_number(word: str) -> Decimal | None:
    """Read 1,234.5 or 3,5. A comma before three digits groups them."""
    digits = re.sub(r"(?<=\d),(?=\d{3}\b)", "", word.replace("\N{MINUS SIGN}", "-")).replace(",", ".")
    return Decimal(digits) if re.fullmatch(r"[-+]?\d+(\.\d+)?", digits) else None


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    if parquet.is_parquet(path):
        return parquet.parquet_rows(path)
    if rows.is_json(path):
        return rows.json_rows(path)
    text = read_text(path, MAX_MIB)
    if (header := sheets.first_header_of(path, text, HEADERS)) is None:
        raise BadInput(f"{path}: no header row has the columns prompt and expect. Give those names to two columns.")
    sheet = sheets.parse_sheet(path, text, header)
    return ((f"{path}: line {line}", row) for line, row in sheet.rows.items())


def _question(row: dict[str, Any], place: str) -> Question:
    asked, expected = ([key for key in keys if has_value(row.get(key))] for keys in (ASKING_KEYS, EXPECTING_KEYS))
    if not (asked and expected):
        raise ValueError("a question needs `prompt` or `messages`, and `expect`.")
    if len(asked) > 1:
        raise ValueError(f"it has both `{asked[0]}` and `{asked[1]}`. Keep one.")
    if unsent := next((key for key in UNSENT_KEYS if has_value(row.get(key))), None):
        raise ValueError(f"`{unsent}` would not reach the model. Write it into `{asked[0]}`.")
    given = row[asked[0]]
    is_text = asked != ["messages"] and not isinstance(given, list | dict | bytes)
    messages = [{"role": "user", "content": encodable(str(given))}] if is_text else unpacked(given)
    if not is_chat(messages):
        raise ValueError("`prompt` is text, and `messages` a list of turns, each with `role` and `content`.")
    system = [{"role": "system", "content": encodable(str(row["system"]))}] if has_value(row.get("system")) else []
    messages = system + [turn | {"role": turn["role"].strip().lower()} for turn in messages]
    if odd := next((turn["role"] for turn in messages if turn["role"] not in ROLES), None):
        raise ValueError(f"a turn has the role {quoted(odd, 40)}. {suggest(odd, ROLES)}")
    if not isinstance(tools := unpacked(row.get("tools")) or None, list | None):
        raise ValueError("`tools` is a list, as in a request.")
    if messages[-1]["role"] == "assistant":
        raise ValueError("its last turn is the assistant's. Move that answer into `expect`.")
    written = str(row.get("match") or "words").strip().lower()
    if (match := MATCHES.get(written)) is None:
        raise ValueError(f"match: {quoted(written, 40)} is not allowed. {suggest(written, MATCHES)}")
    return Question(messages, _expected(row[expected[0]], match), match, place, tools)


def _expected(value: Any, match: Match) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if any(isinstance(one, list | dict | bytes | None) or not str(one).strip() for one in values):
        raise ValueError("expect: write text, a number, or a list of texts that a right answer all has.")
    if len(values) > 1 and match in ("exact", "number"):
        raise ValueError(f"expect: `{match}` takes one value. For a choice of answers, use `regex`.")
    texts = [f"{Decimal(repr(one)):f}" if isinstance(one, float) else encodable(str(one)).strip() for one in values]
    if sum(map(len, texts)) > MAX_EXPECTED_CHARS:
        raise ValueError(f"expect: longer than the limit of {MAX_EXPECTED_CHARS:,} characters. Keep its key words.")
    if match == "number" and as_number(texts[0]) is None:
        raise ValueError(f"expect: {quoted(texts[0], 40)} is not a number. Write it without a unit.")
    for pattern in texts if match == "regex" else ():
        try:
            matches_anything = re.search(pattern, "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"expect: not a valid regular expression: {error}.") from None
        if matches_anything:
            raise ValueError(f"expect: {quoted(pattern, 40)} matches an empty reply, so no answer could be wrong.")
    return texts
