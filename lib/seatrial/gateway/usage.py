"""The token counts that a reply reports. Engines put them at its start or its end, so only those are kept."""

import re

EDGE_BYTES = 2048
LAST_PIECES = 4
# A quote in the model's own text is escaped, so that text cannot match.
COUNT = re.compile(rb'"(\w+_tokens|prompt_n|cache_n|predicted_n)":\s*(\d{1,12})\s*[,}]')
# The names of each API: OpenAI's, Anthropic's and the Responses API's, and llama.cpp's own timings. They are summed.
NAMES = {
    "prompt": (
        [b"prompt_tokens"],
        [b"input_tokens", b"cache_read_input_tokens", b"cache_creation_input_tokens"],
        [b"prompt_n", b"cache_n"],
    ),
    "completion": ([b"completion_tokens"], [b"output_tokens"], [b"predicted_n"]),
}


def reported_tokens(start: bytes, end: bytes) -> dict[str, int]:
    """Return the prompt's and the completion's tokens, where the reply gave them."""
    counts, found = dict(COUNT.findall(start) + COUNT.findall(end)), {}
    for kind, apis in NAMES.items():
        if names := next((names for names in apis if names[0] in counts), None):
            found[kind] = sum(int(counts.get(name, 0)) for name in names)
    return found
