"""The copies of a checkpoint that `submit --from` makes before its jobs exist."""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.threads import start_thread
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.checkpoints import Checkpoints
from yarn_gpu_scheduler.stores import folder_of

_log = logging.getLogger(__name__)
_Copies = list[tuple[Task, concurrent.futures.Future[None]]]


@contextlib.asynccontextmanager
async def copied(
    checkpoints: Checkpoints,
    origin: Checkpoint,
    tasks: Sequence[Task],
    is_queued: Callable[[], object],
) -> AsyncIterator[None]:
    """Unless the block queues the jobs, their folders go again: pruning knows only of jobs."""
    copies: _Copies = []
    try:
        for task in tasks:
            copies.append((task, copy := start_thread(checkpoints.copy_origin, task, origin)))
            await asyncio.wrap_future(copy)
        yield
    finally:
        if not is_queued():
            start_thread(_discard, copies)


def _discard(copies: _Copies) -> None:
    for task, copy in copies:
        # A caller who hangs up leaves one under way.
        concurrent.futures.wait([copy])
        try:
            folder_of(task).store.remove("")
        except (YarnGpuError, OSError) as error:
            _log.warning("Cannot remove %s, which belongs to no job: %s", task.folder, error)
