"""How much storage jobs hold."""

import functools
from collections.abc import Sequence

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.store import OutageError
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.stores import Stores


async def stored_sizes(
    engine: Engine, stores: Stores, jobs: Sequence[Job], *, with_shared: bool = True
) -> list[int | None]:
    """Return the bytes in each job's folder, with an equal part of its sweep's folder.

    Without `with_shared`, that counts only for a sweep's last job. A folder that cannot be read
    gives None. A store that is out of service raises an error.
    """
    tasks = [engine.task(job.id) for job in jobs]
    sweep_ids = {job.sweep.id for job in jobs if job.sweep}
    sharers = {sweep_id: len(engine.sweep_jobs(sweep_id)) for sweep_id in sweep_ids}

    @functools.cache
    def size_of(url: str, owner: str) -> int:
        return stores.store_for(url, owner).size_bytes()

    def measure() -> list[int | None]:
        sizes: list[int | None] = []
        for job, task in zip(jobs, tasks, strict=True):
            try:
                size = size_of(task.folder, job.owner)
                if job.sweep and task.sweep_folder and (with_shared or sharers[job.sweep.id] == 1):
                    size += size_of(task.sweep_folder, job.owner) // sharers[job.sweep.id]
            except OutageError:
                raise
            except (OSError, YarnGpuError):
                sizes.append(None)
            else:
                sizes.append(size)
        return sizes

    return await in_thread(measure)
