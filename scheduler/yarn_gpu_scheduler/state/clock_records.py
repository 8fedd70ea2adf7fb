"""What the journal records of the clocks, so that the scheduler's time survives a restart."""

from typing import NamedTuple

from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.marks import Marks

_DATABASE_SKEW = "database_skew_ms"


class ClockSpan(NamedTuple):
    """How the scheduler's time relates to the host's clocks, from `since_s` to the next span."""

    since_s: float
    # The wall clock minus the scheduler's time.
    skew_s: float
    boot: str
    # The scheduler's time minus the monotonic clock of that boot.
    offset_s: float
    # How much of the time just before the span only the wall clock vouches for.
    unproven_s: float


class ClockRecords:
    """Stores how the scheduler's time relates to the host's clocks and to a shared database's."""

    def __init__(self, database: Database) -> None:
        self._db, self._marks = database, Marks(database)

    def spans(self) -> list[ClockSpan]:
        query = f"SELECT {', '.join(ClockSpan._fields)} FROM clock ORDER BY rowid"
        return [ClockSpan(*row) for row in self._db.rows(query)]

    def add_span(self, span: ClockSpan) -> None:
        self._db.write("INSERT INTO clock VALUES (?, ?, ?, ?, ?)", *span)

    def database_skew_s(self) -> float | None:
        """Return a shared database's clock minus the scheduler's time, as last recorded."""
        skew_ms = self._marks.get(_DATABASE_SKEW)
        return None if skew_ms is None else skew_ms / 1000

    def set_database_skew(self, skew_s: float) -> None:
        self._marks.set(_DATABASE_SKEW, round(1000 * skew_s))

    def forget_database_skew(self) -> None:
        self._marks.remove(_DATABASE_SKEW)
