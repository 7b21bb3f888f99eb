"""A wave's attempts and events in SQLite, each committed as it arrives."""

from __future__ import annotations

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from seatrial.base.errors import NeedsPerson
from seatrial.base.files import make_private, open_private, utc_now
from seatrial.waves.trials import Attempt, Trial

FILE, VERSION = "wave.sqlite", 1
TABLES = f"""
    PRAGMA journal_mode = WAL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS attempts (
        trial TEXT, number INTEGER, queue TEXT, params TEXT, figures TEXT, error TEXT, worker TEXT, seconds REAL,
        ended REAL, PRIMARY KEY (trial, number)
    );
    CREATE TABLE IF NOT EXISTS events (time TEXT, kind TEXT, text TEXT);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""


class Store:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @classmethod
    @contextmanager
    def opened(cls, folder: Path, *, create: bool = False) -> Iterator[Store]:
        path = folder / FILE
        if create:
            open_private(path).close()
            for journal in folder.glob(f"{FILE}-*"):  # a killed wave's. New ones take the database's mode
                make_private(journal)
        try:
            with closing(
                sqlite3.connect(path if create or path.exists() else ":memory:", timeout=30, isolation_level=None)
            ) as db:
                if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                    raise NeedsPerson(f"{path} is from a newer Seatrial. Upgrade.")
                if not version:
                    db.executescript(TABLES)
                yield cls(db)
        except sqlite3.DatabaseError as error:
            raise NeedsPerson(f"{path}: {error}. Free the disk, or restore the file.") from None

    def attempts(self) -> dict[str, list[Attempt]]:
        found = defaultdict(list)
        query = "SELECT trial, figures, error, worker, seconds, ended FROM attempts ORDER BY trial, number"
        for trial, figures, *rest in self._database.execute(query):
            found[trial].append(Attempt(json.loads(figures), *rest))
        return found

    def add(self, trial: Trial, attempt: Attempt) -> None:
        trial.attempts.append(attempt)
        row = [trial.id, len(trial.attempts), trial.queue, json.dumps(trial.params), json.dumps(attempt.figures)]
        row += [attempt.error, attempt.worker, attempt.seconds, attempt.ended]
        self._database.execute("INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def add_event(self, kind: str, text: str) -> None:
        self._database.execute("INSERT INTO events VALUES (?, ?, ?)", (utc_now(), kind, text))

    def events(self, newest: int) -> list[dict[str, str]]:
        query = "SELECT time, kind, text FROM events ORDER BY rowid DESC LIMIT ?"
        rows = self._database.execute(query, (newest,)).fetchall()
        return [dict(zip(("time", "kind", "text"), row, strict=True)) for row in reversed(rows)]
