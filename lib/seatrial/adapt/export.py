"""Exporting a corpus as training and held-out rows: filtered, redacted, and split by source."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from seatrial.adapt import data, forms, inputs
from seatrial.adapt.data import HELD_OUT, MANIFEST, TRAIN, ChatRow
from seatrial.adapt.gate_rule import MIN_SOURCES
from seatrial.adapt.redaction import redact, redact_nested
from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import file_hash, read_json, replacing, utc_now, write_json
from seatrial.cli import command
from seatrial.models import chat
from seatrial.models.chat_turns import Unusable, has_value, text_of

FORMAT = "seatrial.corpus"
PACK_KEYS = (inputs.PACK_TEXT, "source_concept", "crs")
MAX_IGNORED_KEYS, MAX_KEY_CHARS = 100, 60  # that are named. The rest are counted together


@dataclass(frozen=True)
class ExportOptions:
    min_crs: float = 0.74
    heldout_share: float = 0.2
    max_chars: int = 2000
    source_key: str = "source"
    grow: bool = False
    prompt_column: str = ""
    answer_column: str = ""
    mix: str = ""  # general chats, which are only trained on

    @cached_property
    def columns(self) -> tuple[str, str] | None:
        prompt, answer = self.prompt_column.strip().lower(), self.answer_column.strip().lower()
        if (prompt or answer) and (not prompt or not answer or prompt == answer):
            raise BadInput("--prompt-column and --answer-column go together, and name two different columns.")
        return (prompt, answer) if prompt else None


@dataclass
class ExportedCorpus(command.Result):
    read: int = 0
    exported: int = 0  # new rows: a long pack gives several
    skipped: dict[str, int] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # by reason: where
    redacted: dict[str, int] = field(default_factory=dict)
    train: int = 0
    heldout: int = 0
    heldout_sources: int = 0
    data: str = ""
    inputs: dict[str, str] = field(default_factory=dict)  # each file that was read, with its SHA-256
    refused: dict[str, dict[str, Any]] = field(default_factory=dict)  # by form: its rows, the first, and what it is
    ignored_keys: dict[str, int] = field(default_factory=dict)  # with the number of exported items that have each
    unlearnt_answers: int = 0  # in exported rows: kept as context, since the data marks them so
    mixed: int = 0  # general chats among the training rows

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1
        self.first_skipped.setdefault(reason, place)

    def refuse(self, error: Unusable, place: str) -> None:
        self.skip(error.reason if error.reason == data.REJECTED else "unknown_form", place)
        if error.reason not in self.refused:
            self.refused[error.reason] = {"rows": 0, "first": place, "because": redact(str(error), Counter())}
        self.refused[error.reason]["rows"] += 1

    def ignore(self, keys: Iterable[str]) -> None:
        for key in sorted(keys):
            if key not in self.ignored_keys:
                key = redact(key, Counter())[:MAX_KEY_CHARS]
                key = key if key in self.ignored_keys or len(self.ignored_keys) < MAX_IGNORED_KEYS else "(others)"
            self.ignored_keys[key] = self.ignored_keys.get(key, 0) + 1

    def skips(self) -> list[str]:
        counts = [f"Skipped {n:,} as {why}, first at {self.first_skipped[why]}" for why, n in self.skipped.items()]
        return counts + [
            "{rows:,} of the skipped are like {first}: {because}".format(**form) for form in self.refused.values()
        ]

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))

    def text(self) -> str:
        lines = [f"Read {self.read:,}, exported {self.exported:,} rows.", *self.skips()]
        if self.unlearnt_answers:
            lines.append(
                f"Kept {self.unlearnt_answers:,} answers as context only: they are marked as not to be learnt."
            )
        if self.ignored_keys:
            keys = ", ".join(f"{key} ({count:,})" for key, count in self.ignored_keys.items())
            lines.append(f"Left out these keys, which Seatrial does not understand (rows with each): {keys}")
        lines += (
            [f"Redacted: {', '.join(f'{n:,} {kind}' for kind, n in self.redacted.items())}"] if self.redacted else []
        )
        lines += [f"Mixed in {self.mixed:,} general chats."] if self.mixed else []
        lines.append(f"Data {self.data}: {self.train:,} rows to train on, {self.heldout:,} held out.")
        if self.heldout_sources < MIN_SOURCES:
            lines.append(
                f"Warning: {self.heldout_sources} held-out sources, and the gate needs {MIN_SOURCES}. See --source-key."
            )
        return "\n".join(lines)


class Split:
    """Writes each new row on its source's side."""

    def __init__(self, train: TextIO, heldout: TextIO, share: float) -> None:
        self.files, self.share, self.counts = {False: train, True: heldout}, share, {False: 0, True: 0}
        self.seen: set[str] = set()
        self.is_held_out: dict[str, bool] = {}

    def keep(self, row: ChatRow, is_held_out: bool) -> None:
        self.is_held_out.setdefault(row.source_key, is_held_out)
        self._write(row, row.key, is_held_out)

    def add(self, row: ChatRow) -> bool:
        if (key := row.key) in self.seen:
            return False
        source = row.source_key
        self._write(row, key, self.is_held_out.setdefault(source, data.is_held_out(source, self.share)))
        return True

    def mix_in(self, row: ChatRow) -> bool:
        """Add a row to train on, unless its source is held out. The held-out rows then measure the task alone."""
        return not self.is_held_out.setdefault(row.source_key, False) and self.add(row)

    def _write(self, row: ChatRow, key: str, is_held_out: bool) -> None:
        self.seen.add(key)
        self.counts[is_held_out] += 1
        self.files[is_held_out].write(row.as_line())


def export_leg_corpus(files: Sequence[Path], out: Path, options: ExportOptions | None = None) -> ExportedCorpus:
    options, result, opened = options or ExportOptions(), ExportedCorpus(), list[Path]()
    files = inputs.listed(files)
    earlier = _earlier_inputs(out, options.grow)
    with (
        replacing(out / TRAIN) as train_draft,
        replacing(out / HELD_OUT) as heldout_draft,
        train_draft.open("w", encoding="utf-8", errors="replace") as train,
        heldout_draft.open("w", encoding="utf-8", errors="replace") as heldout,
        Elapsed("exporting"),
    ):
        split, redacted = Split(train, heldout, options.heldout_share), Counter[str]()
        classes = forms.ClassLabels(options.columns)
        for name in (TRAIN, HELD_OUT) if earlier else ():
            for row in data.read_rows(out / name):
                split.keep(row, name == HELD_OUT)
        for place, item in (entry for path in files for entry in inputs.read_items(path, opened, options.columns)):
            result.read += 1
            ignored: set[str] = set()
            try:
                rows = _rows(classes.remove_from(item, place, ignored), place, options, redacted, ignored)
            except Unusable as error:
                result.refuse(error, place)
                continue
            if isinstance(rows, str):
                result.skip(rows, place)
            elif added := sum(map(split.add, rows)):
                result.exported += added
                result.unlearnt_answers += sum("weight" in turn for turn in rows[0].messages)
                result.ignore(ignored)
            else:
                result.skip("duplicate", place)
        if not (result.exported or (earlier and "duplicate" in result.skipped)):
            raise BadInput(
                " ".join([f"No row to export, of {result.read:,} read.", *(f"{s}." for s in result.skips())])
            )
        result.mixed = _mix(Path(options.mix), split, opened, redacted) if options.mix else 0
        result.inputs = {str(path): file_hash(path) for path in opened}
    result.redacted, result.data = dict(+redacted), data.data_hash(out)
    result.train, result.heldout = split.counts[False], split.counts[True]
    result.heldout_sources = sum(split.is_held_out.values())
    _write_manifest(out, result, options, earlier)
    return result


def _mix(path: Path, split: Split, opened: list[Path], redacted: Counter[str]) -> int:
    usable = added = 0
    for place, item in (entry for file in inputs.listed([path]) for entry in inputs.read_items(file, opened)):
        with suppress(Unusable):
            if not isinstance(rows := _rows(item, place, ExportOptions(source_key=""), redacted, set()), str):
                usable, added = usable + 1, added + sum(map(split.mix_in, rows))
    if not usable:
        raise BadInput(f"--mix: {path} has no chats besides the corpus. Give `messages`, or `prompt` and `completion`.")
    return added


def parts(text: str, most_chars: int) -> Iterator[str]:
    """Split the text between paragraphs where possible, else between lines, sentences or words."""
    start = 0
    while len(text) - start > most_chars:
        cuts = (text.rfind(gap, start + most_chars // 2, start + most_chars) + 1 for gap in ("\n\n", "\n", ". ", " "))
        end = next(filter(None, cuts), start + most_chars)
        yield text[start:end].strip()
        start = end
    yield text[start:].strip()


def _rows(
    item: Any, place: str, options: ExportOptions, redacted: Counter[str], ignored: set[str]
) -> list[ChatRow] | str:
    """Return the item's rows, or the reason why it is skipped. A reason that needs explaining is raised as Unusable."""
    if not isinstance(item, dict):
        return "unknown_form"
    if options.columns and (missing := [column for column in options.columns if column not in item]):
        raise Unusable(f"it has no column {missing[0]!r}. {suggest(missing[0], item):.200}".rstrip("."), "no_column")
    if not options.columns and item.keys() & {inputs.PACK_TEXT, "source_concept"}:
        ignored.update(key for key, value in item.items() if key not in PACK_KEYS and has_value(value))
        return _pack_rows(item, options, redacted)
    row = data.read_chat_row(item, place, options.source_key.lower(), options.columns, ignored)
    turns = list(row.messages)
    while turns and not chat.is_answer(turns[-1]):
        turns.pop()
    if not turns:
        return "no_answer"
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        return "no_prompt"
    try:
        messages, tools = redact_nested(turns, redacted), redact_nested(row.tools, redacted)
    except RecursionError:
        raise BadInput(f"{place}: nested too deeply.") from None
    return [replace(row, messages=messages, tools=tools, source=redact(row.source, Counter()))]


def _pack_rows(pack: dict[str, Any], options: ExportOptions, redacted: Counter[str]) -> list[ChatRow] | str:
    text, concept = pack.get(inputs.PACK_TEXT), pack.get("source_concept")
    try:
        crs = float(str(pack.get("crs")).replace(",", "."))
    except ValueError:
        return "no_crs"
    if not options.min_crs <= crs <= 1:
        return "low_crs" if 0 <= crs < options.min_crs else "no_crs"
    if not (isinstance(text, str) and text.strip()):
        return "no_text"
    if concept is None or not str(concept).strip():
        return "no_source"
    source = redact(text_of(str(concept)).strip(), redacted)
    pieces, rows = list(filter(None, parts(redact(text, redacted).strip(), options.max_chars))), []
    for number, piece in enumerate(pieces, 1):
        prompt = f"Restate the pack {source}" + (f", part {number} of {len(pieces)}." if len(pieces) > 1 else ".")
        rows.append(
            ChatRow([{"role": "user", "content": prompt}, {"role": "assistant", "content": piece}], source, True)
        )
    return rows


def _earlier_inputs(out: Path, grow: bool) -> list[dict[str, str]]:
    manifest = read_json(out / MANIFEST, 64) if (out / MANIFEST).is_file() else {}
    if manifest.get("format") == FORMAT:
        if manifest.get("version") != 1:
            raise BadInput(f"{out / MANIFEST}: it is from a newer Seatrial. Upgrade.")
        return list(manifest["inputs"]) if grow else []
    if theirs := [path for path in (out, out / TRAIN, out / HELD_OUT, out / MANIFEST) if path.is_file()]:
        raise BadInput(f"--out: {theirs[0]} is not from an export, and would be lost. Choose another folder.")
    return []


def _write_manifest(out: Path, result: ExportedCorpus, options: ExportOptions, earlier: list[dict[str, str]]) -> None:
    read = [{"name": Path(path).name, "sha256": digest} for path, digest in result.inputs.items()]
    counts = {TRAIN: result.train, HELD_OUT: result.heldout}
    write_json(
        out / MANIFEST,
        {
            "format": FORMAT,
            "version": 1,
            "written": utc_now(),
            "options": asdict(options),
            "inputs": earlier + [entry for entry in read if entry not in earlier],
            "files": {name: {"rows": rows, "sha256": file_hash(out / name)} for name, rows in counts.items()},
        }
        | {key: getattr(result, key) for key in ("data", "read", "exported", "skipped", "redacted", "ignored_keys")},
    )
