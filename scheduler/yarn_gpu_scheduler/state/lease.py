"""Which scheduler is the active one. The database decides it, by its own clock."""

from typing import NamedTuple

import msgspec

from yarn_gpu.base.system import System
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.database.errors import (
    DatabaseAwayError,
    NotActiveError,
    StoreLostError,
)

# If the database's clock is set back, a lease also ends, and does not last that much longer.
_IS_OVER = "abs(now_s() - renewed_s) >= length_s"
# The holder gives up a little early, since its clock may run slower than the database's.
_USED_PART = 0.98
# A reading of the database's clock that took longer than this is too vague to replace another.
_MAX_READING_S = 0.1


class SchedulerInfo(msgspec.Struct, frozen=True):
    """A scheduler that uses the store. Other releases read this, so a new field needs a default."""

    name: str
    address: str
    dashboard_url: str = ""
    version: str = ""
    # Callers need these two to reach it.
    certificate: str = ""
    principal: str = ""
    # A digest of each key of its configuration that the schedulers should share.
    settings: dict[str, str] = msgspec.field(default_factory=dict)
    # It stays listed after a clean stop, since it may come back at the same address.
    has_stopped: bool = False


class Holder(NamedTuple):
    """The scheduler that has the lease."""

    scheduler: SchedulerInfo
    epoch: int
    left_s: float


class Seen(NamedTuple):
    """A scheduler, and how long ago it last announced itself."""

    scheduler: SchedulerInfo
    silent_s: float


class Lease:
    """One scheduler's right to commit, for a term that has an epoch.

    A term ends for good once the lease may have run out, or the journal has lost its database.
    Whatever the scheduler had in memory is then in doubt. Calls block, except for `check`.
    """

    def __init__(self, database: Database, system: System, length_s: float | None) -> None:
        """Without `length_s` the lease never ends, so something else must keep others away."""
        self._database, self._monotonic_s = database, system.monotonic_s
        self.length_s = length_s
        # The epoch of this scheduler's last term, or 0 before its first.
        self.epoch = 0
        self._ended: StoreLostError | None = NotActiveError("This scheduler is not the active one.")
        self._until_s = 0.0
        self._renewal_failure: DatabaseAwayError | None = None

    def is_free(self) -> bool:
        return bool(self._database.unguarded(f"SELECT 1 FROM lease WHERE {_IS_OVER}")[0])

    def acquire(self, me: SchedulerInfo) -> int | None:
        """Begin a term and return its epoch, or return None if the lease is held."""
        database = self._database
        last, renewed_s, now_s = self._read()
        # An epoch is at least the time, so that a restore of old state does not lower it.
        epoch, asked_s = max(last + 1, int(now_s)), self._monotonic_s()
        database.abort_stale_writers()
        _, changed = database.unguarded(
            "UPDATE lease SET epoch = ?, holder = ?, renewed_s = now_s(), length_s = ? "
            f"WHERE epoch = ? AND {_IS_OVER}",
            *(epoch, msgspec.json.encode(me), self.length_s or 0.0, last),
        )
        if not changed:
            return None
        database.vacant_s = abs(now_s - renewed_s)
        self._extend(asked_s)
        self.epoch, self._ended = epoch, None
        return epoch

    def renew(self) -> None:
        """Lengthen the term. A DatabaseAwayError does not end it, so the next try may succeed."""
        self.check()
        if self.length_s is None:
            return
        asked_s = self._monotonic_s()
        try:
            _, changed = self._database.unguarded(
                "UPDATE lease SET renewed_s = now_s() WHERE epoch = ? AND length_s > 0", self.epoch
            )
            if changed:
                self._extend(asked_s)
                self._read()
        except DatabaseAwayError as error:
            self._renewal_failure = error
            raise
        if not changed:
            self._end_by_takeover()
        self.check()

    def release(self) -> None:
        """End the term, and let another scheduler begin one at once."""
        self.end(NotActiveError("This scheduler has handed over, and is no longer active."))
        if self.length_s and self.epoch:
            self._database.unguarded("UPDATE lease SET length_s = 0 WHERE epoch = ?", self.epoch)

    def check(self) -> None:
        """Raise unless the lease is surely still ours."""
        if not self._ended and self.length_s and self._monotonic_s() >= self._until_s:
            lapse = NotActiveError("This scheduler's lease has run out, so it is no longer active.")
            self.end(self._renewal_failure or lapse)
        if ended := self._ended:
            raise type(ended)(str(ended))

    def check_epoch(self) -> None:
        """Raise unless the database has our epoch, and keep that so until the transaction ends."""
        self.check()
        query = "SELECT 1 FROM lease WHERE epoch = ? /* FOR KEY SHARE */"
        if not self._database.rows(query, self.epoch):
            self._end_by_takeover()
            self.check()

    def end(self, error: StoreLostError) -> None:
        self._ended = self._ended or error

    def holder(self) -> Holder | None:
        rows, _ = self._database.unguarded(
            f"SELECT holder, epoch, renewed_s + length_s - now_s() FROM lease WHERE NOT {_IS_OVER}"
        )
        return next((Holder(_decode(record), *rest) for record, *rest in rows), None)

    def announce(self, me: SchedulerInfo) -> None:
        """Record that this scheduler is alive, whether it is active or not."""
        self._database.unguarded(
            "INSERT INTO schedulers VALUES (?, ?, now_s()) ON CONFLICT (name) "
            "DO UPDATE SET record = excluded.record, seen_s = excluded.seen_s",
            *(me.name, msgspec.json.encode(me)),
        )

    def withdraw(self, scheduler: SchedulerInfo) -> None:
        self._database.unguarded("DELETE FROM schedulers WHERE name = ?", scheduler.name)

    def schedulers(self) -> list[Seen]:
        query = "SELECT record, abs(now_s() - seen_s) FROM schedulers ORDER BY name"
        return [Seen(_decode(row[0]), row[1]) for row in self._database.unguarded(query)[0]]

    def _extend(self, asked_s: float) -> None:
        # The time runs from the request, so that a late answer cannot lengthen it.
        self._until_s, self._renewal_failure = asked_s + _USED_PART * (self.length_s or 0), None

    def _end_by_takeover(self) -> None:
        self.end(NotActiveError("Another scheduler has taken over, so this one is not active."))

    def _read(self) -> tuple[int, float, float]:
        """Return the epoch, its last renewal and the database's time, and note that time."""
        database, asked_s = self._database, self._monotonic_s()
        (row,), _ = database.unguarded("SELECT epoch, renewed_s, now_s() FROM lease")
        answered_s = self._monotonic_s()
        is_exact = answered_s - asked_s <= _MAX_READING_S
        if self.length_s and (is_exact or database.clock_lead_s is None):
            database.clock_lead_s = row[2] - answered_s
        return row[0], row[1], row[2]


def last_epoch(database: Database) -> int:
    return int(database.rows("SELECT epoch FROM lease")[0][0])


def check_unused(database: Database, lease_s: float, epoch: int) -> None:
    """Refuse a database on which a scheduler runs, or has become active since `epoch`."""
    held = database.rows(f"SELECT holder FROM lease WHERE epoch != ? OR NOT {_IS_OVER}", epoch)
    alive = database.rows("SELECT record FROM schedulers WHERE abs(now_s() - seen_s) < ?", lease_s)
    schedulers = (_decode(record) for (record,) in (*held, *alive) if record)
    if names := sorted({scheduler.name for scheduler in schedulers if not scheduler.has_stopped}):
        raise YarnGpuError(
            f"{database.name} is in use by {', '.join(names)}. Stop all its schedulers, the "
            f"standbys too, and try again after {lease_s:g} s. Nothing was changed.",
            reason="ALREADY_RUNNING",
        )


def shut_out_last_holder(database: Database) -> None:
    """End the last term for good. A host that was paused may not know that its lease is over."""
    database.write("UPDATE lease SET epoch = epoch + 1, length_s = 0")


def _decode(record: bytes) -> SchedulerInfo:
    return msgspec.json.decode(record, type=SchedulerInfo)
