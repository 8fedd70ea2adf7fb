"""The copies of a checkpoint that `submit --from` makes.

They are made before the jobs exist or, for jobs that wait for `after`, once that is met.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence

from yarn_gpu.base.threads import in_thread, start_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.references import is_sweep_id
from yarn_gpu.storage.checkpoints.content import CheckpointContent
from yarn_gpu.storage.store import OutageError
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.access.references import References
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.holds import COPYING_CHECKPOINT, awaited_copy, awaited_ends
from yarn_gpu_scheduler.core.model.jobs import EndReason, Job, State
from yarn_gpu_scheduler.core.model.transitions import finish, transition
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.checkpoints import Checkpoints
from yarn_gpu_scheduler.submit.job_sources import check_has_best_checkpoint, check_has_best_job

_log = logging.getLogger(__name__)
_Copies = list[tuple[Task, concurrent.futures.Future[None]]]
_RETRY_S = 5
# One job's end can release hundreds of others, and each copy takes a thread.
_MAX_COPIES_AT_ONCE = 16


class CheckpointCopier:
    """Finds the checkpoints that jobs start from, and copies those that waited for `after`.

    A `source` is the id of a job, or of a sweep, which stands for its best job.
    """

    def __init__(self, engine: Engine, checkpoints: Checkpoints) -> None:
        self._engine, self._checkpoints = engine, checkpoints
        self._references = References(engine)
        # The ids of the jobs that wait for a copy, by the id of their sweep or their own. A sweep's
        # jobs get their copies one after another.
        self._due: dict[str, dict[str, None]] = {}
        self._new_submits: asyncio.Queue[str] = asyncio.Queue()
        self._slots = asyncio.Semaphore(_MAX_COPIES_AT_ONCE)
        for job in engine.jobs.values():
            self._note(job)
        engine.listeners.append(self._on_instruction)

    async def find(self, source: str, name: str) -> CheckpointContent:
        task = self._engine.task(self._references.origin_job(source).id)
        return await in_thread(self._checkpoints.open, task, name)

    def check_can_exist(self, source: str, name: str) -> None:
        """Refuse at submit a checkpoint that is sure to be missing after the wait."""
        job_id = self._engine.sweep_jobs(source)[0] if is_sweep_id(source) else source
        if is_sweep_id(source):
            check_has_best_job(source, self._engine.job(job_id))
        if name == "best":
            advice = "Leave out `:best` to take its last one."
            check_has_best_checkpoint(f"Job {job_id}", self._engine.task(job_id), advice)

    async def keep_copying(self) -> None:
        """Make the copies. Each submit gets its own task, so a large copy delays no other."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._copy_for_submit(await self._new_submits.get()))

    def _on_instruction(self, instruction: ev.Instruction) -> None:
        if isinstance(instruction, ev.SaveJob):
            self._note(instruction.job)

    def _note(self, job: Job) -> None:
        if _is_due(job):
            submit = job.sweep.id if job.sweep else job.id
            if submit not in self._due:
                self._new_submits.put_nowait(submit)
            self._due.setdefault(submit, {})[job.id] = None

    async def _copy_for_submit(self, submit: str) -> None:
        due, origin = self._due[submit], None
        while due:
            job_id = next(iter(due))
            del due[job_id]
            try:
                async with self._slots:
                    if not (job := self._due_job(job_id)):
                        continue
                    with self._engine.copying(job.id):
                        origin = await self._copy(job, origin)
            except OutageError as error:
                self._explain_outage(job_id, error)
                due[job_id] = None
                await asyncio.sleep(_RETRY_S)
            except Exception as error:  # One job's checkpoint must not stop the scheduler.
                if not isinstance(error, YarnGpuError | OSError):
                    _log.exception("Job %s: its checkpoint could not be copied", job_id)
                self._fail(job_id, error)
            else:
                self._release(job_id)
        del self._due[submit]

    async def _copy(self, job: Job, origin: CheckpointContent | None) -> CheckpointContent | None:
        """Copy the checkpoint and return it, so that a sweep's next job can get the same one."""
        task, source = self._engine.task(job.id), awaited_copy(job)
        # The scheduler may have stopped after the copy, or been restored from before it.
        kept = await in_thread(self._checkpoints.kept, task)
        if kept or job.allocations:
            return origin
        origin = origin or await self.find(source, task.from_checkpoint)
        while True:
            try:
                await in_thread(self._checkpoints.copy_origin, task, origin)
                return origin
            except YarnGpuError:
                # If the other job still runs, it may have replaced that checkpoint meanwhile.
                tried, origin = origin, await self.find(source, task.from_checkpoint)
                if origin == tried:
                    raise

    def _due_job(self, job_id: str) -> Job | None:
        """Return the job if it still waits for its copy. Its owner may have stopped it."""
        job = self._engine.jobs.get(job_id)
        return job if job and _is_due(job) else None

    def _release(self, job_id: str) -> None:
        if job := self._due_job(job_id):
            job.status.after = ()
            transition(job, State.PENDING)
            self._engine.handle(ev.JobCaughtUp(job))

    def _fail(self, job_id: str, error: Exception) -> None:
        if job := self._due_job(job_id):
            message = (
                f"It could not get the checkpoint that `--from` named. {str(error).rstrip('.')}. "
                f"To try again, run `yarn-gpu resume {job_id}`."
            )
            finish(
                job, State.FAILED, EndReason.CHECKPOINT_FAILED, message, self._engine.clock.now_s()
            )
            self._engine.handle(ev.JobCaughtUp(job))

    def _explain_outage(self, job_id: str, error: OutageError) -> None:
        message = f"The copy failed, and will be tried again: {error}"
        if (job := self._due_job(job_id)) and job.message != message:
            transition(job, State.PENDING, COPYING_CHECKPOINT, message)
            self._engine.handle(ev.JobCaughtUp(job))


def _is_due(job: Job) -> bool:
    """Whether only its copy is missing. A restored job is first checked, as it may have run."""
    waits_for_copy_alone = bool(job.status.after) and not awaited_ends(job)
    return waits_for_copy_alone and job.state == State.PENDING and not job.status.restored


@contextlib.asynccontextmanager
async def copied(
    checkpoints: Checkpoints,
    origin: CheckpointContent,
    tasks: Sequence[Task],
    is_queued: Callable[[], object],
) -> AsyncIterator[None]:
    """Copy `origin` into each job's folder, and remove those unless the block queues the jobs.

    Pruning would never find a folder that has no job.
    """
    copies: _Copies = []
    try:
        for task in tasks:
            copies.append((task, copy := start_thread(checkpoints.copy_origin, task, origin)))
            await asyncio.wrap_future(copy)
        yield
    finally:
        if not is_queued():
            start_thread(_discard, checkpoints, copies)


def _discard(checkpoints: Checkpoints, copies: _Copies) -> None:
    for task, copy in copies:
        # If the caller hung up, a copy may still be under way.
        concurrent.futures.wait([copy])
        try:
            checkpoints.discard_copy(task)
        except (YarnGpuError, OSError) as error:
            _log.warning("Cannot remove %s, which belongs to no job: %s", task.folder, error)
