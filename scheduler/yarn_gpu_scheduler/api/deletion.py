"""The public API's call that deletes a job. The guard has checked the caller."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.units import some
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.api_pb2 import DeleteJobRequest, DeleteJobResponse
from yarn_gpu_scheduler.backends.backend import job_id_in
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.engine.removal import Removal
from yarn_gpu_scheduler.engine.stored_sizes import stored_sizes
from yarn_gpu_scheduler.files.stores import Stores

_log = logging.getLogger(__name__)
# A master outlives its job by a few seconds, in which it still writes to the job's folder.
_MASTER_EXIT_S = 30.0
_POLL_S = 0.25


class DeletionApi:
    """Deletes an ended job with its folder, unless another job uses that."""

    def __init__(
        self,
        engine: Engine,
        removal: Removal,
        folders: JobFolders,
        stores: Stores,
        applications: Callable[[], Mapping[str, str]],
    ) -> None:
        self._engine, self._removal, self._folders = engine, removal, folders
        self._stores, self._applications = stores, applications

    async def DeleteJob(self, request: DeleteJobRequest, context: Any) -> DeleteJobResponse:
        await self._removal.dependents.load()
        job = self._engine.job(request.job_id)
        task, refusal = self._engine.task(job.id), self._refusal(job)
        response = DeleteJobResponse(folder=task.folder)
        if not f"{task.spec.checkpoint.dir}/".startswith(f"{task.folder}/"):
            response.kept_folder = task.spec.checkpoint.dir
        if request.dry_run:
            response.refusal = str(refusal or "")
            dependents = self._removal.dependents.of(job)
            if job.state.ended and self._engine.jobs.keys().isdisjoint(dependents):
                response.delete_first.extend(dependents)
        elif refusal:
            raise refusal
        [size] = await stored_sizes(self._engine, self._stores, [job], with_shared=request.dry_run)
        if size is not None:
            response.stored_bytes = size
        if not request.dry_run:
            response.warnings.extend(await self._delete(job.id))
        return response

    async def _delete(self, job_id: str) -> list[str]:
        await self._until_master_is_gone(job_id)
        await self._folders.until_idle(job_id)
        # The job may have been resumed, or been named by a new job, during those waits.
        job = self._engine.job(job_id)
        if refusal := self._refusal(job):
            raise refusal
        folders = self._removal.forget([job])
        _log.info("Deleting job %s: %s", job_id, folders[0].url, extra={"job": job_id})
        # The removal goes on if the caller hangs up.
        return await asyncio.shield(self._removal.remove(folders))

    async def _until_master_is_gone(self, job_id: str) -> None:
        give_up_s = time.monotonic() + _MASTER_EXIT_S
        while job_id in map(job_id_in, (await in_thread(self._applications)).values()):
            if refusal := self._refusal(self._engine.job(job_id)):
                raise refusal
            if time.monotonic() > give_up_s:
                raise YarnGpuError(
                    f"Job {job_id} has ended, but its application is still shutting down. Try "
                    "again in a minute.",
                    reason="JOB_IN_USE",
                )
            await asyncio.sleep(_POLL_S)

    def _refusal(self, job: Job) -> YarnGpuError | None:
        if not job.state.ended:
            return YarnGpuError(
                f"Job {job.id} is {job.state}, and only an ended job can be deleted. To end it, "
                f"run `yarn-gpu cancel {job.id}`.",
                reason="WRONG_STATE",
            )
        dependents = self._removal.dependents.of(job)
        if unfinished := [each for each in dependents if each in self._engine.jobs]:
            cause = f"is still needed by {some(unfinished, 5)}. Wait for that to end"
        elif dependents:
            cause = f"has the checkpoints of {some(dependents, 5)} in its folder. Delete that first"
        elif self._removal.dependents.is_being_copied(job):
            cause = "has a checkpoint that is being copied for --from. Wait for that to end"
        else:
            return None
        return YarnGpuError(f"Job {job.id} {cause}.", reason="JOB_IN_USE")
