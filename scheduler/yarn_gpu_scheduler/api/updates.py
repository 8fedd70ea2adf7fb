"""The public API's call that changes a job. The guard has checked the caller."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from yarn_gpu.v1 import job_pb2
from yarn_gpu.v1.api_pb2 import UpdateJobRequest, UpdateJobResponse
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.api.master_connections import MasterConnections
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.submit.updates import Updates

_CONFIRMATION_S = 5.0
_POLL_S = 0.02
_UNCONFIRMED = (
    "Its master has not confirmed the new time limit: it is out of touch, or older than the "
    "scheduler. If it stops at the old limit, the job queues again for the rest of its time."
)


class UpdatesApi:
    """Changes a job, and warns if a longer time limit has not reached the job's master."""

    def __init__(
        self,
        updates: Updates,
        connections: MasterConnections,
        describe: Callable[[Job], job_pb2.Job],
    ) -> None:
        self._updates, self._connections, self._describe = updates, connections, describe

    async def UpdateJob(self, request: UpdateJobRequest, context: Any) -> UpdateJobResponse:
        job = await self._updates.update(request, caller_of(context))
        response = UpdateJobResponse(job=self._describe(job))
        give_up_s = time.monotonic() + _CONFIRMATION_S
        while "time_limit" in request.update_mask.paths and not self._is_confirmed(job):
            if time.monotonic() > give_up_s:
                response.job.warnings.append(_UNCONFIRMED)
                break
            await asyncio.sleep(_POLL_S)
        return response

    def _is_confirmed(self, job: Job) -> bool:
        # The scheduler enforces a shorter limit itself.
        if not (attempt := job.attempt) or not attempt.stop_postponed:
            return True
        run_for_s = math.inf if attempt.stop_at_s is None else attempt.stop_at_s - attempt.start_s
        return self._connections.run_for_s(job.id) >= run_for_s - 0.001
