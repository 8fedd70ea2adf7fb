"""Which jobs need the files of which others. Pruning and `delete` both ask here."""

import re
from collections import defaultdict

from yarn_gpu.base.threads import in_thread
from yarn_gpu.protocol.references import sweep_id_from
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.holds import awaited_copy
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.job_search import checkpoints_elsewhere

_JOB_OR_SWEEP_ID = re.compile(r"(?:sweep-)?(?<![0-9])[0-9]+-[a-z]{5}")


class Dependents:
    """Finds the jobs that would miss a job's folder.

    An unfinished job uses every job and sweep whose id it mentions: it may read that folder, wait
    for that job, or have yet to copy its checkpoint. An ended job uses only the folder in which its
    own checkpoint lies.
    """

    def __init__(self, engine: Engine, database: Database) -> None:
        self._engine, self._database = engine, database
        # The ids that each job uses, and the jobs that use each id.
        self._used_by: dict[str, set[str]] = {}
        self._dependents_of: dict[str, set[str]] = defaultdict(set)
        # Reading a spec is slow, so these unfinished jobs are read only when somebody asks.
        self._unread = set(engine.jobs)
        self._has_loaded = False
        engine.listeners.append(self._on_instruction)

    async def load(self) -> None:
        """Read the jobs that ended before the scheduler started. Call it before `of`."""
        if not self._has_loaded:
            for job_id in await in_thread(checkpoints_elsewhere, self._database):
                if job := self._engine.find(job_id):
                    self._note(job)
            self._has_loaded = True

    def of(self, job: Job) -> list[str]:
        """Return the ids of the other jobs that use this job's files, in order."""
        while self._unread:
            dependent = self._engine.job(self._unread.pop())
            spec = self._engine.task(dependent.id).spec
            self._index(dependent.id, f"{spec} {_place_of(dependent)} {awaited_copy(dependent)}")
        found = {each for name in _names_of(job) for each in self._dependents_of.get(name, ())}
        return sorted(found - {job.id})

    def is_being_copied(self, job: Job) -> bool:
        """Whether a checkpoint is on its way from this job or to it."""
        copying = _JOB_OR_SWEEP_ID.findall(" ".join(self._engine.copies))
        return not _names_of(job).isdisjoint(copying)

    def forget(self, job_id: str) -> None:
        self._index(job_id, "")

    def _on_instruction(self, instruction: ev.Instruction) -> None:
        if isinstance(instruction, ev.SaveJob):
            self._note(instruction.job)

    def _note(self, job: Job) -> None:
        if job.state.ended:
            self._unread.discard(job.id)
            self._index(job.id, _place_of(job))
        else:
            self._unread.add(job.id)

    def _index(self, dependent: str, text: str) -> None:
        for name in self._used_by.pop(dependent, ()):
            self._dependents_of[name].remove(dependent)
            if not self._dependents_of[name]:
                del self._dependents_of[name]
        for name in set(_JOB_OR_SWEEP_ID.findall(text)) - {dependent}:
            self._used_by.setdefault(dependent, set()).add(name)
            self._dependents_of[name].add(dependent)


def _names_of(job: Job) -> set[str]:
    """Return the ids by which others can name the job: its own, and that of its sweep."""
    return {job.id, job.sweep.id if job.sweep else sweep_id_from(job.id)}


def _place_of(job: Job) -> str:
    return job.status.checkpoint.place if job.status.checkpoint else ""
