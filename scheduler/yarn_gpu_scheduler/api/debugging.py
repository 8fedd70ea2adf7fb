"""`exec`, `port-forward` and `stacks`. The guard has checked the caller against the job."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec.session_terms import PTY_VARIABLE
from yarn_gpu.v1 import debug_pb2 as api
from yarn_gpu.v1.debug_pb2 import GetStacksResponse, Stack, StackGroup
from yarn_gpu.v1.debug_pb2_grpc import DebugServiceServicer
from yarn_gpu.v1.gang_pb2 import Errand, WorkerStacks
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.api.master_connections import Answers, MasterConnections
from yarn_gpu_scheduler.api.paging import MAX_PAGE_BYTES
from yarn_gpu_scheduler.api.sessions import Session
from yarn_gpu_scheduler.api.worker_choice import WorkerChoice
from yarn_gpu_scheduler.core.model.gangs import Slot
from yarn_gpu_scheduler.core.model.jobs import Attempt, Job
from yarn_gpu_scheduler.engine.engine import Engine

MAX_SESSIONS_PER_JOB = 8
MAX_SESSIONS_PER_USER = 32
MAX_SESSIONS = 256
_MAX_REQUEST_BYTES = 128 << 10
# A session that nobody has attached to by then is dropped.
_LAPSE_S = 30.0
_STACKS_TIMEOUT_S = 10.0
_MAX_STACKS_PER_RANK = 32
_MAX_GROUPS_PER_WORKER = 512
_SILENT = Stack(missing="Its worker did not answer.").SerializeToString()
_LEFT_OUT = Stack(missing="The answer has no room for more stacks.").SerializeToString()


class DebugApi(DebugServiceServicer):
    """Opens sessions in a job's workers, and collects its ranks' stacks."""

    def __init__(self, engine: Engine, masters: MasterConnections) -> None:
        self._engine = engine
        self._masters = masters
        self._sessions: dict[str, Session] = {}
        # These are the collections under way, by job. Simultaneous callers share one.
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
        errand = Errand(attempt=self._running(job).number, session=session, port=request.port)
        return api.OpenTunnelResponse(session_id=self._open(job, errand, context))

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

        def lapse() -> None:
            if not session.attached:
                del self._sessions[debug_request.id]

        asyncio.get_running_loop().call_later(_LAPSE_S, lapse)
        return debug_request.id

    async def AttachSession(  # type: ignore[override]
        self, request_iterator: AsyncIterator[api.AttachSessionRequest], context: Any
    ) -> None:
        requests = aiter(request_iterator)
        first = await anext(requests, api.AttachSessionRequest())
        session = self._sessions.get(first.session_id)
        if not session or session.attached or session.job.owner != caller_of(context).name:
            raise YarnGpuError(
                "You have no such session, or it has been used or has lapsed. Open another.",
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
        ranks = {rank for w in choice.among(attempt.slots) for rank in _ranks(attempt.slots[w])}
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
        for who, count, most in (
            (f"Job {job.id}", sum(each.id == job.id for each in jobs), MAX_SESSIONS_PER_JOB),
            (job.owner, sum(each.owner == job.owner for each in jobs), MAX_SESSIONS_PER_USER),
            ("The scheduler", len(jobs), MAX_SESSIONS),
        ):
            if count >= most:
                raise YarnGpuError(
                    f"{who} has {most} sessions, which is the limit. End an `exec` or a "
                    "`port-forward`, and try again.",
                    reason="TOO_MANY_STREAMS",
                )


class Grouping:
    """Groups a role's ranks that have equal stacks, within a size limit. Workers are untrusted."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.complete = asyncio.Event()
        self._unheard = set(range(len(slots)))
        self._slots = slots
        # The key is a role and a serialized stack.
        self._ranks: dict[tuple[str, bytes], set[int]] = defaultdict(set)
        self._bytes = 0

    def add(self, answer: WorkerStacks) -> None:
        if answer.worker not in self._unheard:
            return
        self._unheard.remove(answer.worker)
        slot = self._slots[answer.worker]
        own = _ranks(slot)
        unplaced = set(own)
        for group in answer.groups[: min(_MAX_GROUPS_PER_WORKER, _MAX_STACKS_PER_RANK * len(own))]:
            ranks = {rank for rank in group.ranks[: len(own)] if rank in own}
            key = (slot.role, group.stack.SerializeToString(deterministic=True))
            cost = 4 * len(ranks) + (0 if key in self._ranks else sum(map(len, key)) + 16)
            if ranks and self._bytes + cost <= MAX_PAGE_BYTES:
                self._bytes += cost
                self._ranks[key] |= ranks
                unplaced -= ranks
        self._ranks[slot.role, _LEFT_OUT] |= unplaced
        if not self._unheard:
            self.complete.set()

    def groups(self) -> list[StackGroup]:
        for slot in (self._slots[worker] for worker in self._unheard):
            self._ranks[slot.role, _SILENT].update(_ranks(slot))
        groups = [
            StackGroup(role=role, ranks=sorted(ranks), stack=Stack.FromString(stack))
            for (role, stack), ranks in self._ranks.items()
            if ranks
        ]
        return sorted(groups, key=lambda group: (group.stack.child, group.ranks[0]))


def _ranks(slot: Slot) -> range:
    return range(slot.first_rank, slot.first_rank + slot.ranks)


async def collect_stacks(
    masters: MasterConnections, job_id: str, attempt: Attempt
) -> GetStacksResponse:
    grouping = Grouping(attempt.slots)
    request = Errand(id=secrets.token_hex(16), attempt=attempt.number)
    with masters.debug_request(job_id, request, Answers(grouping.add)):
        await wait_for_event(grouping.complete, _STACKS_TIMEOUT_S)
    return GetStacksResponse(job_id=job_id, attempt=attempt.number, groups=grouping.groups())
