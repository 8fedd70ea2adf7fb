"""The public API's calls on jobs.

The guard has already checked the caller against any job that a request names, and has put that
job's id in the request.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.v1 import api_pb2 as api
from yarn_gpu.v1 import job_pb2
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.api.paging import MAX_PAGE_BYTES, decode_token, encode_token, page_size
from yarn_gpu_scheduler.core.model import messages
from yarn_gpu_scheduler.core.model.events import CancelRequested, SuspendRequested
from yarn_gpu_scheduler.core.model.jobs import Job, State
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.stored_sizes import stored_sizes
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.notify.wording import warnings_about
from yarn_gpu_scheduler.submit import repeats
from yarn_gpu_scheduler.submit.submissions import Submissions

# Other jobs' events change why a job waits, and do not wake its watchers. So they poll.
_WATCH_WAITING_S = 1.0
_MAX_MEASURED_JOBS = 100


class JobsApi:
    """Submits, shows and controls single jobs."""

    def __init__(self, engine: Engine, submissions: Submissions, stores: Stores) -> None:
        self._engine = engine
        self._submissions = submissions
        self._stores = stores

    def describe(self, job: Job) -> job_pb2.Job:
        engine = self._engine
        message = wire.job_to_proto(job, engine.task(job.id), engine.clock, engine.settings)
        message.reason, message.message = self._engine.waiting_reason(job)
        if message.spec.HasField("notify"):
            message.warnings.extend(warnings_about(self._engine, message.sweep_id or job.id))
        message.gpu_use.extend(self._engine.gpu_use.get(job.id, ()))
        return message

    async def UploadSnapshot(
        self, request_iterator: AsyncIterator[api.UploadSnapshotRequest], context: Any
    ) -> api.UploadSnapshotResponse:
        pieces = (request.data async for request in request_iterator)
        snapshot_id = await self._submissions.upload(pieces, caller_of(context).name)
        return api.UploadSnapshotResponse(snapshot_id=snapshot_id)

    async def SubmitJob(self, request: api.SubmitJobRequest, context: Any) -> api.SubmitJobResponse:
        caller = caller_of(context)
        origin = await self._submissions.find_origin(request, caller)
        job = await self._submissions.submit(request, caller, origin)
        response = api.SubmitJobResponse(job=self.describe(job))
        response.job.warnings.extend(repeats.submit_warnings(self._engine.task(job.id), request))
        return response

    async def GetJob(self, request: api.GetJobRequest, context: Any) -> api.GetJobResponse:
        return api.GetJobResponse(job=self.describe(self._engine.job(request.job_id)))

    async def ExplainJob(
        self, request: api.ExplainJobRequest, context: Any
    ) -> api.ExplainJobResponse:
        if request.HasField("job_id"):
            return _explain_job(self._engine, self._engine.job(request.job_id))
        if not request.HasField("spec"):
            raise BadInputError("Give a job_id or a spec.")
        job = await self._submissions.dry_run(request.spec, caller_of(context))
        response = _explain_job(self._engine, job)
        response.ClearField("job_id")
        if not response.reason:
            response.ClearField("position")
            workers = len(response.nodes) or job.workers
            response.warnings[:] = messages.warnings(job, workers, self._engine.settings)
        return response

    async def CancelJob(self, request: api.CancelJobRequest, context: Any) -> api.CancelJobResponse:
        job = self._engine.job(request.job_id)
        self._engine.handle(CancelRequested(job.id))
        return api.CancelJobResponse(job=self.describe(job))

    async def SuspendJob(
        self, request: api.SuspendJobRequest, context: Any
    ) -> api.SuspendJobResponse:
        job = self._engine.job(request.job_id)
        if job.state.ended:
            raise YarnGpuError(f"Job {job.id} has ended: {job.state}.", reason="WRONG_STATE")
        if job.attempt and not job.request.can_save:
            raise YarnGpuError(
                f"Job {job.id} has no `checkpoint`, so suspending it would lose its work. "
                "To end it anyway, cancel it; a cancelled job can be resumed too.",
                reason="CANNOT_SAVE",
            )
        self._engine.handle(SuspendRequested(job.id))
        return api.SuspendJobResponse(job=self.describe(job))

    async def ResumeJob(self, request: api.ResumeJobRequest, context: Any) -> api.ResumeJobResponse:
        last_id = self._engine.job(request.job_id).status.resume_request_id
        job = await self._submissions.resume(request, caller_of(context))
        response = api.ResumeJobResponse(job=self.describe(job))
        if request.request_id and request.request_id == last_id:
            response.job.warnings.extend(
                repeats.resume_warnings(self._engine.task(job.id), request)
            )
        return response

    async def ListJobs(self, request: api.ListJobsRequest, context: Any) -> api.ListJobsResponse:
        size = page_size(request.page_size)
        if request.with_storage:
            size = min(size, _MAX_MEASURED_JOBS)
        before = self._engine.last_number() + 1
        if request.page_token:
            before = max(0, min(before, decode_token(request.page_token, int)))
        caller = caller_of(context)
        response, page_bytes = api.ListJobsResponse(caller=caller.name), 0
        for job in self._engine.newest(
            set(map(state_name, request.states)),
            before=before,
            limit=size + 1,
            owner=caller.owner_filter(request.owner),
            name=request.name,
            queue=request.queue,
            sweep=request.sweep_id,
        ):
            message = self.describe(self._engine.current(job))
            page_bytes += message.ByteSize()
            if len(response.jobs) == size or (response.jobs and page_bytes > MAX_PAGE_BYTES):
                response.next_page_token = encode_token(job.number + 1)
                break
            response.jobs.append(message)
        if request.with_storage:
            jobs = [self._engine.job(message.id) for message in response.jobs]
            sizes = await stored_sizes(self._engine, self._stores, jobs)
            for message, size_bytes in zip(response.jobs, sizes, strict=True):
                if size_bytes is not None:
                    message.stored_bytes = size_bytes
        return response

    async def WatchJob(
        self, request: api.WatchJobRequest, context: Any
    ) -> AsyncIterator[api.WatchJobResponse]:
        job_id, changed = self._engine.job(request.job_id).id, asyncio.Event()
        with self._engine.watching(job_id, changed.set):
            sent = None
            while True:
                changed.clear()
                job = self._engine.job(job_id)
                state = job.state
                if sent != (sent := self.describe(job)):
                    yield api.WatchJobResponse(job=sent)
                if state.ended:
                    return
                await wait_for_event(changed, _WATCH_WAITING_S if state == State.PENDING else None)


def _explain_job(engine: Engine, job: Job) -> api.ExplainJobResponse:
    now_s = engine.clock.now_s()
    why = engine.explain(job, now_s)
    response = api.ExplainJobResponse(
        job_id=job.id,
        state=job_pb2.JobState.Value(f"JOB_STATE_{job.state}"),
        reason=why.reason,
        message=why.message,
        nodes=why.nodes,
        groups=wire.groups_to_proto(job),
        warnings=messages.warnings(job, job.workers, engine.settings),
    )
    if why.position:
        response.position, response.no_estimate = why.position, why.no_estimate
        if why.start_s is not None:
            response.start_time.FromMilliseconds(int(engine.clock.to_wall_s(why.start_s) * 1000))
            response.start_is_guess = why.start_is_guess
            response.start_in.CopyFrom(wire.duration(why.start_s - now_s))
    return response
