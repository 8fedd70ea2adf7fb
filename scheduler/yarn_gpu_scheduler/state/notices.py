"""The journal's table of notices that have not been delivered."""

from typing import Literal

import msgspec

from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.database.errors import decoding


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

    def __init__(self, database: Database) -> None:
        self._db = database

    def save(self, notice: Notice) -> None:
        """Inside a transaction of the journal's, this becomes a part of it."""
        self._db.write(
            "INSERT INTO notices VALUES (?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET about = excluded.about, record = excluded.record",
            *(notice.id, notice.about, self._db.seal(msgspec.json.encode(notice))),
        )

    def remove(self, notice: Notice) -> None:
        self._db.write("DELETE FROM notices WHERE id = ?", notice.id)

    def all(self) -> list[Notice]:
        return self._read("TRUE")

    def about(self, job_or_sweep_id: str) -> list[Notice]:
        return self._read("about = ?", job_or_sweep_id)

    def _read(self, where: str, *values: str) -> list[Notice]:
        rows = self._db.rows(f"SELECT record FROM notices WHERE {where}", *values)
        with decoding(self._db.name):
            found = [msgspec.json.decode(self._db.unseal(row[0]), type=Notice) for row in rows]
        return sorted(found, key=lambda notice: (notice.made_s, notice.id))
