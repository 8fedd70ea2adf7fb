"""Searches the journal's jobs. It uses a connection of its own, so any thread may call it."""

from collections.abc import Collection
from pathlib import Path

from yarn_gpu.protocol.references import is_number
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.state.journal_file import reading

_ENDED = {state for state in State if state.ended}


def search_jobs(
    journal_path: Path,
    states: Collection[State],
    *,
    text: str = "",
    owner: str = "",
    queue: str = "",
    offset: int = 0,
    limit: int = -1,
) -> list[str]:
    """Return the ids of the jobs that match, newest first: by their end if all `states` are ends.

    `text` is a part of the name in any case, or a number, an id or a sweep's id.
    """
    filters = [f"state IN ({', '.join(repr(state.value) for state in states)})"]
    filters += [f"{key} = :{key}" for key, value in (("owner", owner), ("queue", queue)) if value]
    where = " AND ".join(filters)
    # The matches come from indexes alone, since the rows of the table are large.
    selects = [f"SELECT number FROM jobs WHERE {where}"]
    if text:
        # SQLite's own function is much faster, but knows only ASCII.
        name = "lower(name)" if text.isascii() else "casefold(name)"
        selects = [
            f"SELECT number FROM jobs INDEXED BY jobs_by_name WHERE instr({name}, :part) "
            f"AND {where}",
            f"SELECT number FROM jobs WHERE (number = :number OR id = :text OR sweep = :text) "
            f"AND {' AND '.join(f'+{each}' for each in filters)}",
        ]
    matches = " UNION ALL ".join(selects)
    query = f"SELECT id FROM jobs WHERE number IN ({matches}) ORDER BY number DESC"
    if _ENDED.issuperset(states):
        is_narrowed = text or owner or queue or set(states) != _ENDED
        query = (
            "SELECT id FROM jobs INDEXED BY jobs_by_end WHERE end_s IS NOT NULL "
            + (f"AND +number IN ({matches}) " if is_narrowed else "")
            + "ORDER BY end_s DESC, number DESC"
        )
    values = {"text": text, "part": text.casefold(), "number": text if is_number(text) else None}
    values |= {"owner": owner, "queue": queue}
    with reading(journal_path) as db:
        db.create_function("casefold", 1, lambda name: (name or "").casefold(), deterministic=True)
        return [id for (id,) in db.execute(f"{query} LIMIT {limit:d} OFFSET {offset:d}", values)]
