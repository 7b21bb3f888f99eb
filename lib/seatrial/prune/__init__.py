"""Freeing the disk of what only old releases need."""
