"""What a needle prompt hides, what it asks, and what counts as recall. The variants follow RULER's."""

import random
import re
from dataclasses import dataclass

VARIANTS = ("single", "multi-key", "multi-value")
PLACES = ("tower", "cellar", "garden", "library", "stable", "museum", "bakery", "school")
NEEDLES = 4  # in the two variants with several


@dataclass(frozen=True)
class Needles:
    lines: dict[str, float]  # each with its depth, from 0 at the start to 1 at the end
    question: str
    codes: list[str]  # to recall
    decoys: list[str]

    def frame(self, sentences: list[str]) -> str:
        parts = list(sentences)
        for line, depth in sorted(self.lines.items(), key=lambda needle: -needle[1]):
            parts.insert(round(depth * len(sentences)), f"\n\n{line}\n\n")
        return "".join([*parts, f"\n\n{self.question}"])

    def recalled(self, answer: str) -> bool:
        """Tell whether all the codes come before any decoy. A forced reply runs on, so what follows does not count."""
        digits = re.sub(r"(?<=\d),(?=\d{3}\b)", "", answer)
        stated = re.findall(rf"(?<!\d)(?:{'|'.join([*self.codes, *self.decoys])})", digits)
        return set(list(dict.fromkeys(stated))[: len(self.codes)]) == set(self.codes)


def hide(variant: str, depth: float, rng: random.Random) -> Needles:
    """Make the needles. The first lies at `depth`, and any others are spread evenly over the rest of the text."""
    codes = [str(code) for code in rng.sample(range(10_000, 100_000), NEEDLES)]
    depths = [depth, *((depth + index / NEEDLES) % 1 for index in range(1, NEEDLES))]
    if variant == "single":
        question = "What is the secret code? Give only the number."
        return Needles({f"The secret code is {codes[0]}.": depth}, question, codes[:1], [])
    places = rng.sample(PLACES, NEEDLES)
    if variant == "multi-key":
        lines = [f"The secret code for the {place} is {code}." for place, code in zip(places, codes, strict=True)]
        question = f"What is the secret code for the {places[0]}? Give only the number."
        return Needles(dict(zip(lines, depths, strict=True)), question, codes[:1], codes[1:])
    lines = [f"One secret code for the {places[0]} is {code}." for code in codes]
    question = f"What are all {NEEDLES} secret codes for the {places[0]}? Give only the numbers."
    return Needles(dict(zip(lines, depths, strict=True)), question, codes, [])
