"""Writes job folders in the background. A submit does not wait for that; a launch does."""

import asyncio
import logging
from collections.abc import Callable

from yarn_gpu.base.threads import in_thread
from yarn_gpu.spec import JobSpec
from yarn_gpu.storage.job_folder import snapshot_folder
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.spool import Spool

_log = logging.getLogger(__name__)
# A large backlog is written at a limited rate. At full speed it would take half of the scheduler's
# CPU time from its calls, and a launch writes its own folder in any case.
_LARGE_BACKLOG = 100
_MAX_FOLDERS_A_SECOND = 20
# A folder's URL, and the revision of the spec or the id of the snapshot that is written to it.
_Write = tuple[str, int | str]


class JobFolders:
    """Creates each job's folder, with its frozen spec and its snapshot."""

    def __init__(self, engine: Engine, spool: Spool, stores: Stores) -> None:
        self._stores = stores
        self._engine = engine
        self._spool = spool
        self._unwritten: asyncio.Queue[str] = asyncio.Queue()
        self._writing: dict[_Write, asyncio.Future[None]] = {}

    def write_soon(self, job_id: str) -> None:
        self._unwritten.put_nowait(job_id)

    async def write(self, job_id: str) -> None:
        """Returns once the folder is whole, and the job's snapshot is stored."""
        task, owner = self._engine.task(job_id), self._engine.job(job_id).owner
        await self._once((task.folder, task.revision), lambda: self._create(task, owner))
        if self._engine.find(job_id):
            await self._store_snapshot(task)

    async def until_idle(self, job_id: str) -> None:
        """Returns once no write is under way that could bring back the job's folder."""
        task = self._engine.task(job_id)
        own = (task.folder, task.sweep_folder)
        while writes := [write for (url, _), write in self._writing.items() if url in own]:
            await asyncio.wait(writes)

    async def _write_in_background(self, job_id: str) -> None:
        if not self._engine.find(job_id):
            return
        task = self._engine.task(job_id)
        if task.sweep_folder and self._engine.job(job_id).state.ended:
            # A resume would write the folder, but may come after the spool has lost the snapshot.
            await self._store_snapshot(task)
        else:
            await self.write(job_id)

    async def _store_snapshot(self, task: Task) -> None:
        def store() -> None:
            if archive := self._spool.snapshot(task.snapshot_id):
                folder = self._stores.snapshot_folder_of(task, task.snapshot_id)
                if folder.url != task.folder:
                    # This also refuses a folder that another user has made under that name.
                    folder.store.make_folder(0o700)
                folder.add_snapshot(task.snapshot_id, archive)

        await self._once((snapshot_folder(task, task.snapshot_id), task.snapshot_id), store)

    async def _once(self, key: _Write, write: Callable[[], None]) -> None:
        """Run `write` in a thread, or wait for the one that is running under the same key."""
        if key not in self._writing:
            self._writing[key] = asyncio.ensure_future(in_thread(write))
            self._writing[key].add_done_callback(lambda _: self._writing.pop(key))
        await asyncio.shield(self._writing[key])

    def _create(self, task: Task, owner: str) -> None:
        self._stores.folder_of(task).create(task, owner, JobSpec.from_proto(task.spec).to_dict())

    async def keep_writing(self) -> None:
        while True:
            if self._unwritten.qsize() > _LARGE_BACKLOG:
                await asyncio.sleep(1 / _MAX_FOLDERS_A_SECOND)
            job_id = await self._unwritten.get()
            try:
                await self._write_in_background(job_id)
            except Exception as error:  # One job's folder must not stop the scheduler.
                _log.warning(
                    "Job %s: its folder is left for its launch to write: %s", job_id, error
                )
