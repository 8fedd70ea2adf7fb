"""Translates the store's statements, which are written for SQLite, for PostgreSQL. Pure."""

import functools
import re
from typing import NamedTuple

from yarn_gpu_scheduler.state.database.base import storable
from yarn_gpu_scheduler.state.database.schema import ORDERED_TABLES

_TYPES = {
    "INTEGER": "BIGINT",
    "REAL": "DOUBLE PRECISION",
    "BLOB": "BYTEA",
    # Text is compared by its bytes, as in SQLite, whatever the database's locale is.
    "TEXT": 'TEXT COLLATE "C"',
}
_RULES = {
    # These only guide SQLite's planner.
    r" INDEXED BY \w+| WITHOUT ROWID|(?<=[ (])\+(?=[a-z])": "",
    r"\bnow_s\(\)": "date_part('epoch', clock_timestamp())",
    r"\binstr\(": "strpos(",
    # PostgreSQL refuses JSON with a NUL anywhere in it.
    r"json_extract\(CAST\((\w+) AS TEXT\), '\$\.(\w+)\.(\w+)'\)": (
        r"(CAST(replace(convert_from(\1, 'UTF8'), '\\u0000', '\\u0001') AS json) #>> '{\2,\3}')"
    ),
    # SQLite gives each row a `rowid`, and ends each index with it.
    rf"(?s)(CREATE TABLE (?:IF NOT EXISTS )?(?:{'|'.join(ORDERED_TABLES)}) .*)\)": (
        r"\1, rowid BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY)"
    ),
    rf"(CREATE INDEX .* ON (?:{'|'.join(ORDERED_TABLES)}) .*)\)": r"\1, rowid)",
    # In SQLite a transaction locks everything, and so this is only a comment there.
    r"/\* (FOR KEY SHARE) \*/": r"\1",
}
_PLACEHOLDER = re.compile(r"\?|(?<![:\w]):([a-z_]+)")


class Statement(NamedTuple):
    text: str
    # The names of $1, $2 and so on, if the values are given by name.
    names: tuple[str, ...]


@functools.lru_cache(maxsize=512)
def translate(statement: str) -> Statement:
    if statement.lstrip().startswith(("CREATE TABLE", "ALTER TABLE")):
        statement = re.sub(rf"\b({'|'.join(_TYPES)})\b", lambda word: _TYPES[word[0]], statement)
    for pattern, replacement in _RULES.items():
        statement = re.sub(pattern, replacement, statement)
    names: list[str] = []

    def number(placeholder: re.Match[str]) -> str:
        names.append(placeholder[1])
        return f"${len(names)}"

    return Statement(_PLACEHOLDER.sub(number, statement), tuple(filter(None, names)))


def to_stored(value: object) -> object:
    """PostgreSQL's text cannot hold a NUL. The escape for it keeps the order of texts."""
    value = storable(value)
    return value.replace("\1", "\1\2").replace("\0", "\1\1") if isinstance(value, str) else value


def from_stored(text: str) -> str:
    return text.replace("\1\1", "\0").replace("\1\2", "\1") if "\1" in text else text
