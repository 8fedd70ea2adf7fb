"""`exec`, `port-forward` and `stacks`. The guard has checked the caller against the job."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from typing import Any

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec.session_terms import PTY_VARIABLE
from yarn_gpu.v1 import debug_pb2 as api
from yarn_gpu.v1.debug_pb2_grpc import DebugServiceServicer
from yarn_gpu.v1.gang_pb2 import Errand
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.api.master_connections import MasterConnections
from yarn_gpu_scheduler.api.sessions import Session
from yarn_gpu_scheduler.api.stacks import collect_stacks, ranks_of
from yarn_gpu_scheduler.api.worker_choice import WorkerChoice
from yarn_gpu_scheduler.core.model.jobs import Attempt, Job
from yarn_gpu_scheduler.engine.engine import Engine

MAX_SESSIONS_PER_JOB = 8
MAX_SESSIONS_PER_USER = 32
MAX_SESSIONS = 256
_MAX_REQUEST_BYTES = 128 << 10
# A session that nobody has attached to by then is dropped.
_ATTACH_TIMEOUT_S = 30.0


class DebugApi(DebugServiceServicer):
    """Opens sessions in a job's workers, and collects its ranks' stacks."""

    def __init__(self, engine: Engine, masters: MasterConnections) -> None:
        self._engine = engine
        self._masters = masters
        self._sessions: dict[str, Session] = {}
        # The stacks that are being collected, by job. Simultaneous callers share one collection.
        self._collecting: dict[str, asyncio.Future[api.GetStacksResponse]] = {}

    async def OpenSession(
        self, request: api.OpenSessionRequest, context: Any
    ) -> api.OpenSessionResponse:
        job, user = self._engine.job(request.job_id), caller_of(context).name
        context.subject["worker"] = str(request.worker)
        if user != job.owner:
            advice = " `yarn-gpu stacks` shows where it is." if job.attempt else ""
            raise YarnGpuError(
                f"Job {job.id} is {job.owner}'s. A command there would have their rights and "
                f"secrets, so not even operators may run one.{advice}",
                reason="NOT_OWNER",
            )
        attempt = self._running(job)
        request.worker = self._worker(job, request, context)
        self._check(request, job)
        debug_request = Errand(attempt=attempt.number, session=request)
        return api.OpenSessionResponse(session_id=self._open(job, debug_request, context))

    async def OpenTunnel(
        self, request: api.OpenTunnelRequest, context: Any
    ) -> api.OpenTunnelResponse:
        job = self._engine.job(request.job_id)
        context.subject.update(worker=str(request.worker), port=str(request.port))
        if caller_of(context).name != job.owner:
            raise YarnGpuError(
                f"Job {job.id} is {job.owner}'s. A server there acts with their rights and "
                "secrets, so not even operators may reach its ports.",
                reason="NOT_OWNER",
            )
        if not 0 < request.port <= 65535:
            raise BadInputError("A port is a number from 1 to 65535.")
        session = api.OpenSessionRequest(job_id=job.id, worker=self._worker(job, request, context))
        debug_request = Errand(
            attempt=self._running(job).number, session=session, port=request.port
        )
        return api.OpenTunnelResponse(session_id=self._open(job, debug_request, context))

    def _worker(
        self, job: Job, request: api.OpenSessionRequest | api.OpenTunnelRequest, context: Any
    ) -> int:
        """Return the chosen worker's number in the running attempt, which is also audited."""
        choice = WorkerChoice(request.role, request.worker)
        choice.check_now(job)
        (worker,) = choice.among(self._running(job).slots)
        context.subject["worker"] = str(worker)
        return worker

    def _open(self, job: Job, debug_request: Errand, context: Any) -> str:
        self._check_room(job)
        debug_request.id = secrets.token_hex(16)
        session = self._sessions[debug_request.id] = Session(
            self._engine, self._masters, job, debug_request
        )
        context.subject["session"] = debug_request.id[:8]

        def drop_unless_attached() -> None:
            if not session.attached:
                del self._sessions[debug_request.id]

        asyncio.get_running_loop().call_later(_ATTACH_TIMEOUT_S, drop_unless_attached)
        return debug_request.id

    async def AttachSession(  # type: ignore[override]
        self, request_iterator: AsyncIterator[api.AttachSessionRequest], context: Any
    ) -> None:
        requests = aiter(request_iterator)
        first = await anext(requests, api.AttachSessionRequest())
        session = self._sessions.get(first.session_id)
        if not session or session.attached or session.job.owner != caller_of(context).name:
            raise YarnGpuError(
                "You have no such session, or it has been used or has expired. Open another.",
                reason="SESSION_NOT_FOUND",
            )
        session.attached = True
        context.subject.update(job_id=session.job.id, session=first.session_id[:8])
        try:
            await session.run(first, requests, context)
        finally:
            del self._sessions[first.session_id]

    async def GetStacks(self, request: api.GetStacksRequest, context: Any) -> api.GetStacksResponse:
        job = self._engine.job(request.job_id)
        attempt, choice = self._running(job), WorkerChoice.of(request)
        choice.check_now(job)
        if job.id not in self._collecting:
            task = asyncio.ensure_future(collect_stacks(self._masters, job.id, attempt))
            self._collecting[job.id] = task
            task.add_done_callback(lambda _: self._collecting.pop(job.id))
        found = await asyncio.shield(self._collecting[job.id])
        ranks = {rank for w in choice.among(attempt.slots) for rank in ranks_of(attempt.slots[w])}
        response = api.GetStacksResponse(job_id=found.job_id, attempt=found.attempt)
        for group in found.groups:
            if chosen := [rank for rank in group.ranks if rank in ranks]:
                response.groups.add(role=group.role, ranks=chosen, stack=group.stack)
        return response

    def _running(self, job: Job) -> Attempt:
        if job.attempt is None:
            advice = "`yarn-gpu logs` has its output" if job.state.ended else "Try when it runs"
            raise YarnGpuError(
                f"Job {job.id} is {job.state}, so it has no ranks. {advice}.", reason="WRONG_STATE"
            )
        self._masters.check_connected(job.id)
        return job.attempt

    def _check(self, request: api.OpenSessionRequest, job: Job) -> None:
        if request.ByteSize() > _MAX_REQUEST_BYTES:
            raise BadInputError("The command is over the limit of 128KiB. Send it as input.")
        if any("\0" in word for word in (*request.argv, request.terminal.kind)):
            raise BadInputError("A command cannot hold a NUL. Send such data as input.")
        if request.argv:
            if not request.argv[0]:
                raise BadInputError("The command's first word is empty. Name a program.")
        elif request.worker or not request.HasField("terminal"):
            raise BadInputError("Give a command.")
        elif not self._engine.task(job.id).spec.env.get(PTY_VARIABLE):
            raise BadInputError(f"Job {job.id} does not wait for a terminal. Give a command.")

    def _check_room(self, job: Job) -> None:
        jobs = [session.job for session in self._sessions.values()]
        for who, count, limit in (
            (f"Job {job.id}", sum(each.id == job.id for each in jobs), MAX_SESSIONS_PER_JOB),
            (job.owner, sum(each.owner == job.owner for each in jobs), MAX_SESSIONS_PER_USER),
            ("The scheduler", len(jobs), MAX_SESSIONS),
        ):
            if count >= limit:
                raise YarnGpuError(
                    f"{who} has {limit} sessions, which is the limit. End an `exec` or a "
                    "`port-forward`, and try again.",
                    reason="TOO_MANY_STREAMS",
                )
