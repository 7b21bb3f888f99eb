"""Tuning a lane: the space of settings, the search through it, its trials on the box, and the A/B that decides."""
