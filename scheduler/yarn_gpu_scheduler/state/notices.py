"""The journal's table of notices that have not been delivered."""

import sqlite3
from pathlib import Path
from typing import Literal

import msgspec

from yarn_gpu_scheduler.state.journal_file import failures_of


class Content(msgspec.Struct, kw_only=True):
    """What a notice says. A webhook gets these fields, so docs/notify.md lists them."""

    event: Literal["job", "sweep", "first_failure"]
    job_id: str = ""
    sweep_id: str = ""
    name: str
    owner: str
    state: str
    reason: str = ""
    message: str
    time: str
    best_job_id: str = ""


class Notice(msgspec.Struct, kw_only=True):
    """One message for one receiver."""

    id: str
    content: Content
    # An address, or a webhook's URL.
    receiver: str
    made_s: float
    # How many allocations the job or the sweep had had. It tells one of its ends from a later one.
    allocations: int
    tries: int = 0
    # Why the last try failed.
    error: str = ""
    is_given_up: bool = False

    @property
    def about(self) -> str:
        return self.content.sweep_id or self.content.job_id

    @property
    def is_webhook(self) -> bool:
        return "://" in self.receiver


class Notices:
    """Keeps a notice until it is delivered. One that was given up stays, so that it is shown."""

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db, self._path = db, path

    def save(self, notice: Notice) -> None:
        """Inside a transaction of the journal's, this becomes a part of it."""
        row = (notice.id, notice.about, msgspec.json.encode(notice))
        with failures_of(self._path):
            self._db.execute("INSERT OR REPLACE INTO notices VALUES (?, ?, ?)", row)

    def remove(self, notice: Notice) -> None:
        with failures_of(self._path):
            self._db.execute("DELETE FROM notices WHERE id = ?", (notice.id,))

    def all(self) -> list[Notice]:
        return self._read("TRUE")

    def about(self, job_or_sweep_id: str) -> list[Notice]:
        return self._read("about = ?", job_or_sweep_id)

    def _read(self, where: str, *values: str) -> list[Notice]:
        with failures_of(self._path):
            rows = self._db.execute(f"SELECT record FROM notices WHERE {where}", values)
            found = [msgspec.json.decode(record, type=Notice) for (record,) in rows]
        return sorted(found, key=lambda notice: notice.made_s)
