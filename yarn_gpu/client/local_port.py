"""The port on this machine that `port-forward` opens, for this account alone."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Callable

from yarn_gpu.base.sockets import peer_uid
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.tunnel import reset

_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_TRIES_FOR_A_FREE_PORT = 20


class LocalPort:
    """Listens on loopback, and turns away the connections of other accounts."""

    def __init__(self, port: int, note: Callable[[str], None]) -> None:
        """Port 0 takes a free one."""
        self._note = note
        self._refused: set[int | None] = set()
        for _ in range(1 if port else _TRIES_FOR_A_FREE_PORT):
            try:
                self.listeners = _listen(port)
                break
            except OSError as error:
                cause = os.strerror(error.errno or 0)
        else:
            raise YarnGpuError(
                f"Cannot listen on port {port} of this machine: {cause}. Give another LOCAL, or 0 "
                "for any free port.",
                reason="CANNOT_LISTEN",
            )
        self.port: int = self.listeners[0].getsockname()[1]

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()

    async def accept(self, listener: socket.socket) -> socket.socket:
        while True:
            await _readable(listener)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                connection, _ = listener.accept()
                if self._admits(connection):
                    connection.setblocking(False)
                    return connection
                reset(connection)

    def _admits(self, connection: socket.socket) -> bool:
        uid = None
        with contextlib.suppress(OSError):
            uid = peer_uid(connection)
        if uid == os.geteuid():
            return True
        if uid not in self._refused:
            self._refused.add(uid)
            whose = "an unknown account" if uid is None else f"another account (uid {uid})"
            self._note(f"Refused a connection from {whose}. Only your own programs get through.")
        return False


async def _readable(listener: socket.socket) -> None:
    """Wait for a connection. `sock_accept` prints a traceback if one comes as it is cancelled."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(listener)


def _listen(port: int) -> list[socket.socket]:
    """Take both addresses of `localhost`, or another account could pose as the job on the other."""
    with contextlib.ExitStack() as cleanup:
        listeners = [cleanup.enter_context(socket.create_server(("127.0.0.1", port)))]
        try:
            address = ("::1", listeners[0].getsockname()[1])
            listeners.append(socket.create_server(address, family=socket.AF_INET6))
        except OSError as error:
            if error.errno not in _NO_IPV6:
                raise
        cleanup.pop_all()
    for listener in listeners:
        listener.setblocking(False)
    return listeners
