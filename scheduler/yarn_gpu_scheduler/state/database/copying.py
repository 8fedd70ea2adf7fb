"""Copies the journal's tables between the two databases."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from yarn_gpu_scheduler.state.database.base import Database, Reader
from yarn_gpu_scheduler.state.database.schema import ORDERED_TABLES, SEALED_TABLES, TABLES
from yarn_gpu_scheduler.state.database.sqlite import SqliteDatabase

if TYPE_CHECKING:
    from yarn_gpu_scheduler.state.database.postgres import PostgresDatabase

# The other tables are about one database's schedulers, or hold what a state folder has as files.
_JOURNAL_TABLES = [t for t in TABLES if t not in ("lease", "schedulers", "files", "contents")]


def copy_to_file(source: Database, reader: Reader, target: SqliteDatabase) -> None:
    """Fill the empty tables of `target` with what the reader of `source` sees."""
    with target.transaction():
        for table in _JOURNAL_TABLES:
            columns = _columns(target, table)
            insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"
            target.write_many(insert, _rows(source, reader, table, columns, target))
        _copy_epoch(reader, target)


def copy_from_file(source: SqliteDatabase, target: "PostgresDatabase") -> None:
    """Replace the journal in `target`. Call it inside `target.exclusively`."""
    target.write(f"TRUNCATE schedulers, {', '.join(_JOURNAL_TABLES)} RESTART IDENTITY")
    with source.reading() as reader:
        for table in _JOURNAL_TABLES:
            columns = _columns(source, table)
            target.load(table, columns, _rows(source, reader, table, columns, target))
        _copy_epoch(reader, target)


def _columns(database: SqliteDatabase, table: str) -> list[str]:
    return [name for _, name, *_ in database.rows(f"PRAGMA table_info({table})")]


def _rows(
    source: Database, reader: Reader, table: str, columns: list[str], target: Database
) -> Iterable[Any]:
    order = " ORDER BY rowid" if table in ORDERED_TABLES else ""
    rows: Iterator[Any] = reader.stream(f"SELECT {', '.join(columns)} FROM {table}{order}")
    if table not in SEALED_TABLES:
        return rows
    return ((*rest, target.seal(source.unseal(last))) for *rest, last in rows)


def _copy_epoch(reader: Reader, target: Database) -> None:
    ((epoch,),) = reader.stream("SELECT epoch FROM lease")
    target.write("UPDATE lease SET epoch = greatest(epoch, ?), length_s = 0", epoch)
