"""Text that no working lane writes: loops, leaked template tokens and invented turns. Pure."""

import re
import zlib

from seatrial.base.errors import quoted

MAX_JUDGED_CHARS = 32_768  # twice the longest answer that a check asks for
LOOP = re.compile(r"(.{5,200}?)\1{9,}")  # so a single character counts from 50 on
# An underline, a round number and a table's rule repeat by design.
RULE = re.compile(r"[-=_*#~─━═]{1,200}|[0,]{1,200}|[-:─━═ ]*[|+][-:─━═|+ ]*")
MIN_COMPRESSED_SHARE, MIN_COMPRESSED_BYTES = 0.04, 3000  # only a loop shrinks that much
TEMPLATE_TOKEN = re.compile(
    r"<[|\uff5c](?!(?:begin|end)_of_box)[^\s<>]{1,40}>|<\w+\|>|</?s>|\[(?:/?INST|TOOL_CALLS|gMASK)\]|<</?SYS>>"
    r"|<(?:(?:start|end)_of_turn|[be]os|seed:[be]os|pad|unk|unused\d+|extra_id_\d+|SPECIAL_\d+)>"
)
NEW_TURN = re.compile(
    r"(?im)(?:^|(?<=[.!?])) *(?:#+ *|\*\*)?"
    r"((?:user|human|assistant)(?:\*{0,2}:|$)|(?<=# )instruction:|(?<=.{4}|[\s\S]{3}\n)q:(?=[^\n]{1,200}\sa:))"
)
# What an engine writes once its numbers have turned to NaN: one token over and over, most often `!`.
STUCK_END = re.compile(r"([!?/\\@$%&^\ufffd])(?:\s*\1){11}\s*\Z|([^\W\d_])\2{31}\s*\Z")


def junk_in(answer: str, asked: str = "") -> str | None:
    """Say what is wrong with an answer that the model ended by itself. Whatever `asked` has too is allowed."""
    answer = answer[:MAX_JUDGED_CHARS]
    for token in TEMPLATE_TOKEN.findall(answer):
        if token not in asked:
            return f"it leaks the template token {token}"
    for role in NEW_TURN.findall(answer):
        if f"{role.lower().rstrip(':*')}:" not in asked.lower():
            return f"it invents a turn ({role!r})"
    for loop in LOOP.finditer(" ".join(answer.split())):
        if not RULE.fullmatch(loop[0]) and loop[1] * 2 not in " ".join(asked.split()):
            return f"it repeats {quoted(loop[1], 40)} {len(loop[0]) // len(loop[1])} times"
    data = answer.encode(errors="replace")
    if len(data) > MIN_COMPRESSED_BYTES and len(zlib.compress(data)) < MIN_COMPRESSED_SHARE * len(data):
        return "it repeats a long passage"
    return "it is not valid text" if "\ufffd" * 4 in answer else None


def is_garbled(text: str, *, is_forced: bool = True) -> bool:
    """Tell whether a reply ends stuck on one character, or has no words though its length was forced. It may loop."""
    return (is_forced and not any(map(str.isalnum, text))) or bool(STUCK_END.search(text[-200:]))
