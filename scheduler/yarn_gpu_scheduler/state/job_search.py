"""Searches the journal's jobs. It uses a connection of its own, so any thread may call it."""

import re
from collections.abc import Collection

from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.state.database.base import MAX_INTEGER, Database
from yarn_gpu_scheduler.state.journal import job_number

_JOB_ID = re.compile(r"[0-9]-[a-z]")
_ENDED = {state for state in State if state.ended}


def search_jobs(
    database: Database,
    states: Collection[State],
    *,
    text: str = "",
    owner: str = "",
    queue: str = "",
    offset: int = 0,
    limit: int | None = None,
) -> list[str]:
    """Return the ids of the jobs that match, newest first: by their end if all `states` are ends.

    `text` is a part of the name in any case, or a number, an id or a sweep's id.
    """
    filters = [f"state IN ({', '.join(repr(state.value) for state in states)})"]
    filters += [f"{key} = :{key}" for key, value in (("owner", owner), ("queue", queue)) if value]
    where = " AND ".join(filters)
    part = text.casefold()
    values = {"text": text, "part": part, "number": job_number(text)}
    values |= {"owner": owner, "queue": queue}
    with database.reading() as reader:
        # The matches come from indexes alone, since the rows of the table are large.
        matches = f"SELECT number FROM jobs WHERE {where}"
        if text:
            named = f"FROM jobs INDEXED BY jobs_by_name WHERE {where}"
            # The databases' own function is much faster, but knows only ASCII.
            matches = f"SELECT number {named} AND instr(lower(name), :part) > 0"
            if not (text.isascii() and text.isprintable()):
                rows = reader.stream(f"SELECT number, name {named}", **values)
                found = (f"{number:d}" for number, name in rows if part in (name or "").casefold())
                matches = f"SELECT number FROM jobs WHERE number IN ({', '.join(found) or 'NULL'})"
            matches += (
                " UNION ALL SELECT number FROM jobs "
                "WHERE (number = :number OR id = :text OR sweep = :text) "
                f"AND {' AND '.join(f'+{each}' for each in filters)}"
            )
        query = f"SELECT id FROM jobs WHERE number IN ({matches}) ORDER BY number DESC"
        if _ENDED.issuperset(states):
            is_narrowed = text or owner or queue or set(states) != _ENDED
            query = (
                "SELECT id FROM jobs INDEXED BY jobs_by_end WHERE end_s IS NOT NULL "
                + (f"AND +number IN ({matches}) " if is_narrowed else "")
                + "ORDER BY end_s DESC, number DESC"
            )
        query += f" LIMIT {MAX_INTEGER if limit is None else limit:d} OFFSET {offset:d}"
        return [id for (id,) in reader.stream(query, **values)]


def checkpoints_elsewhere(database: Database) -> list[str]:
    """Return the ids of the jobs whose checkpoint may lie in another job's folder."""
    place = "json_extract(CAST(record AS TEXT), '$.checkpoint.place')"
    query = f"SELECT id, {place} FROM jobs WHERE instr({place}, id) = 0"
    with database.reading() as reader:
        return [job_id for job_id, place in reader.stream(query) if _JOB_ID.search(place)]
