"""The master's gRPC server, which its workers call."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from yarn_gpu.protocol.rpc.calls import Outbox, relay, run_stream
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Errand, OutputRequest, SessionOutput
from yarn_gpu.v1.worker_pb2_grpc import GangServiceServicer

_Context = grpc.aio.ServicerContext[Any, Any]


class GangService(GangServiceServicer):
    """Gives each worker the job's configuration, and exchanges reports and orders with it."""

    def __init__(
        self,
        task: wire.GetTaskResponse,
        response_for: Callable[[int], wire.SyncWorkerResponse],
        receive: Callable[[wire.SyncWorkerRequest], None],
        dial_session: Callable[[], Any],
    ) -> None:
        self._task_response, self._task = task, task.task
        self._dial_session = dial_session
        self._response_for = response_for
        self._receive = receive
        self._outboxes: dict[int, Outbox[wire.SyncWorkerResponse]] = {}
        self.has_disconnected_worker = asyncio.Event()
        self.has_disconnected_worker.set()

    def send_order(self, worker: int) -> None:
        if worker in self._outboxes:
            self._outboxes[worker].changed()

    def request_output(self, request: OutputRequest) -> None:
        if request.worker in self._outboxes:
            self._outboxes[request.worker].put(wire.SyncWorkerResponse(output_request=request))

    def send_errand(self, errand: Errand) -> None:
        for worker, outbox in self._outboxes.items():
            if not errand.HasField("session") or errand.session.worker == worker:
                outbox.put(wire.SyncWorkerResponse(errand=errand))

    async def JoinSession(  # type: ignore[override]
        self, request_iterator: AsyncIterator[SessionOutput], context: _Context
    ) -> None:
        await relay(context, request_iterator, self._dial_session())

    async def GetTask(self, request: wire.GetTaskRequest, context: Any) -> wire.GetTaskResponse:
        return self._task_response

    async def SyncWorker(  # type: ignore[override]
        self, request_iterator: AsyncIterator[wire.SyncWorkerRequest], context: _Context
    ) -> None:
        first = await anext(aiter(request_iterator), None)
        if first is None or first.report.worker >= len(self._task.slots):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "No such worker.")
        worker = first.report.worker
        outbox = Outbox(lambda: self._response_for(worker))
        self._outboxes[worker] = outbox
        if len(self._outboxes) == len(self._task.slots):
            self.has_disconnected_worker.clear()
        try:
            self._receive(first)
            await run_stream(context, request_iterator, outbox, self._receive)
        finally:
            if self._outboxes.get(worker) is outbox:
                del self._outboxes[worker]
                self.has_disconnected_worker.set()
