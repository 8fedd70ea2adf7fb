"""The calls that masters make. Each runs as a user, and may affect only its own allocation."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NoReturn, TypeVar, cast

import grpc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.node_names import is_node
from yarn_gpu.protocol.rpc.calls import Outbox, run_stream
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.protocol.rpc.server import token_of
from yarn_gpu.protocol.rpc.status import abort
from yarn_gpu.v1 import master_pb2 as pb
from yarn_gpu.v1.gang_pb2 import Schedulers, SessionOutput
from yarn_gpu.v1.master_pb2_grpc import AllocationServiceServicer
from yarn_gpu_scheduler.api.master_connections import MasterConnections
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job, Outcome
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.files.runtimes import replaced_environment
from yarn_gpu_scheduler.files.storage_watch import launch_failure
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.reconcile import heartbeat, reports
from yarn_gpu_scheduler.reconcile.master_pool import UnwantedMasterError
from yarn_gpu_scheduler.reconcile.reconciler import Reconciler
from yarn_gpu_scheduler.state.database.errors import StoreLostError
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.lease import Lease
from yarn_gpu_scheduler.submit.submissions import Submissions

_Handler = TypeVar("_Handler", bound=Callable[..., Coroutine[Any, Any, Any]])

_MAX_ID_CHARACTERS = 200
_MAX_EPOCH = 2**64 - 1


def _while_active(handler: _Handler) -> _Handler:
    """Send the caller on to the next scheduler, unless this one is active throughout the call."""

    @functools.wraps(handler)
    async def call(self: "MastersApi", request: object, context: Any) -> Any:
        try:
            self._lease.check()
            response = await handler(self, request, context)
            self._lease.check()
        except StoreLostError as error:
            await abort(context, error)
        return response

    return cast(_Handler, call)


class MastersApi(AllocationServiceServicer):
    """Hands a master its job, and then exchanges reports and orders with it."""

    def __init__(
        self,
        engine: Engine,
        identity: Identity,
        submissions: Submissions,
        folders: JobFolders,
        reconciler: Reconciler,
        connections: MasterConnections,
        stores: Stores,
        endpoint: Callable[[], Endpoint],
        lease: Lease,
    ) -> None:
        self._lease = lease
        self._endpoint = endpoint
        self._engine = engine
        self._identity = identity
        self._submissions = submissions
        self._folders = folders
        self._stores = stores
        self._reconciler = reconciler
        self._connections = connections

    def admits(self, token: str) -> bool:
        """Whether a token belongs to an allocation that has not ended, or to a waiting master."""
        try:
            if name := self._identity.allocation_of_worker(token):
                is_wanted = False
            elif name := self._identity.allocation_of(token):
                is_over = not self._engine.live(name) and self._engine.knows(name)
                is_wanted = not is_over or self._reconciler.pool.has_master_named(name)
            else:
                return False
            if is_wanted or self._engine.live(name):
                return True
            self._engine.confirm_active()
        except StoreLostError:
            # The handler sends the caller on to the active scheduler, which may well want it.
            return True
        return False

    async def _disown(self, context: Any, message: str) -> NoReturn:
        """Make a master end its gang and exit. A scheduler with an old view must never do that."""
        self._engine.confirm_active()
        await abort(context, YarnGpuError(message, reason="UNAUTHENTICATED"))

    async def _caller(self, context: Any) -> tuple[ev.AllocationId, Job, Allocation]:
        name = self._identity.allocation_of(token_of(context.invocation_metadata()))
        if name and not self._engine.knows(name):
            # UNAUTHENTICATED would make the master end its gang. After a restore it should go on,
            # and renew its lease from its job folder.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The journal lacks its allocation.")
        if not name or not (live := self._engine.live(name)):
            await self._disown(context, "Its allocation has ended.")
        return name, *live

    def _schedulers(self) -> Schedulers:
        endpoint = self._endpoint()
        return Schedulers(address=endpoint.address, certificate=endpoint.certificate)

    def _node_of(self, reported: str) -> str:
        """Return the cluster's name for the node that a master reports, or "" if it has none."""
        return next((node for node in self._engine.nodes if is_node(reported, node)), "")

    @_while_active
    async def AwaitAllocation(
        self, request: pb.AwaitAllocationRequest, context: Any
    ) -> pb.AwaitAllocationResponse:
        """Hold a master's call, and answer with the token of the allocation that it is given."""
        if not (name := self._identity.allocation_of(token_of(context.invocation_metadata()))):
            await self._disown(context, "Only a master may call.")
        node = self._node_of(request.node)
        try:
            given = await self._reconciler.pool.await_allocation(name, request.application_id, node)
        except UnwantedMasterError:
            await self._disown(context, "It is no longer wanted.")
        answer = pb.AwaitAllocationResponse(schedulers=self._schedulers())
        if given and (live := self._engine.live(given)):
            answer.token = self._identity.master_token(given)
            answer.slots.extend(wire.slots_to_proto(live[1].slots))
        return answer

    @_while_active
    async def ClaimAllocation(
        self, request: pb.ClaimAllocationRequest, context: Any
    ) -> pb.ClaimAllocationResponse:
        name, job, allocation = await self._caller(context)
        node = self._node_of(request.node) or allocation.nodes[0]
        application_id = request.application_id[:_MAX_ID_CHARACTERS]
        schedulers = self._endpoint().addresses if self._lease.length_s else ()
        self._engine.handle(ev.MasterClaimed(name, application_id, node, schedulers))
        if allocation.application_id != application_id or allocation.outcome:
            await abort(context, YarnGpuError("The allocation is taken.", reason="ALREADY_CLAIMED"))
        task = self._submissions.task(job.id)
        task.slots.extend(wire.slots_to_proto(allocation.slots))
        # A master of the first release that was starting during the upgrade reads these instead.
        task.nodes.extend(allocation.nodes)
        task.worker_resources.CopyFrom(task.slots[0].resources)
        task.ranks_per_worker = task.slots[0].ranks
        task.allocation, task.silence_s = allocation.number, allocation.silence_s
        if job.status.choice:
            task.choice.CopyFrom(wire.choice_to_proto(job.status.choice))
        self._reconciler.heard_from(name)
        try:
            await self._folders.write(job.id)
            problem = await replaced_environment(self._stores, task)
            problem = problem or await self._submissions.sources.bind(task)
        except (OSError, YarnGpuError) as error:
            self._engine.handle(ev.AllocationEnded(name, launch_failure(error)))
            await abort(context, YarnGpuError(str(error), reason="STORAGE"))
        if problem:
            outcome = Outcome(EndReason.LAUNCH_FAILED, problem)
            self._engine.handle(ev.AllocationEnded(name, outcome))
            await abort(context, YarnGpuError(problem, reason="UNAUTHENTICATED"))
        return pb.ClaimAllocationResponse(
            task=task,
            start_timeout=wire.duration(allocation.deadline_s - self._engine.clock.now_s()),
            worker_token=self._identity.worker_token(name),
            schedulers=self._schedulers(),
        )

    @_while_active
    async def ReturnLease(
        self, request: pb.ReturnLeaseRequest, context: Any
    ) -> pb.ReturnLeaseResponse:
        name = self._identity.allocation_of_worker(token_of(context.invocation_metadata()))
        if not name:
            await abort(context, YarnGpuError("Only a worker may call.", reason="UNAUTHENTICATED"))
        self._engine.handle(ev.WorkersGone(name, (request.worker,)))
        return pb.ReturnLeaseResponse()

    @_while_active
    async def SyncAllocation(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.SyncAllocationRequest], context: Any
    ) -> None:
        """Turn the master's reports into events, and send it the order whenever that changes.

        The order is also sent at each heartbeat, which renews the master's lease.
        """
        name, job, allocation = await self._caller(context)
        last, ordered = pb.AllocationReport(), pb.AllocationOrder()
        from_s, epoch = 0.0, self._lease.epoch
        told: Endpoint | None = None

        def order(now_s: float) -> pb.AllocationOrder:
            return reports.order_for(self._engine, job, allocation, now_s)

        def state() -> pb.SyncAllocationResponse:
            nonlocal ordered, told
            self._lease.check()
            now_s = self._engine.clock.now_s()
            ordered, beat_s = order(now_s), heartbeat.heartbeat_s(len(self._connections))
            outbox.heartbeat_s = heartbeat.until_heartbeat_s(beat_s, job.number, now_s)
            news = None if told == self._endpoint() else self._schedulers()
            told = self._endpoint()
            return pb.SyncAllocationResponse(
                order=ordered, lease_from_s=from_s, heartbeat_s=beat_s, schedulers=news, epoch=epoch
            )

        outbox = Outbox(state)

        def receive(message: pb.SyncAllocationRequest) -> None:
            nonlocal last, from_s, epoch
            self._lease.check()
            if message.epoch > epoch:
                # Either we are stale, or the state has moved to a database with lower epochs.
                self._engine.confirm_active()
                epoch = min(message.epoch + 1, _MAX_EPOCH)
                outbox.changed()
            self._reconciler.heard_from(name)
            if allocation.outcome is None:
                from_s = max(from_s, message.sent_s)
            if message.HasField("output"):
                self._connections.take_output(job.id, message.output)
            elif message.HasField("stacks"):
                if answers := self._connections.answers(job.id, message.stacks.errand_id):
                    answers.stacks(message.stacks)
            elif message.report != last:
                last = message.report
                self._reported(name, job, last)
                if message.will_return:
                    self._reconciler.pool.expect_back(name, allocation)

        def changed() -> None:
            # Most changes come from the master's own report, and leave its order as it is.
            if not outbox.is_due and ordered != order(self._engine.clock.now_s()):
                outbox.changed()
            if allocation.end_s is not None:
                stream.cancel()

        stream = asyncio.ensure_future(run_stream(context, request_iterator, outbox, receive))
        try:
            with (
                self._connections.connected(job.id, outbox),
                self._engine.watching(job.id, changed, progress=False),
            ):
                await asyncio.wait([stream])
        finally:
            stream.cancel()
        if stream.done() and not stream.cancelled():
            stream.result()
        if allocation.end_s is not None:
            await self._caller(context)

    @_while_active
    async def RelaySession(  # type: ignore[override]
        self, request_iterator: AsyncIterator[SessionOutput], context: Any
    ) -> None:
        _, job, _ = await self._caller(context)
        messages = aiter(request_iterator)
        first = await anext(messages, SessionOutput())
        answers = self._connections.answers(job.id, first.errand_id)
        if answers and (join := answers.session):
            answers.session = None
            await join(context, messages)

    def _reported(self, name: ev.AllocationId, job: Job, report: pb.AllocationReport) -> None:
        if job.attempt and job.attempt.number == report.attempt:
            self._connections.note_run_for(job.id, report.run_for_s)
            own = {gpu.uuid for gpus in job.attempt.gpus for gpu in gpus}
            readings = {use.uuid: use for use in report.gpu_use if use.uuid in own}
            self._engine.gpu_use[job.id] = list(map(wire.bounded_use, readings.values()))
        for event in reports.events_of_report(self._engine, name, report):
            self._engine.handle(event)
