"""The record and transcript of each run: their types, writing, reading back and what they validate."""
