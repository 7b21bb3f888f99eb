"""Untimed HTTP calls to a server: its models, chat messages, metrics and log-probabilities."""
