"""The tasks that have a prefix, one module for each: `research.*` and `fleet.*`."""
