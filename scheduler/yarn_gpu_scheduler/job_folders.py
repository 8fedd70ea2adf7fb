"""Writes job folders in the background. A submit does not wait for that; a launch does."""

import asyncio
import logging

from yarn_gpu.spec import JobSpec
from yarn_gpu.threads import in_thread
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.service import Service
from yarn_gpu_scheduler.spool import Spool
from yarn_gpu_scheduler.stores import folder_of

_log = logging.getLogger(__name__)
# A folder costs several times what its submit does, so a burst of submits goes first.
_BURST = 32
_REST_S = 0.2
_MOST_RESTS = 5


class JobFolders:
    def __init__(self, service: Service, spool: Spool) -> None:
        self._service = service
        self._spool = spool
        self._unwritten: asyncio.Queue[str] = asyncio.Queue()
        self._writing: dict[tuple[str, int], asyncio.Future[None]] = {}

    def write_soon(self, job_id: str) -> None:
        self._unwritten.put_nowait(job_id)

    async def write(self, job_id: str) -> None:
        """Returns once the folder is whole."""
        task = self._service.journal.task(job_id)
        if (key := (job_id, task.revision)) not in self._writing:
            owner = self._service.job(job_id).owner
            self._writing[key] = asyncio.ensure_future(in_thread(self._write, task, owner))
            self._writing[key].add_done_callback(lambda _: self._writing.pop(key))
        await asyncio.shield(self._writing[key])

    def _write(self, task: Task, owner: str) -> None:
        folder = folder_of(task)
        folder.create(task, owner, JobSpec.from_proto(task.spec).to_dict())
        if archive := self._spool.snapshot(task.snapshot_id):
            folder.add_snapshot(task.snapshot_id, archive)

    async def keep_writing(self) -> None:
        while True:
            job_id = await self._unwritten.get()
            try:
                await self.write(job_id)
            except Exception as error:  # One job's folder must not stop the scheduler.
                _log.warning(
                    "Job %s: its folder is left for its launch to write: %s", job_id, error
                )
            if self._unwritten.qsize() >= _BURST:
                await self._rest()

    async def _rest(self) -> None:
        for _ in range(_MOST_RESTS):
            before = self._unwritten.qsize()
            await asyncio.sleep(_REST_S)
            if self._unwritten.qsize() == before:
                return
