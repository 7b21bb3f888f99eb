"""Varied prose to fill prompts with, whose size in tokens does not depend on chance.

Sentences are dealt like cards: each deck holds the same phrases, shuffled into other sentences. Tokenizers split
at spaces, so every deck has as many tokens as any other. Measuring one deck therefore sizes a prompt of any length,
and each new prompt of that size is fresh. The prose has no digits, and never speaks of a code.
"""

import random

DECK = 30  # sentences

_WHEN = """At dawn|By noon|That evening|In early spring|After the storm|Before supper|On market day|Late in autumn|
During the thaw|Every winter|Long ago|Some weeks later|As the fog lifted|When the rain stopped|Soon afterwards|
In the dry season|Toward dusk|The next morning|Over the summer|While the town slept|At low tide|Before the frost|
After the harvest|On a calm night|Now and then|Without warning|As usual|In the end|Once again|For a while"""
_WHO = """the old ferryman|a young baker|the village doctor|her quiet neighbour|a travelling painter|the miller|
the harbour pilot|a tired shepherd|the school teacher|his elder sister|a cheerful cook|the night porter|a carpenter|
the lighthouse keeper|a patient gardener|the new apprentice|a wool merchant|the mayor|a careful tailor|the blacksmith|
a curious child|the innkeeper|a retired sailor|the beekeeper|an anxious clerk|the postman|a visiting cousin|a potter"""
_DID = """mended|painted|carried|borrowed|sold|polished|measured|admired|sketched|inspected|cleaned|weighed|dropped|
wrapped|bought|moved|noticed|returned|forgot|repaired|lifted|described|traded|fetched|covered|stacked|rinsed|delivered"""
_WHAT = """a wooden crate|the copper kettle|a coil of rope|the garden bench|a basket of pears|the broken oar|a lantern|
an iron wheel|the blue canoe|a sack of barley|the kitchen table|a woollen blanket|the heavy anchor|a clay jug|a ladder|
the fishing net|a leather saddle|the brass bell|a bundle of reeds|the old piano|a barrel of cider|the canvas sail|
a straw hat|the oak chest|a tray of seedlings|the weather vane|a pair of boots|the rusty plough|a marble basin"""
_WHERE = """beside the river|near the orchard|behind the chapel|under the bridge|on the quay|in the courtyard|
at the crossroads|along the canal|outside the barn|by the mill pond|across the square|on the hillside|in the meadow|
below the cliffs|inside the workshop|past the vineyard|at the station|among the pines|on the terrace|near the dunes"""
_THEN = """.|.|.|.| and went home.|, humming softly.| while gulls circled.|, though nobody asked.| and sat down.|
, then made some tea.| as the wind rose.|, which took all afternoon.| and waved to a friend.|, hoping for sun.|
 before the shops closed.|, with great care.| and talked about the weather.|, a little out of breath."""

_COLUMNS = [(part.replace("\n", "").split("|") * 2)[:DECK] for part in (_WHEN, _WHO, _DID, _WHAT, _WHERE, _THEN)]
_TOPICS = ["work", "water", "trade", "food", "weather", "travel", "music", "tools", "boats", "land", "trees", "town"]
_COMMON_WORDS = """the of and to in is it that was for on are as with his they at be this from have or by one had not
but what all were when we there can an your which their said if do will each about how up out them then she many some
so these would other into has more her two like him see time could no make than first been its who now people my made
over did down only way find use may water long little very after called just where most know"""
_COMMON = [f" {word}" for word in _COMMON_WORDS.split()]


def topics(rng: random.Random) -> str:
    """Return an opening that differs from its first words on, so that no two prompts share a prefix worth caching."""
    return f"Notes on {', '.join(rng.sample(_TOPICS, len(_TOPICS)))}."


def sentences(count: int, rng: random.Random) -> list[str]:
    """Make sentences, each starting with a space: a word may split into other tokens without one."""
    dealt: list[str] = []
    for start in range(0, count, DECK):
        size = min(DECK, count - start)
        dealt += map(" {}, {} {} {} {}{}".format, *(rng.sample(column[:size], size) for column in _COLUMNS))
    return dealt


def padding(words: int) -> str:
    """Return words that are one token each in any vocabulary, to make up a size exactly."""
    return "".join((" and", " so", " it", " went", " on")[index % 5] for index in range(words))


def common_words(count: int, rng: random.Random) -> str:
    """Return random words that are one token each. With the same seed, fewer words are the start of more."""
    return "".join(rng.choices(_COMMON, k=count))
