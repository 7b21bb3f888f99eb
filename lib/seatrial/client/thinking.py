"""Thinking that a lane leaves in its answer when it has no reasoning parser, as each model family marks it."""

import re

# The families that vLLM 0.32 has reasoning parsers for: what opens the thinking, and what comes before the answer.
MARKERS = {
    "DeepSeek, Qwen, GLM, Nemotron, Seed-OSS, MiniMax, Hunyuan, K2 Horizon and most others": (
        r"<(?:\w+[:|])?think(?:ing|[_:][\w.-]+)?>",
        r"</(?:\w+[:|])?think(?:ing|[_:][\w.-]+)?>",
    ),
    "Mistral": (r"\[THINK\]", r"\[/THINK\]"),
    "gpt-oss": (r"<\|channel\|>(?:analysis|commentary)", r"<\|channel\|>final.{0,40}?<\|message\|>"),
    "gpt-oss, with its special tokens skipped": (r"\Aanalysis(?=[A-Z])", r"assistantfinal"),
    "Gemma 4": (r"<\|channel>|\Athought\n", r"<channel\|>"),
    "Cohere": (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    "Granite 3": (r"Here(?: is|'s) my thought process:", r"Here(?: is|'s) my response:"),
    "Kimi": (r"◁think▷|<\|open\|> ?think ?<\|sep\|>", r"◁/think▷|<\|close\|> ?think ?<\|sep\|>"),
    "PLaMo": (r"<\|plamo:begin_think:plamo\|>", r"<\|plamo:end_think:plamo\|>"),
    "Muse Glimmer": (r"to=self<\|message\|>", r"to=user<\|message\|>"),
    "Inkling": (r"(?:<\|message_model\|>)?<\|content_thinking\|>", r"<\|content_text\|>"),
}
OPENS, CLOSES = (re.compile("|".join(patterns)) for patterns in zip(*MARKERS.values(), strict=True))
# What some of those families put around the answer itself.
ANSWER_START = re.compile(r"\A(?:<answer>|<response>|<\|START_(?:RESPONSE|TEXT)\|>|<\|open\|> ?response ?<\|sep\|>)")
ANSWER_END = re.compile(
    r"(?:</answer>|</response>|<\|(?:END_RESPONSE|END_TEXT|return|end_message|eot)\|>"
    r"|(?:<\|close\|> ?(?:response|message) ?<\|sep\|>){1,2})\Z"
)


def has_thinking(text: str) -> bool:
    return bool(OPENS.search(text) or CLOSES.search(text))


def without_thinking(text: str) -> str:
    """Return the answer alone, since a guess in the thinking might match. A template may have opened the thinking."""
    answer = OPENS.split(CLOSES.split(text)[-1], maxsplit=1)[0].strip()
    return ANSWER_END.sub("", ANSWER_START.sub("", answer)).strip()
