"""Two-way streams on which each side sends its whole state, on a change and as a heartbeat."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any, Generic, TypeVar

import grpc

from yarn_gpu.protocol.leases import HEARTBEAT_S

Sent = TypeVar("Sent")
Received = TypeVar("Received")

_log = logging.getLogger(__name__)
_REDIAL_S = 0.2
# Side messages are requests that time out, so the oldest are dropped if the peer stops reading.
_MAX_SIDE_MESSAGES = 4096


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
            except Exception:
                # `run_stream` drops a writer's error, and the other side would see only silence.
                _log.exception("Cannot say our state, so this stream falls silent")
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
    incoming: AsyncIterable[Received] | AsyncIterator[Received],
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
    dial: Callable[[], Any], outbox: Outbox[Sent], receive: Callable[[Received], None]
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
        await asyncio.sleep(_REDIAL_S)
