"""The scheduler's durable record of its jobs and nodes, in either database."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.references import is_number
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model.jobs import Job, State
from yarn_gpu_scheduler.core.model.node_health import NodeHealth
from yarn_gpu_scheduler.state.clock_records import ClockRecords
from yarn_gpu_scheduler.state.database import schema
from yarn_gpu_scheduler.state.database.base import MAX_INTEGER, Database
from yarn_gpu_scheduler.state.database.errors import decoding
from yarn_gpu_scheduler.state.database.sqlite import SqliteDatabase
from yarn_gpu_scheduler.state.journal_records import decode_job, encode_job
from yarn_gpu_scheduler.state.last_restore import LastRestore
from yarn_gpu_scheduler.state.marks import Marks
from yarn_gpu_scheduler.state.notices import Notices
from yarn_gpu_scheduler.state.usage import write_usage

# How many of the newest jobs a scheduler reads when it starts, besides the unfinished ones.
# It is bounded so that a long history does not slow the start.
RECENT_JOBS = 1000
_CACHED_TASKS = 2000
_MAX_CACHED_TASK_BYTES = 16 << 10


class PrunedFolder(NamedTuple):
    """The folder of a pruned or deleted job, which has yet to be removed."""

    job_id: str
    owner: str
    url: str


class Journal:
    """Stores the jobs, their history and usage, and the nodes' drains and health.

    Its queries use indexes, so a long history of finished jobs does not slow them.
    """

    def __init__(self, source: Database | Path) -> None:
        """`source` is an open database, or the path of a SQLite file."""
        self.database = self._db = SqliteDatabase(source) if isinstance(source, Path) else source
        self.notices, self.clock = Notices(self._db), ClockRecords(self._db)
        self.last_restore, self._marks = LastRestore(self._db), Marks(self._db)
        # By number, the records that `add` has written and `save` need not write again.
        self._added: dict[int, bytes] = {}
        self._cached_tasks: dict[str, bytes] | None = None
        try:
            # An older scheduler may be active on a shared database, so an upgrade needs the lease.
            if not (self._db.is_shared and self._db.format()):
                self.upgrade()
        except BaseException:
            self._db.close()
            raise

    def upgrade(self) -> None:
        schema.upgrade(self._db, self._check_records)

    def close(self) -> None:
        self._db.close()

    def begin_term(self) -> None:
        """Call it on getting the lease. From then on, no other scheduler writes."""
        # Each description of a job needs its task, which would be a round trip to the database.
        self._cached_tasks = {} if self._db.is_shared else None
        self.upgrade()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits everything that the block writes, or nothing, when the block ends."""
        try:
            with self._db.transaction():
                yield
        except BaseException:
            if self._cached_tasks:
                self._cached_tasks.clear()
            raise

    def add(self, job: Job, task: Task, request_id: str) -> None:
        record = self._added[job.number] = encode_job(job)
        self._db.write(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(job.number, job.id, job.owner, request_id or None, job.state.value, record),
            *(job.status.end_s, *_name_and_queue(task), job.sweep.id if job.sweep else None),
        )
        serialized = task.SerializeToString()
        self._db.write("INSERT INTO tasks VALUES (?, ?)", job.id, self._db.seal(serialized))
        self._cache_task(job.id, serialized)

    def replace_task(self, task: Task) -> None:
        stored = self._db.seal(task.SerializeToString())
        self._db.write("UPDATE tasks SET task = ? WHERE job_id = ?", stored, task.job_id)
        self._cache_task(task.job_id, None)
        update = "UPDATE jobs SET name = ?, queue = ? WHERE id = ?"
        self._db.write(update, *_name_and_queue(task), task.job_id)

    def save(self, job: Job, event: str, now_s: float) -> None:
        if (record := encode_job(job)) != self._added.pop(job.number, None):
            self._write_record(job, record)
        write_usage(self._db, job)
        self._db.write(
            "INSERT INTO history VALUES (?, ?, ?, ?, ?)",
            *(job.number, now_s, event, job.state.value, job.reason),
        )

    def _write_record(self, job: Job, record: bytes) -> None:
        self._db.write("UPDATE jobs SET record = ? WHERE number = ?", record, job.number)
        # SQLite rewrites the indexes of a column that is set, even to the value that it has.
        self._db.write(
            "UPDATE jobs SET state = :state, end_s = :end_s WHERE number = :number "
            "AND (state != :state OR coalesce(end_s, -1) != coalesce(CAST(:end_s AS FLOAT), -1))",
            state=job.state.value,
            end_s=job.status.end_s,
            number=job.number,
        )

    def _check_records(self) -> None:
        """Reads the records that a scheduler needs in order to start."""
        self.unfinished()
        self.finished(RECENT_JOBS)

    def save_drain(self, node: str, reason: str) -> None:
        """Records that the node is drained. An empty reason undrains it."""
        self._db.write("DELETE FROM drains WHERE node = ?", node)
        if reason:
            self._db.write("INSERT INTO drains VALUES (?, ?)", node, reason)

    def drains(self) -> dict[str, str]:
        return dict(self._rows("SELECT node, reason FROM drains"))

    def save_health(self, node: str, health: NodeHealth | None) -> None:
        self._db.write("DELETE FROM health WHERE node = ?", node)
        if health:
            record = msgspec.json.encode(health)
            self._db.write("INSERT INTO health VALUES (?, ?)", node, record)

    def health(self) -> dict[str, NodeHealth]:
        rows = self._rows("SELECT node, record FROM health")
        with decoding(self._db.name):
            return {node: msgspec.json.decode(record, type=NodeHealth) for node, record in rows}

    def last_event_s(self) -> float:
        rows = self._rows("SELECT time FROM history ORDER BY rowid DESC LIMIT 1")
        return float(rows[0][0]) if rows else 0

    def last_state(self, job: Job) -> State | None:
        """Returns the state in which the job was last saved, or None for a new job."""
        query = "SELECT state FROM history WHERE job = ? ORDER BY rowid DESC LIMIT 1"
        return next((State(state) for (state,) in self._rows(query, job.number)), None)

    def last_number(self) -> int:
        """Returns the highest job number that is known to have been given out."""
        ((highest,),) = self._rows("SELECT coalesce(max(number), 0) FROM jobs")
        return max(int(highest), self._marks.get("last_number") or 0)

    def skip_numbers(self, up_to: int) -> None:
        """Keeps new jobs off the numbers of the jobs that a restore has lost."""
        with self.transaction():
            self._marks.set("last_number", max(up_to, self.last_number()))
            self.last_restore.end_doubt_about_numbers()

    def job(self, id_or_number: str) -> Job | None:
        if (number := job_number(id_or_number)) is not None:
            return next(iter(self._jobs("number = ?", number)), None)
        return next(iter(self._jobs("id = ?", id_or_number)), None)

    def named(self, owner: str, name: str) -> Job | None:
        """Returns the owner's newest job of this name."""
        found = self._jobs("owner = ? AND name = ? ORDER BY number DESC LIMIT 1", owner, name)
        return next(iter(found), None)

    def sweep_jobs(self, sweep_id: str) -> list[str]:
        """Returns the ids of the sweep's jobs, oldest first."""
        rows = self._rows("SELECT id FROM jobs WHERE sweep = ? ORDER BY number", sweep_id)
        return [job_id for (job_id,) in rows]

    def sweep_states(self, sweep_id: str) -> Counter[State]:
        query = "SELECT state, count(*) FROM jobs WHERE sweep = ? GROUP BY +state"
        return Counter({State(state): count for state, count in self._rows(query, sweep_id)})

    def sweep_ended_before(self, sweep_id: str, end_s: float) -> bool:
        query = "SELECT 1 FROM jobs WHERE sweep = ? AND (end_s IS NULL OR +end_s >= ?) LIMIT 1"
        return not self._rows(query, sweep_id, end_s)

    def requested(self, owner: str, request_id: str) -> Job | None:
        # Asked for equality, PostgreSQL may pick another index of owners and read all their jobs.
        query = (
            "SELECT number, owner = :owner AND request_id = :request FROM jobs "
            "WHERE (owner, request_id) >= (:owner, :request) ORDER BY owner, request_id LIMIT 1"
        )
        for number, is_equal in self._db.rows(query, owner=owner, request=request_id):
            if is_equal:
                return self._jobs("number = ?", number)[0]
        return None

    def unfinished(self) -> list[Job]:
        states = (state.value for state in State if not state.ended)
        jobs = (job for state in states for job in self._jobs("state = ?", state))
        return sorted(jobs, key=lambda job: -job.number)

    def finished(self, limit: int) -> list[Job]:
        """Returns the finished jobs among the newest `limit` jobs."""
        newest = self.newest((), limit=limit)
        return [job for job in newest if job.state.ended]

    def newest(
        self,
        states: Collection[str],
        *,
        limit: int,
        before: int = MAX_INTEGER,
        owner: str | None = None,
        name: str = "",
        queue: str = "",
        sweep: str = "",
    ) -> list[Job]:
        """Returns the newest jobs that match. An empty filter, or empty `states`, matches all."""
        # The first filter that is given picks the index, so the most selective comes first.
        filters = {"sweep": sweep, "name": name, "queue": queue, "owner": owner}
        given = {column: value for column, value in filters.items() if value}
        table = f"jobs INDEXED BY jobs_by_{next(iter(given), 'state')}"
        where = "".join(f"{column} = ? AND " for column in given) + "state = ? AND number < ?"
        # Each state has its own query, because one query for several would sort all their jobs.
        query = f"SELECT number FROM {table} WHERE {where} ORDER BY 1 DESC LIMIT ?"
        numbers = [
            number
            for state in set(states or State)
            for (number,) in self._rows(query, *given.values(), str(state), before, limit)
        ]
        chosen = ", ".join(map(str, sorted(numbers, reverse=True)[:limit]))
        return self._jobs(f"number IN ({chosen}) ORDER BY number DESC") if chosen else []

    def task(self, job_id: str) -> Task:
        if self._cached_tasks and (serialized := self._cached_tasks.get(job_id)):
            return self._task(serialized)
        for (stored,) in self._rows("SELECT task FROM tasks WHERE job_id = ?", job_id):
            self._cache_task(job_id, serialized := self._db.unseal(stored))
            return self._task(serialized)
        raise YarnGpuError(f"Job {job_id} has been deleted or pruned.", reason="JOB_NOT_FOUND")

    def unfinished_tasks(self) -> list[Task]:
        query = "SELECT task FROM jobs JOIN tasks ON job_id = id WHERE state = ?"
        states = (state.value for state in State if not state.ended)
        rows = (row for state in states for row in self._rows(query, state))
        return [self._task(self._db.unseal(stored)) for (stored,) in rows]

    def _task(self, serialized: bytes) -> Task:
        with decoding(self._db.name):
            return Task.FromString(serialized)

    def _cache_task(self, job_id: str, serialized: bytes | None) -> None:
        if (cache := self._cached_tasks) is None:
            return
        cache.pop(job_id, None)
        if serialized and len(serialized) <= _MAX_CACHED_TASK_BYTES:
            cache[job_id] = serialized
        if len(cache) > _CACHED_TASKS:
            del cache[next(iter(cache))]

    def ended_before(
        self, end_s: float, *, after: tuple[float, int], limit: int
    ) -> list[tuple[float, int, str]]:
        """Returns the end time, number and id of jobs that ended before `end_s`, oldest first.

        `after` is where the last page stopped.
        """
        query = (
            "SELECT end_s, number, id FROM jobs WHERE end_s < ? AND (end_s, number) > (?, ?) "
            "ORDER BY end_s, number LIMIT ?"
        )
        return self._rows(query, end_s, *after, limit)

    def forget(self, jobs: Collection[Job]) -> list[PrunedFolder]:
        """Deletes the jobs, and notes their folders for removal.

        Their usage stays, and their numbers are not reused. A sweep's folder goes with its last
        job.
        """
        folders = []
        with self.transaction():
            self._marks.set("last_number", self.last_number())
            for job in jobs:
                task = self.task(job.id)
                folders.append(PrunedFolder(job.id, job.owner, task.folder))
                self._db.write("DELETE FROM tasks WHERE job_id = ?", job.id)
                self._cache_task(job.id, None)
                self._db.write("DELETE FROM history WHERE job = ?", job.number)
                self._db.write("DELETE FROM jobs WHERE number = ?", job.number)
                if job.sweep and task.sweep_folder and not self.sweep_jobs(job.sweep.id):
                    folders.append(PrunedFolder(job.sweep.id, job.owner, task.sweep_folder))
            for folder in folders:
                self._db.write("INSERT INTO pruned_folders VALUES (?, ?, ?)", *folder)
        return folders

    def pruned_folders(self, *, after: str, limit: int) -> list[PrunedFolder]:
        query = "SELECT * FROM pruned_folders WHERE job_id > ? ORDER BY job_id LIMIT ?"
        return [PrunedFolder(*row) for row in self._rows(query, after, limit)]

    def folders_removed(self, job_ids: Collection[str]) -> None:
        with self.transaction():
            for job_id in job_ids:
                self._db.write("DELETE FROM pruned_folders WHERE job_id = ?", job_id)

    def _jobs(self, where: str, *values: object) -> list[Job]:
        rows = self._rows(f"SELECT record FROM jobs WHERE {where}", *values)
        with decoding(self._db.name):
            return [decode_job(record, self._db.name) for (record,) in rows]

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self._db.rows(query, *values)


def job_number(text: str) -> int | None:
    """Returns the number that a text is, if a job could have it."""
    digits = text.lstrip("0")
    return int(digits) if is_number(digits) and len(digits) < len(str(MAX_INTEGER)) else None


def _name_and_queue(task: Task) -> tuple[str, str]:
    return task.spec.name, task.spec.queue
