"""Removes the jobs and environments that are past their retention."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.units import counted, format_duration
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.backends.backend import job_id_in
from yarn_gpu_scheduler.config.file import Retention
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.removal import Removal
from yarn_gpu_scheduler.engine.sweeps import jobs_of
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.journal import Journal

_log = logging.getLogger(__name__)
_EVERY_S = 3600
# The event loop is blocked while one batch is removed from the journal.
_BATCH = 100


class Pruning:
    """Removes the jobs that are past their retention, unless another job still needs them."""

    def __init__(
        self,
        retention: Retention,
        engine: Engine,
        journal: Journal,
        stores: Stores,
        applications: Callable[[], Mapping[str, str]],
    ) -> None:
        self._retention, self._engine, self._applications = retention, engine, applications
        self._journal = journal
        self.removal = Removal(engine, journal, stores)
        # Whether the last pass left something undone.
        self.failed = False

    async def keep_pruning(self, environments: Environments) -> None:
        """Prune jobs, and the environments that no job has used for long."""
        retention, engine = self._retention, self._engine
        while True:
            self.failed = not await self.prune()
            if retention.environments_s and not retention.dry_run:
                tasks = engine.unfinished_tasks()
                unused_s = engine.clock.wall_age_s(retention.environments_s)
                if count := await in_thread(environments.prune, tasks, unused_s):
                    _log.info("Pruned %s", counted(count, "unused environment"))
            await asyncio.sleep(_EVERY_S)

    async def prune(self) -> bool:
        """Make one pass. Return False if something was left undone, which the next pass retries."""
        try:
            # `delete` can leave these too, so they go whatever the retention is.
            complete = await self.removal.remove_leftovers()
            if (kept_s := self._retention.jobs_s) is None:
                return complete
            await self.removal.dependents.load()
            labels = (await in_thread(self._applications)).values()
            running = set(map(job_id_in, labels))
            count, after, before_s = 0, (0.0, 0), self._engine.clock.surely_ago_s(kept_s)
            while page := self._journal.ended_before(before_s, after=after, limit=_BATCH):
                after = page[-1][:2]
                # Do not await between this choice and the commit, or a job could come into use.
                jobs = [self._engine.job(job_id) for *_, job_id in page if job_id not in running]
                jobs = self._without_partial_sweeps(self._unused(jobs), before_s)
                complete &= await self._remove(jobs)
                count += len(jobs)
                await asyncio.sleep(0.001)
        except (YarnGpuError, OSError) as error:
            _log.warning("Pruning stopped: %s", error)
            return False
        if count or self._retention.dry_run:
            done = "Would prune" if self._retention.dry_run else "Pruned"
            age = format_duration(kept_s)
            _log.info("%s %s that ended over %s ago", done, counted(count, "job"), age)
        return complete

    def _unused(self, jobs: list[Job]) -> list[Job]:
        dependents = self.removal.dependents
        return [job for job in jobs if not (dependents.of(job) or dependents.is_being_copied(job))]

    def _without_partial_sweeps(self, jobs: list[Job], end_s: float) -> list[Job]:
        """Keep a sweep whole until all its jobs can go, or its best job could change."""
        ids = {job.sweep.id for job in jobs if job.sweep}
        over = {each for each in ids if self._journal.sweep_ended_before(each, end_s)}
        free = set(filter(self._is_sweep_unused, over))
        return [job for job in jobs if not job.sweep or job.sweep.id in free]

    def _is_sweep_unused(self, sweep_id: str) -> bool:
        jobs, dependents = jobs_of(self._engine, sweep_id), self.removal.dependents
        own = {job.id for job in jobs}
        return all(
            own.issuperset(dependents.of(job)) and not dependents.is_being_copied(job)
            for job in jobs
        )

    async def _remove(self, jobs: list[Job]) -> bool:
        """Remove the jobs and their folders. Return False if a folder could not be removed."""
        if self._retention.dry_run:
            for job in jobs:
                url = self._journal.task(job.id).folder
                _log.info("Would prune job %s: %s", job.id, url, extra={"job": job.id})
            return True
        folders = self.removal.forget(jobs) if jobs else []
        for folder in folders:
            _log.info("Pruning job %s: %s", folder.job_id, folder.url, extra={"job": folder.job_id})
        return not await self.removal.remove(folders)
