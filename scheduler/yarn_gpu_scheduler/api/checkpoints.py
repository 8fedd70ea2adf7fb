"""The public API's calls on checkpoints."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.checkpoints.manifests import summary
from yarn_gpu.storage.entries import DamagedError
from yarn_gpu.v1 import api_pb2 as api
from yarn_gpu_scheduler.api.paging import decode_token, next_page_token, page_size
from yarn_gpu_scheduler.core.model.events import SaveRequested
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.checkpoints import Checkpoints, damaged


class CheckpointsApi:
    """Lists, requests and downloads a job's checkpoints."""

    def __init__(self, engine: Engine, checkpoints: Checkpoints) -> None:
        self._engine = engine
        self._checkpoints = checkpoints

    async def ListCheckpoints(
        self, request: api.ListCheckpointsRequest, context: Any
    ) -> api.ListCheckpointsResponse:
        task = self._engine.task(self._engine.job(request.job_id).id)
        before = decode_token(request.page_token, int) if request.page_token else None
        kept, size = await in_thread(self._checkpoints.kept, task), page_size(request.page_size)
        numbers = [number for number in kept if before is None or number < before]
        best = self._checkpoints.best(task, list(kept.values()))
        return api.ListCheckpointsResponse(
            checkpoints=[summary(kept[number]) for number in numbers[:size]],
            next_page_token=next_page_token(numbers, size),
            last=next((checkpoint.name for checkpoint in kept.values()), ""),
            best=best.name if best else "",
        )

    async def SaveCheckpoint(
        self, request: api.SaveCheckpointRequest, context: Any
    ) -> api.SaveCheckpointResponse:
        job, changed = self._engine.job(request.job_id), asyncio.Event()
        if (attempt := job.attempt) is None:
            message = f"Job {job.id} is {job.state}, and only a running job can save."
            raise YarnGpuError(message, reason="WRONG_STATE")
        self._engine.handle(SaveRequested(job.id))
        number, saved = attempt.save_requests, attempt.saved
        with self._engine.watching(job.id, changed.set):
            while attempt.save_answered < number and attempt.end_s is None:
                changed.clear()
                await changed.wait()
        problem = attempt.save_error if attempt.save_answered >= number else ""
        if attempt.save_answered < number and attempt.saved == saved:
            problem = "Its attempt ended first."
        if problem or job.status.checkpoint is None:
            advice = "It has written no file that it would resume from."
            raise YarnGpuError(
                f"Job {job.id} did not save. {problem or advice}", reason="NOT_SAVED"
            )
        return api.SaveCheckpointResponse(
            checkpoint=wire.checkpoint_to_proto(job.status.checkpoint)
        )

    async def DownloadCheckpoint(
        self, request: api.DownloadCheckpointRequest, context: Any
    ) -> AsyncIterator[api.DownloadCheckpointResponse]:
        task = self._engine.task(self._engine.job(request.job_id).id)
        checkpoint, pieces = await in_thread(
            self._checkpoints.download, task, request.name, request.paths
        )
        yield api.DownloadCheckpointResponse(checkpoint=checkpoint)
        try:
            while piece := await in_thread(lambda: next(pieces, b"")):
                yield api.DownloadCheckpointResponse(data=piece)
        except DamagedError as error:
            raise damaged(checkpoint, error) from None
