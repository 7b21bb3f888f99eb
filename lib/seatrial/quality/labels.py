"""Which of several labels a reply chooses. Pure. A label is its words in lower case, with a space between them."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from seatrial.quality.words import DENIAL, WORD, folded, words_of

LISTED_WORDS = 4  # the most in one item of a prompt's list
QUOTED_WORDS = 4  # this many in a row from the question are a quotation
BETWEEN_ITEMS = re.compile(r",? \b(?:or|and)\b |[,;/|\n]")
AROUND_A_LIST = re.compile(r"[.:?!=()\[\]](?=\s|$)|[(\[]|\n\n")
BULLET = re.compile(r"(?m)^\s*(?:[-*\u2022]|\(?\w[.)])\s+")
LETTERED_OPTION = re.compile(r"(?:^|[\s(])([a-j])[.):](?=\s)")
LETTER_AS_A_WORD = re.compile(  # an article, or part of "I'd"
    r"(?<!option )(?<!answer )(?<!choice )\b(?:a|i)(?= (?!(?:is|was|and|or|because)\b)\w|['\u2019]\w)"
    r"|(?<=\w['\u2019])\w\b"
)
NO_BEFORE_A_NOUN = re.compile(r"\bno(?= (?!(?:it|he|she|they|that|this|there|because|or|and)\b)\w)")  # "no idea"
YES_AND_NO = {"yes", "no"}
ENUMERATES = re.compile(r"[\s,;/|*'\"`.)\d-]*(?:\b(?:or|and|nor)\b)?[\s/*'\"`]*")
DENIES = re.compile(rf"(?:{DENIAL}|\b(?:nor|than|instead of) )(?:(?:the|an?) )?[*'\"`]*\Z")
INTRODUCES = re.compile(r"(?:\b(?:is|about|as)|:)[\s*'\"`]*\Z")
ANNOUNCES = re.compile(
    r"\b(?:answer|label|category|intent|class|topic|sentiment|choice|option)(?: is| would be|\W{0,2}:)[\s:*'\"`(]*\Z"
)
ENDS_A_PHRASE = re.compile(r"[*'\"`]*(?:[.,:;!)\n]| [-(\u2013\u2014]|\Z)")


@dataclass(frozen=True)
class Mention:
    label: str
    start: int
    end: int
    is_quoted: bool

    def follows(self, words: re.Pattern[str], text: str) -> bool:
        return bool(words.search(text, max(self.start - 40, 0), self.start))

    def opens(self, text: str) -> bool:
        """Tell whether a line starts with the label, by itself."""
        before = text[max(self.start - 40, 0) : self.start].rpartition("\n")[2]
        return not any(map(str.isalnum, before)) and bool(ENDS_A_PHRASE.match(text, self.end))


def label_of(text: str) -> str:
    return " ".join(words_of(text.replace("_", " ")))


def has_label(text: str, label: str) -> bool:
    """Tell whether a text, as `label_of` gives it, has the label."""
    return f" {label} " in f" {text} "


def listed_beside(label: str, prompt: str) -> set[str]:
    """Return the other options of the prompt's list that has this label, such as `a, b or c`."""
    text = folded(prompt)
    if label in (letters := set(LETTERED_OPTION.findall(text))):
        return letters - {label}
    options = set()
    for stretch in AROUND_A_LIST.split(BULLET.sub("", text)):
        items = [item for item in map(label_of, BETWEEN_ITEMS.split(stretch)) if item]
        items = [item if item == label else re.sub(r"^(?:the|an?) ", "", item) for item in items]
        if len(items) > 1 and (items[0].endswith(f" {label}") or items[-1].startswith(f"{label} ") or label in items):
            # The words before the list run on into its first item, as in "is it red or blue".
            is_question = items[0].startswith(("which ", "what ", "who ")) and "," in stretch
            options |= set() if is_question else {" ".join(items[0].split()[-len(label.split()) :])}
            options |= {item for item in items[1:] if len(item.split()) <= LISTED_WORDS}
    return {option for option in options if not option.startswith(f"{label} ") or has_label(label, option)} - {label}


def chosen_label(answer: str, labels: Collection[str], listing: str = "") -> str | None:
    """Return the one label that the answer chooses. None if it names none, or several and singles out none.

    `listing` is the question, if that lists the labels. Then one that is only quoted from it is no choice.
    """
    text = folded(answer).replace("_", " ")
    are_letters = all(len(label) == 1 for label in labels)
    if are_letters:
        text = LETTER_AS_A_WORD.sub(" ", text)
    if "no" in labels and not any(label.startswith("no ") for label in labels):
        text = NO_BEFORE_A_NOUN.sub(" ", text)
    mentions = _mentions(text, labels, label_of(listing))
    enumerated = {
        mention
        for pair in pairwise(mentions)
        if pair[0].label != pair[1].label and ENUMERATES.fullmatch(text, pair[0].end, pair[1].start)
        for mention in pair
    }
    mentions = [mention for mention in mentions if mention not in enumerated and not mention.follows(DENIES, text)]
    announces = INTRODUCES if are_letters else ANNOUNCES
    singled_out = [mention for mention in mentions if mention.follows(announces, text) or mention.opens(text)]
    own_words = [mention for mention in mentions if not mention.is_quoted]
    as_in_an_example = [mention for mention in mentions if mention.follows(INTRODUCES, text)]
    chosen = {mention.label for mention in singled_out or own_words or as_in_an_example}
    return chosen.pop() if len(chosen) == 1 else None


def _mentions(text: str, labels: Collection[str], asked: str) -> list[Mention]:
    """Find each label in the text. Where two start at one word, it is the longer."""
    tokens = list(WORD.finditer(text))
    words, sizes = [token[0] for token in tokens], sorted({len(label.split()) for label in labels}, reverse=True)
    found, at = [], 0
    while at < len(words):
        size = next((size for size in sizes if " ".join(words[at : at + size]) in labels), 0)
        if size := min(size, len(words) - at):
            length = max(QUOTED_WORDS, size + 2)
            runs = (words[start : start + length] for start in range(max(at + size - length, 0), at + 1))
            is_quoted = any(len(run) == length and has_label(asked, " ".join(run)) for run in runs)
            label = " ".join(words[at : at + size])
            found.append(Mention(label, tokens[at].start(), tokens[at + size - 1].end(), is_quoted))
        at += size or 1
    return found
