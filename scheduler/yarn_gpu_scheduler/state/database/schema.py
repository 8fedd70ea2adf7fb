"""The tables, their formats, and the migrations from one format to the next."""

import re
from collections.abc import Callable

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.state.database.base import Database

# A release that adds a field to the jobs' records raises this, so that the release before it
# refuses the journal instead of dropping that field.
FORMAT = 4
# The format of the first release. Format 4 has more fields in its records, and more tables.
_OLDEST_FORMAT = 3

_FORMAT_3 = """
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
# The `lease` has one row. Its `epoch` is a key, so that a writer can lock that against a takeover
# and still let renewals through. `files` and `contents` stay empty where the state folder has them.
_FORMAT_4 = """
    CREATE TABLE IF NOT EXISTS clock (
        since_s REAL NOT NULL,
        skew_s REAL NOT NULL,
        boot TEXT NOT NULL,
        offset_s REAL NOT NULL,
        unproven_s REAL NOT NULL
    );
    CREATE TABLE IF NOT EXISTS health (node TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS notices (
        id TEXT PRIMARY KEY,
        about TEXT NOT NULL,
        record BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS notices_by_subject ON notices (about);
    CREATE TABLE IF NOT EXISTS lease (
        epoch INTEGER NOT NULL UNIQUE,
        holder BLOB,
        renewed_s REAL NOT NULL,
        length_s REAL NOT NULL
    );
    INSERT INTO lease SELECT 0, NULL, 0, 0 WHERE NOT EXISTS (SELECT 1 FROM lease);
    CREATE TABLE IF NOT EXISTS schedulers (
        name TEXT PRIMARY KEY,
        record BLOB NOT NULL,
        seen_s REAL NOT NULL
    );
    CREATE TABLE IF NOT EXISTS files (
        name TEXT PRIMARY KEY,
        content TEXT NOT NULL,
        size INTEGER NOT NULL,
        touched_s REAL NOT NULL
    );
    CREATE INDEX IF NOT EXISTS files_by_content ON files (content);
    CREATE TABLE IF NOT EXISTS contents (
        id TEXT NOT NULL,
        part INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (id, part)
    )
"""
# What leads to each format from the one before.
_MIGRATIONS = {3: _FORMAT_3, 4: _FORMAT_4}

TABLES = tuple(re.findall(r"CREATE TABLE (?:IF NOT EXISTS )?(\w+)", "".join(_MIGRATIONS.values())))
# These tables are read in the order in which their rows were added, which is that of their `rowid`.
ORDERED_TABLES = ("history", "clock")
# The last column of these can hold a secret, such as a webhook's URL, and so is sealed.
SEALED_TABLES = ("tasks", "notices", "contents")


def upgrade(database: Database, check_records: Callable[[], None]) -> None:
    """Creates the tables of a new journal, or brings an older one up to FORMAT.

    If `check_records` raises, the journal is unchanged, and the release that wrote it can open it.
    """
    if database.format() >= FORMAT:
        return
    with database.transaction():
        database.lock_schema()
        if (found := database.format()) < FORMAT:
            for number, statements in _MIGRATIONS.items():
                for statement in statements.split(";") if number > found else ():
                    database.write(statement)
            check_records()
            database.set_format(FORMAT)


def check_format(found: int, called: str) -> None:
    if found > FORMAT:
        raise YarnGpuError(
            f"{called} has format {found}, from a newer yarn-gpu; this one reads up to {FORMAT}. "
            "Upgrade yarn-gpu.",
            reason="JOURNAL_TOO_NEW",
        )
    if 0 < found < _OLDEST_FORMAT:
        raise YarnGpuError(
            f"{called} has format {found}, from before the first release of yarn-gpu. Start "
            "yarn-gpu 0.1.0 on it once, which upgrades it, or name an empty state_dir.",
            reason="JOURNAL_TOO_OLD",
        )
