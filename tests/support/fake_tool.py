"""A stand-in for tool-eval-bench. It leaves a real run's database, and with --ask scores a greeting."""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import requests

DATABASE = Path(__file__).parents[1] / "data" / "tool-eval.sqlite"


def install(folder, monkeypatch):
    folder.mkdir()
    (folder / "tool-eval-bench").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "$@"\n')
    (folder / "tool-eval-bench").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def edit_scores(path, edit):
    with closing(sqlite3.connect(path)) as database, database:
        rows = database.execute("SELECT run_id, scores_json FROM scenario_runs ORDER BY created_at").fetchall()
        for trial, (run, text) in enumerate(rows):
            edit(trial, scores := json.loads(text))
            database.execute("UPDATE scenario_runs SET scores_json = ? WHERE run_id = ?", (json.dumps(scores), run))


def main(argv):
    if argv == ["--version"]:
        return print("tool-eval-bench 3.0.0")
    Path("data").mkdir()
    Path("argv.json").write_text(json.dumps([argv, os.environ["TOOL_EVAL_API_KEY"]]))
    shutil.copy(DATABASE, "data/benchmarks.sqlite")
    if "--ask" in argv:
        body = {"model": argv[-1], "messages": [{"role": "user", "content": "Hello"}]}
        headers = {} if "--no-key" in argv else {"Authorization": f"Bearer {os.environ['TOOL_EVAL_API_KEY']}"}
        points = 2 * ("Hello" in requests.post(f"{argv[-3]}/chat/completions", json=body, headers=headers).text)
        edit_scores("data/benchmarks.sqlite", lambda _, s: [r.update(points=points) for r in s["scenario_results"]])
    return None


if __name__ == "__main__":
    main(sys.argv[1:])
