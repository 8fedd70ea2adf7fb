"""The journal as a file: its tables, its versions, and what to say when it is damaged."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from yarn_gpu.errors import YarnGpuError

# A release that adds a field to the jobs' records raises this, so that the release before it
# refuses the journal instead of dropping that field.
FORMAT = 4
# The format of the first release. Format 4 has more fields in its records, and more tables.
_OLDEST_FORMAT = 3

_TABLES = """
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        owner TEXT NOT NULL,
        request_id TEXT,
        state TEXT NOT NULL,
        record BLOB NOT NULL,
        end_s REAL,
        name TEXT,
        queue TEXT,
        sweep TEXT,
        UNIQUE (owner, request_id)
    );
    CREATE INDEX jobs_by_state ON jobs (state, number);
    CREATE INDEX jobs_by_owner ON jobs (owner, state, number);
    CREATE INDEX jobs_by_end ON jobs (end_s) WHERE end_s IS NOT NULL;
    CREATE INDEX jobs_by_own_name ON jobs (owner, name, number);
    CREATE INDEX jobs_by_name ON jobs (name, state, number, owner, queue);
    CREATE INDEX jobs_by_queue ON jobs (queue, state, number, owner);
    CREATE INDEX jobs_by_sweep ON jobs (sweep, number, state, id) WHERE sweep IS NOT NULL;
    CREATE TABLE tasks (job_id TEXT PRIMARY KEY, task BLOB NOT NULL);
    CREATE TABLE history (
        job INTEGER NOT NULL,
        time REAL NOT NULL,
        event TEXT NOT NULL,
        state TEXT NOT NULL,
        reason TEXT NOT NULL
    );
    CREATE INDEX history_by_job ON history (job);
    CREATE TABLE usage (
        job INTEGER NOT NULL,
        attempt INTEGER NOT NULL,
        owner TEXT NOT NULL,
        queue TEXT NOT NULL,
        gpus INTEGER NOT NULL,
        start_s REAL NOT NULL,
        end_s REAL,
        PRIMARY KEY (job, attempt)
    ) WITHOUT ROWID;
    CREATE INDEX usage_by_end ON usage (end_s);
    CREATE TABLE drains (node TEXT PRIMARY KEY, reason TEXT NOT NULL);
    CREATE TABLE pruned_folders (job_id TEXT PRIMARY KEY, owner TEXT NOT NULL, url TEXT NOT NULL);
    CREATE TABLE marks (name TEXT PRIMARY KEY, value INTEGER NOT NULL)
"""
_CLOCK_TABLE = """
    CREATE TABLE IF NOT EXISTS clock (
        since_s REAL NOT NULL,
        skew_s REAL NOT NULL,
        boot TEXT NOT NULL,
        offset_s REAL NOT NULL,
        unproven_s REAL NOT NULL
    )
"""
_HEALTH_TABLE = "CREATE TABLE IF NOT EXISTS health (node TEXT PRIMARY KEY, record BLOB NOT NULL)"
_NOTICES_TABLE = """
    CREATE TABLE IF NOT EXISTS notices (
        id TEXT PRIMARY KEY,
        about TEXT NOT NULL,
        record BLOB NOT NULL
    )
"""
_NOTICES_INDEX = "CREATE INDEX IF NOT EXISTS notices_by_subject ON notices (about)"
_RESTORE_ADVICE = (
    "Bring back a backup with `yarn-gpu restore`, which keeps the present files, or name an "
    "empty state_dir to start with no jobs."
)


def open_journal(path: Path) -> sqlite3.Connection:
    # The file is made owner-only first, and SQLite gives its side files the same mode.
    if not path.exists():
        path.touch(0o600)
    db = sqlite3.connect(path, isolation_level=None)
    try:
        _check_format(db, path)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
    except BaseException:
        db.close()
        raise
    return db


def upgrade(db: sqlite3.Connection, check_records: Callable[[], None]) -> None:
    """Creates the tables of a new journal, or brings an older one up to FORMAT.

    If `check_records` raises, the journal is unchanged, and the release that wrote it can open it.
    """
    if (found := _format(db)) < FORMAT:
        db.execute("BEGIN IMMEDIATE")
        with db:
            if found == 0:
                for statement in _TABLES.split(";"):
                    db.execute(statement)
            db.execute(_CLOCK_TABLE)
            db.execute(_HEALTH_TABLE)
            db.execute(_NOTICES_TABLE)
            db.execute(_NOTICES_INDEX)
            check_records()
            db.execute(f"PRAGMA user_version = {FORMAT}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the journal read-only for another thread or process, without blocking writes."""
    url = f"{path.absolute().as_uri()}?mode=ro"
    with failures_of(path), contextlib.closing(sqlite3.connect(url, uri=True)) as db:
        yield db


def check_whole(path: Path, called: str) -> None:
    """Checks the journal's integrity. It reads every page, so it is too slow for a start."""
    with failures_of(called), contextlib.closing(sqlite3.connect(path)) as db:
        _check_format(db, called)
        (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise damaged(called, " ".join(verdict.split()))


@contextlib.contextmanager
def failures_of(path: Path | str) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise YarnGpuError(
            f"The journal {path} cannot be used: {error}. Check its disk, and its owner.",
            reason="STORAGE",
        ) from error
    except (sqlite3.DatabaseError, msgspec.DecodeError, DecodeError, UnicodeError) as error:
        raise damaged(path, str(error)) from error


def damaged(path: Path | str, cause: str) -> YarnGpuError:
    message = f"The journal {path} is damaged: {cause}. {_RESTORE_ADVICE}"
    return YarnGpuError(message, reason="JOURNAL_DAMAGED")


def _format(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _check_format(db: sqlite3.Connection, path: Path | str) -> None:
    if (found := _format(db)) > FORMAT:
        raise YarnGpuError(
            f"{path} has format {found}, from a newer yarn-gpu; this one reads up to {FORMAT}. "
            "Upgrade yarn-gpu.",
            reason="JOURNAL_TOO_NEW",
        )
    if found < 1 and db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise damaged(path, "it has tables, but no format")
    if 0 < found < _OLDEST_FORMAT:
        raise YarnGpuError(
            f"{path} has format {found}, from before the first release of yarn-gpu. Start "
            "yarn-gpu 0.1.0 on it once, which upgrades it, or name an empty state_dir.",
            reason="JOURNAL_TOO_OLD",
        )
