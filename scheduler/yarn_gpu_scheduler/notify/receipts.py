"""Records each delivered notice as an empty file, a receipt, in its job's folder.

A scheduler that was restored from a backup sees jobs end a second time. The receipts keep it from
sending their notices again.
"""

import asyncio
import contextlib
import hashlib
import logging
import re

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.notices import Notice

_log = logging.getLogger(__name__)
_FOLDER = "notices"
_NAME = re.compile(r"(\w+-\w+-\w+)-([0-9]{1,12})-([0-9]{1,15})")
_TIMEOUT_S = 30.0
_MAX_WRITES_AT_ONCE = 4


class Receipts:
    """Writes and looks up receipts. If the store is down, a notice may repeat but is not lost."""

    def __init__(self, engine: Engine, stores: Stores, lost: tuple[float, float] | None) -> None:
        """After a restore, `lost` has the backup's wall time and the restore's scheduler time."""
        self._engine, self._stores, self._lost = engine, stores, lost
        self._slots = asyncio.Semaphore(_MAX_WRITES_AT_ONCE)

    async def write(self, notice: Notice) -> None:
        name = f"{_kind(notice)}-{notice.allocations}-{int(1000 * self._engine.clock.now_s())}"

        def create(task: Task) -> None:
            store = self._stores.folder_of(task).store
            store.make_folder(0o700)
            store.create(f"{_FOLDER}/{name}", b"")

        try:
            async with self._slots, asyncio.timeout(_TIMEOUT_S):
                if job_id := self._job_with_receipt(notice):
                    await in_thread(create, self._engine.task(job_id))
        except (YarnGpuError, OSError) as error:
            _log.warning("%s: cannot note that a notice was sent: %r", notice.about, error)

    async def was_sent_before_restore(self, notice: Notice) -> bool:
        if not self._lost or not (job_id := self._job_with_receipt(notice)):
            return False
        backup_wall_s, restore_s = self._lost
        if self._engine.job(job_id).submit_s > restore_s:
            return False
        since_s = min(self._engine.clock.from_wall_s(backup_wall_s), notice.made_s)
        task, names = self._engine.task(job_id), []
        with contextlib.suppress(YarnGpuError, OSError):
            listing = in_thread(lambda: self._stores.folder_of(task).store.names(_FOLDER))
            names = await asyncio.wait_for(listing, _TIMEOUT_S)
        return any(
            match[1] == _kind(notice)
            and int(match[2]) >= notice.allocations
            and since_s <= int(match[3]) / 1000 <= restore_s
            for match in filter(None, map(_NAME.fullmatch, names))
        )

    def _job_with_receipt(self, notice: Notice) -> str:
        """Return the job whose folder has the receipt, or "" if it has been deleted."""
        content = notice.content
        ids = self._engine.sweep_jobs(content.sweep_id) if content.sweep_id else [content.job_id]
        return next((job_id for job_id in ids if self._engine.find(job_id)), "")


def _kind(notice: Notice) -> str:
    receiver = hashlib.sha256(notice.receiver.encode()).hexdigest()[:8]
    return f"{notice.content.event}-{notice.content.state}-{receiver}"
