"""The kernel loop: its `settings`, its `repository`, and the `runs` that it keeps there."""
