"""Waves of trials: expanding, running, storing and judging them."""
