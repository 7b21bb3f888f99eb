"""This machine: its state and journal, what runs on it, booting, preflight, sensors and the memory budget."""
