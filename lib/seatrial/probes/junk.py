"""Text that no working lane writes: loops, leaked template tokens and invented turns. Pure."""

import re

MAX_JUDGED_CHARS = 32_768  # twice the longest answer that a check asks for
LOOP = re.compile(r"(.{5,200}?)\1{9,}")  # so a single character counts from 50 on
RULE = re.compile(r"[-=_*#~|:+─━═0, ]{1,400}")  # a table's rule, an underline or a round number repeats by design
TEMPLATE_TOKEN = re.compile(
    r"<[|\uff5c](?!(?:begin|end)_of_box)[^\s<>]{1,40}>|<\w+\|>|</s>|\[/?INST\]|<</?SYS>>"
    r"|<(?:(?:start|end)_of_turn|[be]os|seed:[be]os|pad|unk|unused\d+|extra_id_\d+|SPECIAL_\d+)>"
)
NEW_TURN = re.compile(r"(?im)(?:^|(?<=[.!?])) *(?:#+ *)?((?:user|human|assistant)(?::|$)|(?<=# )instruction:)")
MAX_WORD_CHARS = 20


def junk_in(answer: str, asked: str = "") -> str | None:
    """Say what is wrong with an answer that the model ended by itself. Whatever `asked` has too is allowed."""
    answer = answer[:MAX_JUDGED_CHARS]
    for token in TEMPLATE_TOKEN.findall(answer):
        if token not in asked:
            return f"it leaks the template token {token}"
    for role in NEW_TURN.findall(answer):
        if role.lower().rstrip(":") not in asked.lower():
            return f"it invents a turn ({role!r})"
    for loop in LOOP.finditer(" ".join(answer.split())):
        if not RULE.fullmatch(loop[0]) and loop[1] * 2 not in " ".join(asked.split()):
            return f"it repeats {loop[1]!r:.40} {len(loop[0]) // len(loop[1])} times"
    return None


def is_garbled(text: str) -> bool:
    """Tell whether a reply of forced length says nothing at all. Once it has said something, it may ramble or loop."""
    text = text.strip()
    periods = range(1, min(MAX_WORD_CHARS, len(text) // 8) + 1)
    return not any(map(str.isalnum, text)) or any(text[period:] == text[:-period] for period in periods)
