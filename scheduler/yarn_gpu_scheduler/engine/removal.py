"""Removes ended jobs: first the record, so that nobody can resume one, and then the folder.

The journal notes the folder in the same commit, so what a crash leaves is removed later.
"""

import asyncio
import logging

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.dependents import Dependents
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.journal import Journal, PrunedFolder

_log = logging.getLogger(__name__)
_LEFTOVERS_AT_A_TIME = 100


class Removal:
    """Removes jobs for pruning and for `delete`, which first ask `dependents` whether they may."""

    def __init__(self, engine: Engine, journal: Journal, stores: Stores) -> None:
        self._journal, self._stores = journal, stores
        self.dependents = Dependents(engine, journal.database)
        # By job id. Two removals of one folder could trip over each other, and both stop early.
        self._under_way: dict[str, asyncio.Future[str]] = {}

    def forget(self, jobs: list[Job]) -> list[PrunedFolder]:
        """Delete the jobs' records, and return the folders to give to `remove`.

        Do not await between checking the jobs and this call.
        """
        folders = self._journal.forget(jobs)
        for job in jobs:
            self.dependents.forget(job.id)
        return folders

    async def remove(self, folders: list[PrunedFolder]) -> list[str]:
        """Remove the folders, and return a sentence for each that is left for a later try."""
        problems = {folder.job_id: await self._remove_once(folder) for folder in folders}
        self._journal.folders_removed([job_id for job_id in problems if not problems[job_id]])
        return list(filter(None, problems.values()))

    async def remove_leftovers(self) -> bool:
        """Remove the folders that a crash or a failure left behind. Return whether all are gone."""
        complete, after = True, ""
        while folders := self._journal.pruned_folders(after=after, limit=_LEFTOVERS_AT_A_TIME):
            complete &= not await self.remove(folders)
            after = folders[-1].job_id
        return complete

    async def _remove_once(self, folder: PrunedFolder) -> str:
        if (removal := self._under_way.get(folder.job_id)) is None:
            removal = asyncio.ensure_future(in_thread(_remove, self._stores, folder))
            removal.add_done_callback(lambda _: self._under_way.pop(folder.job_id))
            self._under_way[folder.job_id] = removal
        return await asyncio.shield(removal)


def _remove(stores: Stores, folder: PrunedFolder) -> str:
    """Remove a job's folder by the path that we gave it, following no link and no manifest."""
    if not folder.url.endswith(f"/{folder.job_id}"):
        _log.warning("Leaving %s, which is not named after job %s", folder.url, folder.job_id)
        return ""
    try:
        stores.store_for(folder.url, folder.owner).remove("")
    except (YarnGpuError, OSError) as error:
        _log.warning("Cannot remove %s, and will try again: %s", folder.url, error)
        return f"{folder.url} cannot be removed now, so the scheduler tries every hour: {error}"
    return ""
