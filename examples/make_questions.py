"""Write questions.jsonl and requests.jsonl beside this file, from templates. Each answer follows from its template."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

THINGS = ["lamp", "kettle", "jacket", "printer", "bicycle", "blender", "camera", "tent", "sofa", "watch"]
MESSAGES = {
    "billing": ["I was charged twice for the {}.", "The invoice for my {} shows the wrong price."],
    "delivery": ["My {} has still not arrived.", "When will the courier bring my {}?"],
    "repair": ["My {} is broken and needs fixing.", "The {} stopped working. Can you mend it?"],
    "praise": ["I love my new {}, thank you!", "The {} is wonderful. Well done."],
}
SORTING = [
    ("system", "Sort each message into billing, delivery, repair or praise. Answer with one word."),
    *(("user", "The parcel is late."), ("assistant", "delivery")),
    *(("user", "Great service!"), ("assistant", "praise")),
    *(("user", "You took too much money."), ("assistant", "billing")),
    *(("user", "The handle snapped off."), ("assistant", "repair")),
]
SHIPS = ["Kestrel", "Albatross", "Seal", "Raven", "Heron", "Otter", "Puffin", "Marlin"]
PORTS = ["Oban", "Hull", "Dover", "Cork", "Bergen", "Lisbon", "Naples", "Boston"]
SYSTEM = "You answer the customers of a small shop. Be brief and polite, and never promise a date. " * 3
EACH = 80


def questions(rng: random.Random) -> Iterator[dict[str, object]]:
    for label, templates in MESSAGES.items():
        for template, thing in itertools.product(templates, THINGS):
            turns = [*SORTING, ("user", template.format(thing))]
            yield {"messages": [{"role": role, "content": text} for role, text in turns], "expect": label}
    for a, b in rng.sample(list(itertools.product(range(2, 50), repeat=2)), EACH):
        yield {"prompt": f"What is {a} + {b}? Answer with the number.", "expect": a + b, "match": "number"}
    for _ in range(EACH):
        voyages = list(zip(rng.sample(SHIPS, 3), rng.sample(PORTS, 3), strict=True))
        log, (ship, port) = " ".join(f"The {name} sailed to {to}." for name, to in voyages), rng.choice(voyages)
        yield {"prompt": f"{log} Where did the {ship} sail to?", "expect": port}


def requests(rng: random.Random) -> Iterator[dict[str, object]]:
    texts = [template.format(thing) for group in MESSAGES.values() for template in group for thing in THINGS]
    for text in rng.sample(texts, 16):
        turns = [{"role": "system", "content": SYSTEM.strip()}, {"role": "user", "content": text}]
        yield {"messages": turns, "max_tokens": 16, "temperature": 0}


if __name__ == "__main__":
    chance = random.Random(0)
    for name, rows in (("questions", questions(chance)), ("requests", requests(chance))):
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
