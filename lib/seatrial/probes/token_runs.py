"""Joining a stream's events that differ only in their text, so that a long reply is parsed as a few events. Pure."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise

# One whole event whose delta is only a text. The groups are all that comes before that text, and after it.
PLAIN_EVENT = re.compile(
    rb'\n(data:[^\n]{0,400}?"delta": ?\{"(?:content|reasoning|reasoning_content)": ?")(?:[^"\\\n]|\\.)*'
    rb'("\}[^\n]{0,400}\r?\n\r?\n)'
)
QUOTE = ord('"')
LEAST_BYTES = 2000  # of a body that is worth it


@dataclass(frozen=True)
class JoinedStream:
    body: bytes
    cuts: list[int]  # the offsets in `body` at which one event's end and the next one's start were taken out
    cut_bytes: int = 0

    @classmethod
    def of(cls, body: bytes) -> "JoinedStream":
        """Join the events that are like the one in the middle. The first stays apart: its time is the first token's."""
        found = PLAIN_EVENT.search(body, len(body) // 2, len(body) // 2 + LEAST_BYTES)
        if len(body) < LEAST_BYTES or not found or found[0].count(b'"delta"') > 1:
            return cls(body, [])
        between = found[2] + found[1]
        pieces = body.split(between)
        is_text = [bool(piece) and QUOTE not in piece for piece in pieces]  # any other is more than one event's text
        if True in is_text:
            is_text[is_text.index(True)] = False
        joins = [first and second for first, second in pairwise(is_text)]
        kept = [piece if is_joined else piece + between for piece, is_joined in zip(pieces, joins, strict=False)]
        return cls(b"".join([*kept, pieces[-1]]), list(compress(accumulate(map(len, kept)), joins)), len(between))

    def original(self, offset: int) -> int:
        return offset + self.cut_bytes * bisect_right(self.cuts, offset)
