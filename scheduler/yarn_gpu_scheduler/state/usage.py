"""The journal's table of the GPUs that each attempt has held. It outlasts the jobs' records."""

from collections.abc import Iterator

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.shares import Use
from yarn_gpu_scheduler.state.database.base import Database

# Use that is older than this many half-lives counts for less than a thousandth.
_HALF_LIVES_READ = 10
_ENDED_USES = "SELECT owner, gpus, start_s, end_s FROM usage WHERE end_s > ?"


def write_usage(database: Database, job: Job) -> None:
    """Record the starts and ends of the job's attempts that the table does not have yet."""
    if not job.attempts:
        return
    ((last_ended,),) = database.rows(
        "SELECT coalesce(max(attempt), 0) FROM usage WHERE job = ? AND +end_s IS NOT NULL",
        job.number,
    )
    for attempt in job.attempts[last_ended:]:
        database.write(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (job, attempt) "
            "DO UPDATE SET end_s = excluded.end_s WHERE excluded.end_s IS NOT NULL",
            *(job.number, attempt.number, job.owner, job.request.queue, attempt.gpu_count),
            *(attempt.start_s, attempt.end_s),
        )


def ended_uses(database: Database, half_life_s: float, now_s: float) -> Iterator[Use]:
    """Yield the ended attempts that still count for a share."""
    since_s = now_s - _HALF_LIVES_READ * half_life_s
    with database.reading() as reader:
        yield from map(Use._make, reader.stream(_ENDED_USES, since_s))


def recent_uses(database: Database, half_life_s: float, now_s: float) -> Iterator[Use]:
    """Yield the attempts that count for a share, running ones too. Any thread may call it."""
    running = "SELECT owner, gpus, start_s, ? FROM usage WHERE end_s IS NULL"
    since_s = now_s - _HALF_LIVES_READ * half_life_s
    with database.reading() as reader:
        rows = reader.stream(f"{_ENDED_USES} UNION ALL {running}", since_s, now_s)
        yield from map(Use._make, rows)
