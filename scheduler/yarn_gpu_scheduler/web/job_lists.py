"""The dashboard's filtered lists of jobs: the queue in its order, and the results of a search."""

import asyncio
import functools
from collections.abc import Callable, Collection
from operator import attrgetter

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.v1 import dashboard_pb2 as pb
from yarn_gpu.v1 import job_pb2
from yarn_gpu.v1.api_pb2 import GetJobRequest
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.api.in_process import InProcessChannel, RefusedError
from yarn_gpu_scheduler.api.per_user_limiter import PerUserLimiter
from yarn_gpu_scheduler.core.model.jobs import Job, State
from yarn_gpu_scheduler.core.scheduler import QueueEntry
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.job_search import search_jobs

_ROWS = 50


class JobLists:
    """Picks the jobs of one page in a thread, and gets each of them from the API as the caller."""

    def __init__(self, engine: Engine, channel: InProcessChannel, database: Database) -> None:
        self._engine, self._channel, self._database = engine, channel, database
        self._limiter = PerUserLimiter()

    async def waiting(
        self, request: pb.ListQueueRequest, caller: Caller, peer: str
    ) -> pb.ListQueueResponse:
        found = None
        if request.filter.ByteSize():
            found = set(await self._search(request.filter, caller, [State.PENDING]))
        rows = await in_thread(
            _in_order,
            self._engine.queued(),
            list(self._engine.jobs.values()),
            lambda job: caller.acts_for(job.owner) and (found is None or job.id in found),
        )
        response = pb.ListQueueResponse(total=len(rows))
        size = min(request.page_size or _ROWS, _ROWS)
        for job, position in rows[request.offset : request.offset + size]:
            if message := await self._get(job.id, caller, peer):
                response.rows.add(job=message, position=position)
        return response

    async def find(
        self, request: pb.FindJobsRequest, caller: Caller, peer: str
    ) -> pb.FindJobsResponse:
        names = set(map(state_name, request.states))
        states = [state for state in State if not names or state in names]
        size = min(request.page_size or _ROWS, _ROWS)
        ids = await self._search(request.filter, caller, states, request.offset, size + 1)
        jobs = [await self._get(job_id, caller, peer) for job_id in ids[:size]]
        return pb.FindJobsResponse(jobs=filter(None, jobs), has_more=len(ids) > size)

    async def _search(
        self,
        wanted: pb.JobFilter,
        caller: Caller,
        states: Collection[State],
        offset: int = 0,
        limit: int | None = None,
    ) -> list[str]:
        search = functools.partial(
            search_jobs,
            self._database,
            states,
            text=wanted.text.strip(),
            owner=caller.owner_filter(wanted.owner),
            queue=wanted.queue,
            offset=offset,
            limit=limit,
        )
        return await self._limiter.read(caller.name, search)

    async def _get(self, job_id: str, caller: Caller, peer: str) -> job_pb2.Job | None:
        """Return the job, unless it has been removed since it was found."""
        await asyncio.sleep(0)
        method, request = "/yarn_gpu.v1.SchedulerService/GetJob", GetJobRequest(job_id=job_id)
        try:
            job: job_pb2.Job = (
                await self._channel.call(method, request, caller, peer, limited=False)
            ).job
        except RefusedError as error:
            if error.reason == "JOB_NOT_FOUND":
                return None
            raise YarnGpuError(str(error), reason=error.reason) from None
        return job


def _in_order(
    entries: list[QueueEntry], jobs: list[Job], is_wanted: Callable[[Job], bool]
) -> list[tuple[Job, int | None]]:
    """List the wanted waiting jobs with their positions.

    This runs in a thread, since it touches every waiting job. So it reads only single fields.
    """
    entries.sort(key=attrgetter("sort_key"))
    rows: list[tuple[Job, int | None]] = [
        (entry.job, position) for position, entry in enumerate(entries, 1) if is_wanted(entry.job)
    ]
    placed = {job.id for job, _ in rows}
    return rows + [
        (job, None)
        for job in jobs
        if job.id not in placed and job.state == State.PENDING and is_wanted(job)
    ]
