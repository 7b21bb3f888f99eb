"""Recognizing a conversation from one turn to the next, by hashes of how its requests start. No text is kept."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .body import RequestBody

READ_BYTES = 2**20  # of a body. Conversations that are the same for half of that count as one
MAX_MESSAGES = 2000
LEAST_CHARS = 256  # a shorter request is computed sooner than it would wait for its replica
BLOCK_CHARS = 256  # of a prompt that is plain text
# A quote in a text is escaped, so no text can match.
STARTS = [re.compile(rf'"{key}"\s*:\s*(?=[\["])') for key in ("messages", "input", "prompt")]
SEPARATOR = re.compile(r"\s*[\[,]\s*")
TEXT = re.compile(r'"((?:[^"\\]+|\\.)*)')


@dataclass(frozen=True)
class Conversation:
    """A hash for each point at which an earlier request may have ended. The first is of the whole request."""

    prefixes: tuple[int, ...] = ()


NO_CONVERSATION = Conversation()


def read_conversation(body: RequestBody) -> Conversation:
    """Hash the request up to the end of each message."""
    head = body.start(READ_BYTES).decode("latin-1")
    if (start := next(filter(None, (pattern.search(head) for pattern in STARTS)), None)) is None:
        return NO_CONVERSATION
    text = head[start.end() :][: READ_BYTES // 2]
    pieces, chain = _blocks(text) if text.startswith('"') else [*_messages(text)], [0]
    if sum(len(content) for _, content in pieces) < LEAST_CHARS:
        return NO_CONVERSATION
    for piece in pieces:
        chain.append(hash((chain[-1], piece)))
    return Conversation(tuple(reversed(chain[1:])))


def _blocks(text: str) -> list[tuple[str, str]]:
    """Leave out the last block, which the next request makes longer."""
    prompt = found[1] if (found := TEXT.match(text)) else ""
    return [("", prompt[end - BLOCK_CHARS : end]) for end in range(BLOCK_CHARS, len(prompt) + 1, BLOCK_CHARS)]


def _messages(text: str) -> Iterator[tuple[str, str]]:
    """Yield each message's role and content, and last whatever is cut off or is not valid."""
    at, decoder = 0, json.JSONDecoder()
    with suppress(ValueError, RecursionError):
        for _ in range(MAX_MESSAGES):
            if (separator := SEPARATOR.match(text, at)) is None:
                return
            message, at = decoder.raw_decode(text, separator.end())
            if not isinstance(message, dict):  # token ids, or a batch of prompts
                break
            yield str(message.get("role")), _content(message.get("content", message))
        else:
            return
    yield "", text[at:]


def _content(content: Any) -> str:
    """Clients move their cache markers from turn to turn, and write a text bare or as a part."""
    parts = content if isinstance(content, list) else [content]
    return "".join(
        str(part.get("text") or part | {"cache_control": None}) if isinstance(part, dict) else str(part)
        for part in parts
    )
