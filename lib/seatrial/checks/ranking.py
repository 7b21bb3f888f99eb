"""Whether an embedder or a reranker finds the text that answers a question. Pure.

The questions come in groups that share their texts, so each text is right once and wrong three times. A lane that
scores by a text alone, as by its length, gets exactly a quarter right. So does one that scores by position.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.base.verdict import Finding, passes_if

QUERY = "How many people live in Berlin?"
RELATED = "Berlin has a population of about 3.7 million registered inhabitants."
UNRELATED = "Knead the dough for ten minutes, then leave it to rise under a cloth."
ANSWERS = {
    QUERY: RELATED,
    "How long should I knead bread dough?": UNRELATED,
    "Why does the moon cause tides?": "The gravity of the moon pulls on the oceans and raises two tides a day.",
    "What do giant pandas eat?": "Pandas feed almost entirely on the leaves, stems and shoots of bamboo.",
    "How do I fix a flat bicycle tyre?": "Take the wheel off the bicycle, patch the inner tube and pump it up.",
    "Who painted the Mona Lisa?": "The Mona Lisa is a portrait by the Italian artist Leonardo da Vinci.",
    "At what temperature does water boil?": "At sea level, water reaches its boiling point at 100 degrees Celsius.",
    "How many strings has a violin?": "A violin has four strings, which are tuned in fifths and played by bow.",
    "What are the symptoms of flu?": "The flu usually brings a fever, a dry cough, aching limbs and fatigue.",
    "How does a bishop move in chess?": "In chess, a bishop may travel any number of squares along a diagonal.",
    "Which mountain is the highest?": "At 8,849 metres, Everest rises higher than any other mountain on Earth.",
    "How do bees make honey?": "Bees gather nectar from flowers and thicken it into honey in the hive.",
    "What is a mortgage for?": "A mortgage is a loan from a bank that is used to buy a house or a flat.",
    "When did the Roman Empire fall?": "The western Roman Empire ended in 476, when its last ruler was deposed.",
    "How do I sort a list in Python?": "Python's sorted function returns the items of a list in rising order.",
    "How far is a marathon race?": "Runners in a marathon cover a distance of just over 42 kilometres.",
}
CHOICES = 4
LEAST_RIGHT = 13  # of 16. Guessing gets that many once in 260,000 tries


@dataclass(frozen=True)
class RankingQuestion:
    query: str
    texts: list[str]
    right: int  # the position of the text that answers it


def ranking_questions(rng: random.Random) -> list[RankingQuestion]:
    """Deal the questions into groups. In each, the right text takes every position once."""
    queries, questions = rng.sample(list(ANSWERS), len(ANSWERS)), []
    for start in range(0, len(queries), CHOICES):
        group = queries[start : start + CHOICES]
        for query, position in zip(group, rng.sample(range(CHOICES), CHOICES), strict=True):
            texts = rng.sample([ANSWERS[other] for other in group if other != query], CHOICES - 1)
            texts.insert(position, ANSWERS[query])
            questions.append(RankingQuestion(query, texts, position))
    return rng.sample(questions, len(questions))


def judge_ranking(questions: Sequence[RankingQuestion], scores: Sequence[Sequence[float]], **figures: int) -> Finding:
    """Judge a score for each text of each question. A tie is a miss."""
    if not all(math.isfinite(score) for row in scores for score in row):
        return Finding("fail", "a score is not a number, or an embedding is all zeros", figures)
    missed = [
        question.query
        for question, row in zip(questions, scores, strict=True)
        if sum(score >= row[question.right] for score in row) > 1
    ]
    right = len(questions) - len(missed)
    detail = f"it ranks the right text first of {CHOICES} for {right} of {len(questions)} questions"
    detail += "" if right >= LEAST_RIGHT else f", and needs {LEAST_RIGHT}. Is the model made for this task?"
    related = math.fsum(row[question.right] / len(scores) for question, row in zip(questions, scores, strict=True))
    overall = math.fsum(score / len(scores) for row in scores for score in row)
    means = {"related": related, "unrelated": (overall - related) / (CHOICES - 1)}
    return Finding(passes_if(right >= LEAST_RIGHT), detail, {"right": right, "missed": missed, **means, **figures})


def cosine(a: Sequence[float], b: Sequence[float]) -> float:
    lengths = math.hypot(*a), math.hypot(*b)
    if not all(0 < length < math.inf for length in lengths):
        return math.nan
    return sum((x / lengths[0]) * (y / lengths[1]) for x, y in zip(a, b, strict=True))
