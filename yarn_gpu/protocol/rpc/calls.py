"""The calls between a scheduler, a master and a worker, all of which are safe to repeat.

On a two-way stream, each side sends its whole state, on a change and as a heartbeat.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

import grpc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.leases import HEARTBEAT_S
from yarn_gpu.protocol.rpc.endpoint import Endpoint

Sent = TypeVar("Sent")
Received = TypeVar("Received")

# What reading or writing raises once the other side has gone.
BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)
_log = logging.getLogger(__name__)
AGAIN_S = 0.2
# Side messages are requests that time out, so the oldest are dropped if the peer stops reading.
_MAX_SIDE_MESSAGES = 4096


async def call_with_retry(
    method: Any, request: Any, server: Endpoint, timeout_s: float | None = None
) -> Any:
    """Make a call, and repeat it while the server is unavailable.

    gRPC's `wait_for_ready` covers a server that is not up yet, but not one that goes during the
    call.
    """
    now_s = asyncio.get_running_loop().time
    start_s = now_s()
    while True:
        left_s = None if timeout_s is None else max(0, start_s + timeout_s - now_s())
        try:
            return await method(
                request, metadata=server.metadata, wait_for_ready=True, timeout=left_s
            )
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
        await asyncio.sleep(AGAIN_S)


async def first_of(calls: Iterable[Coroutine[None, None, Received]]) -> Received:
    """Make a call to every scheduler at once, and return or raise what the first to answer says.

    A standby gives no answer, and so a scheduler that is frozen or gone delays nothing.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())


class Outbox(Generic[Sent]):
    """Holds what one side of a stream sends next. Only the newest state is ever sent."""

    def __init__(self, state: Callable[[], Sent]) -> None:
        self.heartbeat_s = HEARTBEAT_S
        self._state = state
        self._side_messages: deque[Sent] = deque(maxlen=_MAX_SIDE_MESSAGES)
        self._wake = asyncio.Event()

    @property
    def is_due(self) -> bool:
        return self._wake.is_set()

    def changed(self) -> None:
        self._wake.set()

    def put(self, message: Sent) -> None:
        self._side_messages.append(message)
        self._wake.set()

    async def write_to(self, stream: Any) -> None:
        while True:
            self._wake.clear()
            try:
                state = self._state()
            except YarnGpuError:
                # A scheduler that is no longer active has nothing more to say.
                raise
            except Exception:
                # `run_stream` drops a writer's error, and the other side would see only silence.
                _log.exception("Cannot build the next message, so this stream falls silent")
                raise
            await stream.write(state)
            while self._side_messages:
                await stream.write(self._side_messages.popleft())
            # A timer is cheaper than a timeout, which would raise an exception for each heartbeat.
            timer = asyncio.get_running_loop().call_later(self.heartbeat_s, self._wake.set)
            try:
                await self._wake.wait()
            finally:
                timer.cancel()


async def run_stream(
    stream: Any,
    incoming: AsyncIterable[Received],
    outbox: Outbox[Sent],
    receive: Callable[[Received], None],
) -> None:
    """Send and receive until the peer stops. `stream` is a client's call or a server's context."""
    writer = asyncio.create_task(outbox.write_to(stream))
    try:
        async for message in incoming:
            receive(message)
    finally:
        writer.cancel()
        # A broken stream fails the writer too, and the reader has the better error.
        await asyncio.gather(writer, return_exceptions=True)


async def run_stream_with_retry(
    dial: Callable[[], Any],
    outbox: Outbox[Sent],
    receive: Callable[[Received], None],
    again_s: float = AGAIN_S,
) -> None:
    """Reopen the stream whenever it breaks, and return once the server refuses the caller's token.

    If `dial` does not wait for the server to be ready, this also returns when the port is closed.
    """
    while True:
        call = dial()
        try:
            await run_stream(call, call, outbox, receive)
        except grpc.aio.AioRpcError as error:
            is_closed = "Connection refused" in (error.details() or "")
            if is_closed or error.code() == grpc.StatusCode.UNAUTHENTICATED:
                return
        finally:
            call.cancel()
        await asyncio.sleep(again_s)


async def relay(context: Any, requests: AsyncIterator[Any], call: Any) -> None:
    """Connect a call that we serve to one that we make. A slow reader slows the writer down."""

    async def pump(messages: Any, stream: Any) -> None:
        with contextlib.suppress(*BROKEN):
            async for message in messages:
                await stream.write(message)

    pumps = [asyncio.create_task(pump(*ends)) for ends in ((requests, call), (call, context))]
    try:
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
    finally:
        call.cancel()
        for task in pumps:
            task.cancel()
