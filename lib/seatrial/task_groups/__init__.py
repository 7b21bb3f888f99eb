"""The tasks beside those of tasks.py, one module for each group: `research.*`, `fleet.*`, `keys.*` and the probes."""
