"""Answers to a user's own questions: asking them, scoring each reply, and comparing two lanes."""
