"""The open streams to masters, through which other calls reach a job's workers."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.calls import Outbox
from yarn_gpu.v1.gang_pb2 import Errand, Output, OutputRequest, SessionOutput, WorkerStacks
from yarn_gpu.v1.master_pb2 import SyncAllocationResponse
from yarn_gpu_scheduler.engine.engine import Engine

_OUTPUT_TIMEOUT_S = 2.0


@dataclass
class Answers:
    """Where the answers to one debug request go."""

    stacks: Callable[[WorkerStacks], None] = lambda _stacks: None
    # It is given the master's call and its messages. That call stays open until this returns.
    session: Callable[[Any, AsyncIterator[SessionOutput]], Awaitable[None]] | None = None


class _Connection(NamedTuple):
    outbox: Outbox[SyncAllocationResponse]
    closed: asyncio.Future[None]


class MasterConnections:
    """Sends requests for logs, stacks and sessions to a job's master, and routes the answers.

    Answers are looked up by job too, so a master cannot answer for another job.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._connections: dict[str, _Connection] = {}
        self._run_for_s: dict[str, float] = {}
        self._answers: dict[tuple[str, str], Answers] = {}
        self._outputs: dict[tuple[str, int], asyncio.Future[Output]] = {}
        self._request_ids = itertools.count(1)

    def __len__(self) -> int:
        return len(self._connections)

    @contextlib.contextmanager
    def connected(self, job_id: str, outbox: Outbox[SyncAllocationResponse]) -> Iterator[None]:
        """Register a master's stream for as long as the block runs. The newest stream wins."""
        connection = _Connection(outbox, asyncio.get_running_loop().create_future())
        self._connections[job_id] = connection
        try:
            yield
        finally:
            connection.closed.set_result(None)
            if self._connections.get(job_id) is connection:
                del self._connections[job_id]
                self._run_for_s.pop(job_id, None)

    def note_run_for(self, job_id: str, run_for_s: float) -> None:
        self._run_for_s[job_id] = run_for_s

    def run_for_s(self, job_id: str) -> float:
        """Return how long the job's master says that it lets the attempt run, or 0."""
        return self._run_for_s.get(job_id, 0)

    def check_connected(self, job_id: str) -> None:
        if job_id not in self._connections:
            raise YarnGpuError(
                f"The master of job {job_id} is not in touch just now. Try again in a few seconds.",
                reason="MASTER_AWAY",
            )

    @contextlib.contextmanager
    def debug_request(self, job_id: str, request: Errand, answers: Answers) -> Iterator[None]:
        """Send the request, and accept answers to it for as long as the block runs."""
        self.check_connected(job_id)
        self._connections[job_id].outbox.put(SyncAllocationResponse(errand=request))
        self._answers[job_id, request.id] = answers
        try:
            yield
        finally:
            del self._answers[job_id, request.id]

    def answers(self, job_id: str, request_id: str) -> Answers | None:
        return self._answers.get((job_id, request_id))

    async def ask_worker(
        self, job_id: str, attempt: int, worker: int, offset: int
    ) -> Output | None:
        """Return the end of a running worker's log, or None if the worker does not answer."""
        connection, running = self._connections.get(job_id), self._engine.job(job_id).attempt
        if not connection or not running or running.number != attempt:
            return None
        request = OutputRequest(
            id=next(self._request_ids), worker=worker, offset=offset, attempt=attempt
        )
        answer = self._outputs[job_id, request.id] = asyncio.get_running_loop().create_future()
        connection.outbox.put(SyncAllocationResponse(output_request=request))
        try:
            either: list[asyncio.Future[Any]] = [answer, connection.closed]
            await asyncio.wait(either, timeout=_OUTPUT_TIMEOUT_S, return_when="FIRST_COMPLETED")
        finally:
            self._outputs.pop((job_id, request.id), None)
        return answer.result() if answer.done() else None

    def take_output(self, job_id: str, output: Output) -> None:
        if answer := self._outputs.pop((job_id, output.id), None):
            answer.set_result(output)
