"""Changing the box safely: the box session, and the plan, fetch, steps and restore of a rollout."""
