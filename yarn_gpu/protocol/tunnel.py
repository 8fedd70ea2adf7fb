"""Carries many TCP connections over one session. The client and the worker each have one end.

Each direction of a connection has a window, so a reader that stalls holds up only its own writer,
and an end can always take the next frame.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable

from yarn_gpu.spec.session_terms import PIECE_BYTES
from yarn_gpu.v1.debug_pb2 import TunnelFrame

MAX_CONNECTIONS = 256
WINDOW_BYTES = 1 << 20
# After a connection has broken on one side, what is already on its way gets this long to arrive.
_LINGER_S = 5.0
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

Send = Callable[[TunnelFrame], None]
Connect = Callable[[], Awaitable[socket.socket]]


class Tunnel:
    """One end of a tunnel. `send` must not block; the windows limit how much it is given."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._connections: dict[int, _Connection] = {}

    def __len__(self) -> int:
        return len(self._connections)

    def add(self, number: int, connect: Connect) -> asyncio.Task[None]:
        """Carry the socket that `connect` returns. The task ends when that has been closed."""
        connection = self._connections[number] = _Connection(number, self._send, connect)
        connection.task.add_done_callback(lambda _: self._connections.pop(number, None))
        return connection.task

    def receive(self, frame: TunnelFrame) -> None:
        if connection := self._connections.get(frame.connection):
            connection.receive(frame)

    async def close(self) -> None:
        """Deliver what has arrived, and then reset every connection."""
        connections = list(self._connections.values())
        for connection in connections:
            connection.receive(TunnelFrame(reset=True))
        await asyncio.gather(*(each.task for each in connections), return_exceptions=True)


def reset(connection: socket.socket) -> None:
    """Close it with an error, so that its peer cannot take a part of a reply for the whole."""
    with connection, contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


class _Connection:
    """Copies between one socket and the tunnel, with each direction ending by itself."""

    def __init__(self, number: int, send: Send, connect: Connect) -> None:
        self._number, self._send = number, send
        self._loop = asyncio.get_running_loop()
        self._unwritten = bytearray()
        self._has_ended = self._is_reset = self._is_delivered = False
        self._arrived = asyncio.Event()
        self._room = WINDOW_BYTES
        self._has_room = asyncio.Event()
        self._linger: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run(connect))

    def receive(self, frame: TunnelFrame) -> None:
        if self._is_reset:
            return
        if frame.reset or len(self._unwritten) + len(frame.data) > WINDOW_BYTES:
            self._is_reset = True
            self._end_soon()
        elif frame.written_bytes:
            self._room += frame.written_bytes
            self._has_room.set()
        else:
            self._unwritten += frame.data
            self._has_ended |= frame.end
        self._arrived.set()

    def _end_soon(self) -> None:
        self._linger = self._linger or self._loop.call_later(_LINGER_S, self.task.cancel)

    async def _run(self, connect: Connect) -> None:
        is_whole = False
        try:
            with await connect() as connection:
                try:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    async with asyncio.TaskGroup() as both:
                        reading = both.create_task(self._read(connection))
                        both.create_task(self._write(connection, reading))
                    is_whole = self._is_delivered and not reading.cancelled()
                finally:
                    if not self._is_delivered:
                        reset(connection)
        except* OSError:
            pass
        finally:
            if self._linger:
                self._linger.cancel()
            if not is_whole:
                self._send(TunnelFrame(connection=self._number, reset=True))

    async def _read(self, connection: socket.socket) -> None:
        while True:
            while self._room <= 0:
                self._has_room.clear()
                await self._has_room.wait()
            data = await self._loop.sock_recv(connection, min(self._room, PIECE_BYTES))
            if not data:
                break
            self._room -= len(data)
            self._send(TunnelFrame(connection=self._number, data=data))
        # A failed write has used up the socket's error, and then a reset reads like a proper end.
        if self._linger is None:
            self._send(TunnelFrame(connection=self._number, end=True))

    async def _write(self, connection: socket.socket, reading: asyncio.Task[None]) -> None:
        try:
            await self._deliver(connection)
        except OSError:
            # A server may answer and hang up before it has read the whole request.
            self._end_soon()
            return
        reading.add_done_callback(lambda _: self._arrived.set())
        while not (self._is_reset or reading.done()):
            self._arrived.clear()
            await self._arrived.wait()
        reading.cancel()

    async def _deliver(self, connection: socket.socket) -> None:
        """Write what the other end sends, until it ends its direction or resets."""
        written = 0
        while self._unwritten or not (self._has_ended or self._is_reset):
            if not self._unwritten:
                self._arrived.clear()
                await self._arrived.wait()
                continue
            piece = self._unwritten[:PIECE_BYTES]
            await self._loop.sock_sendall(connection, piece)
            del self._unwritten[: len(piece)]
            if (written := written + len(piece)) >= WINDOW_BYTES // 4:
                self._send(TunnelFrame(connection=self._number, written_bytes=written))
                written = 0
        if self._has_ended:
            connection.shutdown(socket.SHUT_WR)
            self._is_delivered = True
