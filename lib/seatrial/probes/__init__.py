"""Timed requests and what is measured with them: needles, load, agent sessions and accuracy."""
