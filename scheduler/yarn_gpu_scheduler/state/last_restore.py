"""What the journal records of the last restore, and of the work that it has left to do."""

from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.marks import Marks


class LastRestore:
    """Tells a scheduler that its journal comes from a backup, and so may lack some events."""

    def __init__(self, database: Database) -> None:
        self._db, self._marks = database, Marks(database)

    def begin(self, now_s: float, backup_s: float = 0) -> None:
        """Mark every job as restored, since even an ended job may have run after the backup.

        This is done to the backup's own journal, and so only in SQLite.
        """
        with self._db.transaction():
            self._db.write(
                "UPDATE jobs SET end_s = CASE WHEN end_s IS NOT NULL THEN ? END, record = "
                "CAST(json_set(CAST(record AS TEXT), '$.restored', json('true')) AS BLOB)",
                now_s,
            )
            self._marks.set("numbers_in_doubt", 1)
            self._marks.set("restored_backup_s", max(1, int(backup_s)))
            self._marks.set("lost_from_ms", int(1000 * backup_s))
            self._marks.set("lost_until_ms", int(1000 * now_s))

    def lost_period(self) -> tuple[float, float] | None:
        """Return the backup's time by the wall clock, and the restore's by the scheduler's."""
        if not (until_ms := self._marks.get("lost_until_ms")):
            return None
        return (self._marks.get("lost_from_ms") or 0) / 1000, until_ms / 1000

    def backup_s(self) -> float | None:
        """Return the time of the restored backup, or None after `finish`."""
        return self._marks.get("restored_backup_s") or None

    def finish(self) -> None:
        self._marks.set("restored_backup_s", 0)

    def numbers_in_doubt(self) -> bool:
        """Whether lost jobs may have had higher numbers than the journal knows of."""
        return bool(self._marks.get("numbers_in_doubt"))

    def end_doubt_about_numbers(self) -> None:
        self._marks.set("numbers_in_doubt", 0)
