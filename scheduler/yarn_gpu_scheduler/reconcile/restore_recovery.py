"""After a restore, holds each job until it is up to date and surely not running already."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Mapping

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.units import format_duration
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol import leases
from yarn_gpu.storage.records import SupersededError
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.backends.backend import job_id_in
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.holds import RESTORED
from yarn_gpu_scheduler.core.model.jobs import (
    Job,
    State,
)
from yarn_gpu_scheduler.core.model.transitions import transition
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.reconcile.folder_evidence import (
    FolderEvidence,
    read_evidence,
    replay,
    surely_over,
)
from yarn_gpu_scheduler.state.journal import Journal

_log = logging.getLogger(__name__)
_EVERY_S = 1.0
_JOB_ID = re.compile(r"([0-9]{1,12})-[a-z]{5}")
# Any user can make a folder of any name in job_root.
_MAX_LOST_JOBS = 1_000_000


def skip_lost_numbers(journal: Journal, stores: Stores, job_root: str) -> None:
    """Skip the numbers of the jobs that a restore lost, since a number alone names a job."""
    if not journal.last_restore.numbers_in_doubt():
        return
    try:
        names = stores.as_scheduler(job_root).names("")
    except (YarnGpuError, OSError) as error:
        _log.warning("Job numbers, but no ids, may repeat: cannot list %s: %s", job_root, error)
        return
    known = journal.last_number()
    found = {int(match[1]): match[0] for match in map(_JOB_ID.fullmatch, names) if match}
    lost = {number: found[number] for number in found if 0 < number - known <= _MAX_LOST_JOBS}
    for number in sorted(lost):
        message = "Job %s is later than the backup, so only its folder under %s is left"
        _log.warning(message, lost[number], job_root, extra={"job": lost[number]})
    journal.skip_numbers(max(lost, default=0))


class RestoreRecovery:
    """Updates each restored job from its folder, and then lets it run again."""

    def __init__(
        self, engine: Engine, stores: Stores, applications: Callable[[], Mapping[str, str]]
    ) -> None:
        self._engine, self._stores, self._applications = engine, stores, applications
        # The jobs are in order of arrival, so that the queue keeps its order as they are released.
        self._due = dict.fromkeys(job.id for job in engine.jobs.values() if job.status.restored)
        # For each fenced job: what its folder held, when it was fenced, and how long its leases
        # last.
        self._fenced: dict[str, tuple[FolderEvidence, float, float]] = {}
        engine.listeners.append(self._on_instruction)

    def _on_instruction(self, instruction: ev.Instruction) -> None:
        if isinstance(instruction, ev.SaveJob) and instruction.job.status.restored:
            self._due.setdefault(instruction.job.id)

    async def keep_checking(self) -> None:
        while True:
            await self.check()
            await asyncio.sleep(_EVERY_S)

    async def check(self) -> None:
        # A job with a live allocation is left to the core until that allocation ends.
        placed = {job.id for job, _ in self._engine.placed()} if self._due else ()
        idle = [job_id for job_id in self._due if job_id not in placed]
        if not idle:
            return
        try:
            labels = await in_thread(self._applications)
        except (YarnGpuError, OSError) as error:
            for job_id in idle:
                self._explain(job_id, f"The cluster cannot be asked what the job did: {error}")
            return
        running = {job_id_in(label): name for name, label in labels.items()}
        for job_id in idle:
            if job_id in running:
                self._explain(
                    job_id,
                    f"The job still runs as {running[job_id]}, which the backup does not show. "
                    "Its state follows when that ends or is killed.",
                )
                continue
            try:
                await self._check(job_id)
            except (YarnGpuError, OSError) as error:
                self._explain(job_id, f"The job's folder cannot be checked: {error}")
                if job_id not in self._engine.jobs:
                    # It has ended, and is checked again if it is resumed.
                    self._due.pop(job_id, None)
                    self._fenced.pop(job_id, None)

    async def _check(self, job_id: str) -> None:
        job, task = self._engine.job(job_id), self._engine.task(job_id)
        if job_id not in self._fenced:
            known = (job.last_allocation_number, len(job.attempts))
            folder = await in_thread(self._stores.folder_of, task)
            evidence = await in_thread(read_evidence, folder, *known)
            wait_s = 0.0
            if not surely_over(job, evidence):
                wait_s = leases.fenced_ranks_gone_s(await in_thread(folder.records.last_silence_s))
                # This is `claim` and not `fence`: the job is held, so a master that claims the
                # next allocation meanwhile is one that the journal lacks, and must be ended too.
                with contextlib.suppress(SupersededError):
                    await in_thread(folder.records.claim, evidence.allocation + 1)
            self._fenced[job_id] = (evidence, self._engine.clock.now_s(), wait_s)
        evidence, fenced_s, wait_s = self._fenced[job_id]
        if self._engine.clock.now_s() < fenced_s + wait_s:
            wait = format_duration(wait_s)
            self._explain(job_id, f"The job waits {wait}, until its last ranks are surely gone.")
        else:
            del self._fenced[job_id], self._due[job_id]
            self._release(self._engine.job(job_id), self._engine.task(job_id), evidence)

    def _release(self, job: Job, task: Task, evidence: FolderEvidence) -> None:
        job.status.restored = False
        if job.reason == RESTORED:
            job.status.reason = job.status.message = ""
        replay(job, evidence, self._engine.clock.now_s())
        if evidence.revision > task.revision:
            task.revision = evidence.revision + 1
            if job.state == State.PENDING:
                message = (
                    "The scheduler was restored, and has lost the changes with which the job was "
                    f"resumed since. Give them again to `yarn-gpu resume {job.id}`."
                )
                transition(job, State.SUSPENDED, RESTORED, message)
        self._engine.handle(ev.JobCaughtUp(job), task)

    def _explain(self, job_id: str, cause: str) -> None:
        job, message = self._engine.jobs.get(job_id), f"The scheduler was restored. {cause}"
        if job and job.state == State.PENDING and job.message != message:
            transition(job, State.PENDING, RESTORED, message)
            self._engine.handle(ev.JobCaughtUp(job))
