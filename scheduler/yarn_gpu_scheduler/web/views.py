"""Lists that the API has only job by job. They hold nothing that it would refuse the caller."""

import asyncio
import functools
from operator import attrgetter

from yarn_gpu.base.threads import in_thread
from yarn_gpu.v1 import dashboard_pb2 as pb
from yarn_gpu.v1.api_pb2 import GetJobRequest
from yarn_gpu.v1.job_pb2 import JobState
from yarn_gpu_scheduler.access.callers import Caller
from yarn_gpu_scheduler.api.in_process import InProcessChannel
from yarn_gpu_scheduler.core.model.jobs import Allocation, Job, State
from yarn_gpu_scheduler.core.scheduler import QueueEntry
from yarn_gpu_scheduler.engine.engine import Engine

_ROWS = 50
_HOLDERS_AT_A_TIME = 100
_NAMES_KEPT = 20_000


class Views:
    """Builds the dashboard's lists of running jobs and of waiting jobs."""

    def __init__(self, engine: Engine, channel: InProcessChannel) -> None:
        self._engine, self._channel = engine, channel
        self._name = functools.lru_cache(_NAMES_KEPT)(self._read_name)

    async def holders(self, caller: Caller) -> pb.ListHoldersResponse:
        response = pb.ListHoldersResponse()
        for index, (job, allocation) in enumerate(list(self._engine.placed()), 1):
            if caller.acts_for(job.owner) and allocation.end_s is None:
                self._fill(response.holders.add(), job, allocation)
            if index % _HOLDERS_AT_A_TIME == 0:
                await asyncio.sleep(0)
        return response

    def _read_name(self, job_id: str, _allocation: int) -> str:
        """Read a job's name. It is cached by allocation, since only a resume can change it."""
        return self._engine.task(job_id).spec.name

    def _fill(self, holder: pb.Holder, job: Job, allocation: Allocation) -> None:
        holder.id, holder.owner = job.id, job.owner
        holder.name = self._name(job.id, allocation.number)
        holder.state = JobState.Value(f"JOB_STATE_{job.state}")
        holder.gpus_per_worker = job.request.size.gpus
        holder.nodes.extend(allocation.nodes)
        readings = {use.uuid: use for use in self._engine.gpu_use.get(job.id, ())}
        for gpus in job.attempt.gpus if job.attempt and readings else ():
            for use in (readings.get(gpu.uuid) for gpu in gpus):
                # These figures come from a master, so they may have any size.
                busy = use.busy_percent if use and use.HasField("busy_percent") else -1
                used = use.used_memory_mib if use and use.HasField("used_memory_mib") else -1
                holder.busy_percent.append(min(busy, 100))
                holder.used_memory_mib.append(min(used, 1 << 40))

    async def queue(
        self, request: pb.ListQueueRequest, caller: Caller, peer: str
    ) -> pb.ListQueueResponse:
        rows = await in_thread(
            _in_order, self._engine.queued(), list(self._engine.jobs.values()), caller
        )
        response = pb.ListQueueResponse(total=len(rows))
        size = min(request.page_size or _ROWS, _ROWS)
        for job, position in rows[request.offset : request.offset + size]:
            found = await self._channel.call(
                "/yarn_gpu.v1.SchedulerService/GetJob", GetJobRequest(job_id=job.id), caller, peer
            )
            response.rows.add(job=found.job, position=position)
            await asyncio.sleep(0)
        return response


def _in_order(
    entries: list[QueueEntry], jobs: list[Job], caller: Caller
) -> list[tuple[Job, int | None]]:
    """List the caller's waiting jobs with their positions.

    This runs in a thread, since it touches every waiting job. So it reads only single fields.
    """
    entries.sort(key=attrgetter("sort_key"))
    rows: list[tuple[Job, int | None]] = [
        (entry.job, position)
        for position, entry in enumerate(entries, 1)
        if caller.acts_for(entry.job.owner)
    ]
    placed = {job.id for job, _ in rows}
    return rows + [
        (job, None)
        for job in jobs
        if job.id not in placed and job.state == State.PENDING and caller.acts_for(job.owner)
    ]
