"""The public API. The guard has already checked the caller against any job that is named, and
put that job's id in the request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.v1 import api_pb2 as api
from yarn_gpu.v1 import job_pb2
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceServicer
from yarn_gpu_scheduler.access.callers import caller_of
from yarn_gpu_scheduler.api.checkpoints import CheckpointsApi
from yarn_gpu_scheduler.api.errors import refusals
from yarn_gpu_scheduler.api.explanations import explain_job, explain_unsubmitted
from yarn_gpu_scheduler.api.logs import AskWorker, stream_logs
from yarn_gpu_scheduler.api.nodes import NodesApi
from yarn_gpu_scheduler.api.paging import decode_token, encode_token, page_size
from yarn_gpu_scheduler.core.model.events import CancelRequested, SuspendRequested
from yarn_gpu_scheduler.core.model.jobs import Job, State
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.engine.engine import Service
from yarn_gpu_scheduler.submit.submissions import Submissions

# Below gRPC's default limit on a message, which other languages' clients will have.
_MAX_PAGE_BYTES = 3 << 20
# Why a job waits changes with other jobs' events, of which its watchers do not hear.
_WATCH_WAITING_S = 1.0


class PublicApi(SchedulerServiceServicer):
    def __init__(
        self,
        service: Service,
        submissions: Submissions,
        checkpoints: CheckpointsApi,
        ask_worker: AskWorker,
        nodes: NodesApi,
    ) -> None:
        self._service = service
        self._submissions = submissions
        self._checkpoints = checkpoints
        self._ask_worker = ask_worker
        self._nodes = nodes

    def _message(self, job: Job) -> job_pb2.Job:
        message = wire.job_to_proto(job, self._service.journal.task(job.id), self._service.clock)
        message.reason, message.message = self._service.core.waiting_reason(job)
        message.gpu_use.extend(self._service.gpu_use.get(job.id, ()))
        return message

    async def UploadSnapshot(
        self, request_iterator: AsyncIterator[api.UploadSnapshotRequest], context: Any
    ) -> api.UploadSnapshotResponse:
        async with refusals(context):
            pieces = (request.data async for request in request_iterator)
            snapshot_id = await self._submissions.upload(pieces, caller_of(context).name)
            return api.UploadSnapshotResponse(snapshot_id=snapshot_id)

    async def SubmitJob(self, request: api.SubmitJobRequest, context: Any) -> api.SubmitJobResponse:
        async with refusals(context):
            caller = caller_of(context)
            origin = await self._submissions.find_origin(request, caller)
            job = await self._submissions.submit(request, caller, origin)
            return api.SubmitJobResponse(job=self._message(job))

    async def GetJob(self, request: api.GetJobRequest, context: Any) -> api.GetJobResponse:
        async with refusals(context):
            return api.GetJobResponse(job=self._message(self._service.job(request.job_id)))

    async def ExplainJob(
        self, request: api.ExplainJobRequest, context: Any
    ) -> api.ExplainJobResponse:
        async with refusals(context):
            if request.HasField("job_id"):
                return explain_job(self._service, self._service.job(request.job_id))
            if not request.HasField("spec"):
                raise BadInputError("Give a job_id or a spec.")
            job = await self._submissions.rehearse(request.spec, caller_of(context))
            return explain_unsubmitted(self._service, job)

    async def CancelJob(self, request: api.CancelJobRequest, context: Any) -> api.CancelJobResponse:
        async with refusals(context):
            job = self._service.job(request.job_id)
            self._service.handle(CancelRequested(job.id))
            return api.CancelJobResponse(job=self._message(job))

    async def SuspendJob(
        self, request: api.SuspendJobRequest, context: Any
    ) -> api.SuspendJobResponse:
        async with refusals(context):
            job = self._service.job(request.job_id)
            if job.state.ended:
                raise YarnGpuError(f"Job {job.id} has ended: {job.state}.", reason="WRONG_STATE")
            if job.attempt and not job.request.can_save:
                raise YarnGpuError(
                    f"Job {job.id} has no `checkpoint`, so suspending it would lose its work. "
                    "To end it anyway, cancel it; a cancelled job can be resumed too.",
                    reason="CANNOT_SAVE",
                )
            self._service.handle(SuspendRequested(job.id))
            return api.SuspendJobResponse(job=self._message(job))

    async def ResumeJob(self, request: api.ResumeJobRequest, context: Any) -> api.ResumeJobResponse:
        async with refusals(context):
            job = await self._submissions.resume(request, caller_of(context))
            return api.ResumeJobResponse(job=self._message(job))

    async def ListCheckpoints(
        self, request: api.ListCheckpointsRequest, context: Any
    ) -> api.ListCheckpointsResponse:
        async with refusals(context):
            return await self._checkpoints.list(request)

    async def SaveCheckpoint(
        self, request: api.SaveCheckpointRequest, context: Any
    ) -> api.SaveCheckpointResponse:
        async with refusals(context):
            return await self._checkpoints.save(request)

    async def DownloadCheckpoint(
        self, request: api.DownloadCheckpointRequest, context: Any
    ) -> AsyncIterator[api.DownloadCheckpointResponse]:
        async with refusals(context):
            async for response in self._checkpoints.download(request):
                yield response

    async def ListJobs(self, request: api.ListJobsRequest, context: Any) -> api.ListJobsResponse:
        async with refusals(context):
            journal, size = self._service.journal, page_size(request.page_size)
            before = journal.last_number() + 1
            if request.page_token:
                before = max(0, min(before, decode_token(request.page_token, int)))
            names = {number: name for name, number in job_pb2.JobState.items()}
            states = {names.get(state, "").removeprefix("JOB_STATE_") for state in request.states}
            response, page_bytes = api.ListJobsResponse(), 0
            caller = caller_of(context)
            if request.owner and not caller.acts_for(request.owner):
                problem = f"Only operators may list others' jobs, and {caller.name} is not one."
                raise YarnGpuError(problem, reason="NOT_OPERATOR")
            for job in journal.newest(
                states,
                before=before,
                limit=size + 1,
                owner=request.owner if caller.is_operator else caller.name,
                name=request.name,
                queue=request.queue,
                sweep=request.sweep_id,
            ):
                message = self._message(self._service.current(job))
                page_bytes += message.ByteSize()
                if len(response.jobs) == size or (response.jobs and page_bytes > _MAX_PAGE_BYTES):
                    response.next_page_token = encode_token(job.number + 1)
                    break
                response.jobs.append(message)
            return response

    async def WatchJob(
        self, request: api.WatchJobRequest, context: Any
    ) -> AsyncIterator[api.WatchJobResponse]:
        async with refusals(context):
            job_id, changed = self._service.job(request.job_id).id, asyncio.Event()
            with self._service.watching(job_id, changed.set):
                sent = None
                while True:
                    changed.clear()
                    job = self._service.job(job_id)
                    state = job.state
                    if sent != (sent := self._message(job)):
                        yield api.WatchJobResponse(job=sent)
                    if state.ended:
                        return
                    with contextlib.suppress(TimeoutError):
                        patience_s = _WATCH_WAITING_S if state == State.PENDING else None
                        await asyncio.wait_for(changed.wait(), patience_s)

    async def StreamLogs(
        self, request: api.StreamLogsRequest, context: Any
    ) -> AsyncIterator[api.StreamLogsResponse]:
        async with refusals(context):
            async for response in stream_logs(self._service, self._ask_worker, request):
                yield response

    async def ListNodes(self, request: api.ListNodesRequest, context: Any) -> api.ListNodesResponse:
        async with refusals(context):
            return self._nodes.list(request)

    async def DrainNode(self, request: api.DrainNodeRequest, context: Any) -> api.DrainNodeResponse:
        async with refusals(context):
            return self._nodes.drain(request, caller_of(context).name)

    async def UndrainNode(
        self, request: api.UndrainNodeRequest, context: Any
    ) -> api.UndrainNodeResponse:
        async with refusals(context):
            return self._nodes.undrain(request)
