"""A folder of training data: its rows, what makes two rows the same, and which side a source is on."""

import hashlib
import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.adapt import forms
from seatrial.base import rows
from seatrial.base.errors import BadInput
from seatrial.base.files import content_hash, file_hash
from seatrial.models import chat
from seatrial.models.chat_turns import Fields, Message, Unusable, read_tools, text_of

TRAIN, HELD_OUT, MANIFEST = "train.jsonl", "heldout.jsonl", "manifest.json"
GREETING_CHARS = 20
REJECTED = "rejected_answer"


@dataclass(frozen=True)
class ChatRow:
    messages: list[Message]
    source: str = ""
    is_pack: bool = False
    place: str = ""
    tools: list[Any] | None = None

    @property
    def key(self) -> str:
        """The hash of its text, ignoring case and spacing. For a pack, only the answer counts."""
        turns = self.messages[-1:] if self.is_pack else self.messages
        return _digest(" ".join(f"{turn['role']} {turn['content']} {turn.get('tool_calls', '')}" for turn in turns))

    @property
    def source_key(self) -> str:
        """The hash of its source, or else of its first prompt (of all its prompts, if the first is only a greeting)."""
        prompts = [turn["content"] for turn in self.messages if turn["role"] == "user"]
        return _digest(
            self.source or " ".join(prompts[:1] if prompts and len(prompts[0]) > GREETING_CHARS else prompts)
        )

    def as_line(self) -> str:
        row = {"source": self.source, "pack": self.is_pack, "messages": self.messages, "tools": self.tools}
        return json.dumps({key: value for key, value in row.items() if value}, ensure_ascii=False, default=str) + "\n"


def is_held_out(source_key: str, share: float) -> bool:
    return int(source_key, 16) < share * 2**64


def chat_row(item: Any, place: str, source_key: str = "source") -> ChatRow | None:
    """Read one conversation. Return None if the item is not one to learn from."""
    with suppress(Unusable):
        return read_chat_row(item, place, source_key)
    return None


def read_chat_row(
    item: Any,
    place: str,
    source_key: str = "source",
    columns: tuple[str, str] | None = None,
    ignored: set[str] | None = None,
) -> ChatRow:
    """Read one conversation, or raise Unusable. The keys that it has no use for are added to `ignored`."""
    fields = Fields(item if isinstance(item, dict) else {}, set() if ignored is None else ignored)
    keys, source = list(fields.left), fields.left.get(source_key)
    try:
        if (messages := chat.take_messages(fields, columns)) is None:
            raise forms.unknown_form(keys)
        fields.require_text_only()
        tools, source = read_tools(fields.take("tools", "functions")), text_of(None if source is None else str(source))
    except Unusable:
        raise
    except ValueError as error:
        raise BadInput(f"{place}: {error}.") from None
    fields.take(source_key)
    if fields.take_is_rejected():
        raise Unusable("its answer is marked as not to be learnt", REJECTED)
    if not any(map(chat.is_answer, messages)) and (refused := forms.refused_form(keys)):
        raise refused
    is_pack = fields.take("pack") is True
    fields.close()
    return ChatRow(messages, source, is_pack, place, tools or None)


def read_rows(path: Path) -> Iterator[ChatRow]:
    for place, item in rows.json_rows(path):
        try:
            yield read_chat_row(item, place)
        except Unusable as error:
            problem = "no `messages`" if error.reason == "unknown_form" else error
            raise BadInput(f"{place}: {problem}. export_leg_corpus writes this file.") from None


def data_hash(folder: Path) -> str:
    if not any((folder / name).is_file() for name in (TRAIN, HELD_OUT)):
        raise BadInput(f"--data: {folder} is not a folder with {TRAIN} and {HELD_OUT}. export_leg_corpus writes one.")
    return content_hash([file_hash(path) if path.is_file() else None for path in (folder / TRAIN, folder / HELD_OUT)])


def _digest(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).casefold().encode(errors="replace").split()
    return hashlib.sha256(b" ".join(words)).hexdigest()[:16]
