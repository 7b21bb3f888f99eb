"""Target files, and trials that are a line of Python."""

from pathlib import Path

import tomlkit


def write_target(**tables):
    Path("mission.target.toml").write_text(tomlkit.dumps({"schema": 1, **tables}))


def queue(code, *words, **keys):
    """`code` has its arguments as `a`, and prints with `out`."""
    start = "import json, os, sys, time; a = sys.argv[1:]; out = lambda **f: print(json.dumps(f))\n"
    return {"command": ["python", "-SE", "-c", start + code, *words], "metric": "loss", "better": "lower", **keys}
