"""Stores an unfinished job's rows and results in SQLite, so that a kill loses no work."""

import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serve_app.errors import GptjError
from serve_app.offline.answering.results import Record, Result, RowBundle, failure
from serve_app.offline.settings import Task
from serve_app.tables.rows import Row

VERSION = 2
"""The journal's format. Version 1 only has fewer fields in its rows, and needs no migration."""

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE rows (position INTEGER PRIMARY KEY, row TEXT NOT NULL);
    CREATE TABLE results (position INTEGER PRIMARY KEY, failed INTEGER, records TEXT NOT NULL);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_PENDING = """
    SELECT position, row FROM rows
    WHERE position > ? AND position NOT IN (SELECT position FROM results)
    ORDER BY position LIMIT ?
"""


class JournalError(GptjError):
    """An unfinished job cannot be resumed."""


@dataclass(frozen=True)
class Counts:
    rows: int
    finished: int
    failed: int
    """The number of finished rows that ended in an error."""


class Journal:
    """The database in `OUTPUT.partial`. One process locks it, until `close` or its own exit."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.logits = folder / "logits"
        self.states = folder / "states"
        folder.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(folder / "journal.sqlite", timeout=0)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        try:
            # With an exclusive lock the WAL needs no shared memory, so network disks work too.
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = NORMAL; BEGIN EXCLUSIVE; COMMIT;"
            )
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise JournalError(f"another job is writing to {self.folder}") from None
            raise JournalError(
                f"{self.folder} cannot be read ({error}); delete it to start over"
            ) from None
        if version == 0:
            self._db.executescript(_SCHEMA)
        elif version not in (1, VERSION):
            raise JournalError(
                f"{self.folder} has version {version} and this release reads up to {VERSION}; "
                "finish it with the release that began it, or delete it to start over"
            )

    def close(self) -> None:
        self._db.close()

    def fact(self, name: str) -> Any:
        """Return a value that `set_fact` stored about the job, or None if it is not set."""
        found = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return found and json.loads(found[0])

    def set_fact(self, name: str, value: object) -> None:
        """Store a value about the job, and commit the open transaction."""
        with self._db:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def begin(self, identity: dict[str, Any], rows: Iterable[Row], task: Task) -> None:
        """Replace the journal's contents with these rows, in one transaction."""
        with self._db:
            for table in ("facts", "rows", "results"):
                self._db.execute(f"DELETE FROM {table}")
            for index, row in enumerate(rows):
                self._db.execute("INSERT INTO rows VALUES (?, ?)", (index, json.dumps(vars(row))))
                if row.error:
                    self._insert(failure(index, row, task, row.error))
            self.set_fact("identity", identity)
        for stale in filter(Path.exists, (self.logits, self.states)):
            shutil.rmtree(stale)

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Yield every row with its index, in input order."""
        for index, row in self._db.execute("SELECT position, row FROM rows ORDER BY position"):
            yield index, Row(**json.loads(row))

    def pending(self, size: int) -> Iterator[RowBundle]:
        """Yield the rows that have no result, `size` at a time. Results may be added meanwhile."""
        last = -1
        while found := self._db.execute(_PENDING, (last, size)).fetchall():
            last = found[-1][0]
            yield [(index, Row(**json.loads(row))) for index, row in found]

    def add(self, results: Iterable[Result]) -> None:
        with self._db:
            for result in results:
                if result.logits is not None:
                    self._save_logits(result.index, result.logits)
                self._insert(result)

    def _insert(self, result: Result) -> None:
        values = (result.index, result.failed, json.dumps(result.records))
        self._db.execute("REPLACE INTO results VALUES (?, ?, ?)", values)

    def _save_logits(self, index: int, data: bytes) -> None:
        self.logits.mkdir(exist_ok=True)
        with (self.logits / f"row_{index}.npz").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def counts(self) -> Counts:
        (rows,) = self._db.execute("SELECT count(*) FROM rows").fetchone()
        done, failed = self._db.execute("SELECT count(*), total(failed) FROM results").fetchone()
        return Counts(rows, done, int(failed))

    def __iter__(self) -> Iterator[list[Record]]:
        """Yield each finished row's records, in input order."""
        for (records,) in self._db.execute("SELECT records FROM results ORDER BY position"):
            yield json.loads(records)

    def failures(self) -> Iterator[Record]:
        query = "SELECT records FROM results WHERE failed ORDER BY position"
        for (records,) in self._db.execute(query):
            yield json.loads(records)[0]
