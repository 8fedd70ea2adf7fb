"""The journal's table of single, named numbers."""

from yarn_gpu_scheduler.state.database.base import Database


class Marks:
    """Reads and writes the table `marks`. A write joins the open transaction, if there is one."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def get(self, name: str) -> int | None:
        rows = self._db.rows("SELECT value FROM marks WHERE name = ?", name)
        return rows[0][0] if rows else None

    def set(self, name: str, value: int) -> None:
        self._db.write(
            "INSERT INTO marks VALUES (?, ?) "
            "ON CONFLICT (name) DO UPDATE SET value = excluded.value",
            *(name, value),
        )

    def remove(self, name: str) -> None:
        self._db.write("DELETE FROM marks WHERE name = ?", name)
