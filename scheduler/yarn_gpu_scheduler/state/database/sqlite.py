"""The embedded database: one SQLite file."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.state.database.base import Database, storable
from yarn_gpu_scheduler.state.database.errors import damaged
from yarn_gpu_scheduler.state.database.schema import check_format


class SqliteDatabase(Database):
    """The state in a SQLite file. Other threads than its opener may use only `reading`."""

    is_shared = False

    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        self.path, self.name = path, str(path)
        # The file is made owner-only first, and SQLite gives its side files the same mode.
        if not path.exists():
            path.touch(0o600)
        with _failures_of(path):
            self.connection = db = sqlite3.connect(path, isolation_level=None)
            try:
                _check_format(db, self.name)
                db.execute("PRAGMA journal_mode = WAL")
                db.execute("PRAGMA synchronous = FULL")
                db.create_function("now_s", 0, clock)
            except BaseException:
                db.close()
                raise
        self._is_open_transaction = False

    def rows(self, query: str, *values: object, **named: object) -> list[Any]:
        with _failures_of(self.name):
            return _execute(self.connection, query, values, named).fetchall()

    @contextlib.contextmanager
    def reading(self) -> Iterator["_Reader"]:
        with read_only(self.path) as db:
            db.execute("BEGIN")
            yield _Reader(db)

    def unguarded(self, statement: str, *values: object) -> tuple[list[Any], int]:
        with _failures_of(self.name):
            cursor = _execute(self.connection, statement, values, {})
            return cursor.fetchall(), cursor.rowcount

    def write_many(self, statement: str, rows: Iterable[Any]) -> None:
        with self.transaction():
            self.connection.executemany(statement, rows)

    def abort_stale_writers(self) -> None:
        """The folder's lock leaves no other writer."""

    def format(self) -> int:
        return int(self.rows("PRAGMA user_version")[0][0])

    def set_format(self, number: int) -> None:
        self.write(f"PRAGMA user_version = {number:d}")

    def lock_schema(self) -> None:
        """Each transaction locks the whole file."""

    def seal(self, data: bytes) -> bytes:
        return data

    def unseal(self, stored: bytes) -> bytes:
        return stored

    def close(self) -> None:
        self.connection.close()

    def _in_transaction(self) -> bool:
        # SQLite may roll back by itself, as on a full disk, so its own flag would not do.
        return self._is_open_transaction

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with _failures_of(self.name):
            self.connection.execute("BEGIN IMMEDIATE")
            self._is_open_transaction = True
            try:
                with self.connection:
                    yield
            finally:
                self._is_open_transaction = False

    def _write(self, statement: str, values: tuple[object, ...], named: dict[str, object]) -> None:
        # The transaction around this translates a failure.
        _execute(self.connection, statement, values, named)


class _Reader:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def stream(self, query: str, *values: object, **named: object) -> Iterator[Any]:
        return _execute(self._db, query, values, named)


@contextlib.contextmanager
def read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the file for another thread or process, without blocking writes."""
    url = f"{path.absolute().as_uri()}?mode=ro"
    with _failures_of(path), contextlib.closing(sqlite3.connect(url, uri=True)) as db:
        yield db


def copy_file(source: Path, target: Path) -> None:
    """Copies a journal as it is at one moment, even while a scheduler writes to it."""
    with read_only(source) as db, contextlib.closing(sqlite3.connect(target)) as copy:
        try:
            db.backup(copy)
        except sqlite3.OperationalError as error:
            advice = "Check that its disk has room for the whole journal."
            raise YarnGpuError(f"Cannot write to {target.parent}: {error}. {advice}") from None


def check_whole(path: Path, called: str) -> None:
    """Checks the journal's integrity. It reads every page, so it is too slow for a start."""
    with _failures_of(called), contextlib.closing(sqlite3.connect(path)) as db:
        _check_format(db, called)
        (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise damaged(called, " ".join(verdict.split()))


def _execute(
    db: sqlite3.Connection, statement: str, values: tuple[object, ...], named: dict[str, object]
) -> sqlite3.Cursor:
    statement = statement.replace("greatest(", "max(").replace("least(", "min(")
    if named:
        return db.execute(statement, {key: storable(value) for key, value in named.items()})
    return db.execute(statement, list(map(storable, values)))


@contextlib.contextmanager
def _failures_of(path: Path | str) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise YarnGpuError(
            f"The journal {path} cannot be used: {error}. Check its disk, and its owner.",
            reason="STORAGE",
        ) from error
    except sqlite3.DatabaseError as error:
        raise damaged(path, str(error)) from error


def _check_format(db: sqlite3.Connection, called: str) -> None:
    (found,) = db.execute("PRAGMA user_version").fetchone()
    check_format(found, called)
    if found < 1 and db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise damaged(called, "it has tables, but no format")
