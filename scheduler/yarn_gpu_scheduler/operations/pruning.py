"""Removes old jobs: first the record, so that nobody can resume one, and then the folder."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.units import counted, format_duration
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.references import is_sweep_id
from yarn_gpu_scheduler.backends.backend import job_id_in
from yarn_gpu_scheduler.config.file import Retention
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.holds import awaited_copy
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.journal import Journal, PrunedFolder

_log = logging.getLogger(__name__)
_EVERY_S = 3600
# The event loop is blocked while one batch is removed from the journal.
_BATCH = 100
_JOB_ID = re.compile(r"(?:sweep-)?(?<![0-9])[0-9]+-[a-z]{5}")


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
        self._journal, self._stores = journal, stores
        # This caches the ids that each unfinished job mentions, until that job changes.
        self._mentions: dict[str, set[str]] = {}
        # Whether the last pass left something undone.
        self.failed = False
        engine.listeners.append(self._on_instruction)

    async def keep_pruning(self, environments: Environments) -> None:
        """Prune jobs, and the environments that no job has used for long."""
        retention, engine = self._retention, self._engine
        while True:
            self.failed = not await self.prune()
            if retention.environments_s and not retention.dry_run:
                tasks = [engine.task(job_id) for job_id in engine.jobs]
                unused_s = engine.clock.wall_age_s(retention.environments_s)
                if count := await in_thread(environments.prune, tasks, unused_s):
                    _log.info("Pruned %s", counted(count, "unused environment"))
            await asyncio.sleep(_EVERY_S)

    async def prune(self) -> bool:
        """Make one pass. Return False if something was left undone, which the next pass retries."""
        if (kept_s := self._retention.jobs_s) is None:
            return True
        try:
            labels = (await in_thread(self._applications)).values()
            running = set(map(job_id_in, labels))
            complete = self._retention.dry_run or await self._remove_leftovers()
            count, after, before_s = 0, (0.0, 0), self._engine.clock.surely_ago_s(kept_s)
            while page := self._journal.ended_before(before_s, after=after, limit=_BATCH):
                after = page[-1][:2]
                # Nothing awaits between this choice and the commit.
                needed = running | self._mentioned()
                jobs = [self._engine.job(job_id) for *_, job_id in page if job_id not in needed]
                jobs = self._without_later_sweeps(jobs, before_s)
                complete &= await self._forget(jobs)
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

    def _without_later_sweeps(self, jobs: list[Job], end_s: float) -> list[Job]:
        """Keep a sweep until its last job is old enough, or its best job could change."""
        ids = {job.sweep.id for job in jobs if job.sweep}
        over = {each for each in ids if self._journal.sweep_ended_before(each, end_s)}
        return [job for job in jobs if not job.sweep or job.sweep.id in over]

    async def _forget(self, jobs: list[Job]) -> bool:
        folders = [PrunedFolder(j.id, j.owner, self._journal.task(j.id).folder) for j in jobs]
        dry = self._retention.dry_run
        if jobs and not dry:
            folders = self._journal.forget(jobs)
        for folder in folders:
            done = "Would prune" if dry else "Pruning"
            _log.info(
                "%s job %s: %s", done, folder.job_id, folder.url, extra={"job": folder.job_id}
            )
        return dry or await self._remove(folders)

    async def _remove_leftovers(self) -> bool:
        """Remove the folders that a crash or a failure left behind."""
        complete, after = True, ""
        while folders := self._journal.pruned_folders(after=after, limit=_BATCH):
            complete &= await self._remove(folders)
            after = folders[-1].job_id
        return complete

    async def _remove(self, folders: list[PrunedFolder]) -> bool:
        removed = [
            folder.job_id for folder in folders if await in_thread(_remove, self._stores, folder)
        ]
        self._journal.folders_removed(removed)
        return len(removed) == len(folders)

    def _mentioned(self) -> set[str]:
        """Return the ids of the jobs whose folders an unfinished job may still need.

        A job may read another's folder by its path, keep its own checkpoints there, or have yet to
        copy the other's checkpoint. The id of a sweep, as in `after`, stands for all its jobs.
        """
        for job in self._engine.jobs.values():
            if job.id not in self._mentions:
                place = job.status.checkpoint.place if job.status.checkpoint else ""
                text = f"{self._journal.task(job.id).spec} {place} {awaited_copy(job)}"
                self._mentions[job.id] = {job.id, *_JOB_ID.findall(text)}
        ids = set[str]().union(*self._mentions.values())
        sweep_ids = list(filter(is_sweep_id, ids))
        ids.update(text.removeprefix("sweep-") for text in list(ids))
        return ids.union(*map(self._journal.sweep_jobs, sweep_ids))

    def _on_instruction(self, instruction: ev.Instruction) -> None:
        if isinstance(instruction, ev.SaveJob):
            self._mentions.pop(instruction.job.id, None)


def _remove(stores: Stores, folder: PrunedFolder) -> bool:
    """Remove a job's folder by the path that we gave it, following no link and no manifest."""
    if not folder.url.endswith(f"/{folder.job_id}"):
        _log.warning("Leaving %s, which is not named after job %s", folder.url, folder.job_id)
        return True
    try:
        stores.store_for(folder.url, folder.owner).remove("")
    except (YarnGpuError, OSError) as error:
        _log.warning("Cannot remove %s, and will try again: %s", folder.url, error)
        return False
    return True
