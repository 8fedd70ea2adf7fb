"""A worker's end of `port-forward`, which reaches only ports that the job's own processes hold."""

import asyncio
import contextlib
import os
import socket
from ipaddress import ip_address
from typing import Any

from yarn_gpu.base.sockets import Address, TcpSocket, listeners
from yarn_gpu.base.threads import in_thread
from yarn_gpu.protocol.tunnel import MAX_CONNECTIONS, Tunnel
from yarn_gpu.v1.debug_pb2 import AttachSessionResponse, PortState, TunnelFrame
from yarn_gpu.v1.gang_pb2 import SessionOutput
from yarn_gpu.worker.processes import procfs

_LOOPBACKS = (ip_address("127.0.0.1"), ip_address("::1"))
_ANY = {4: ip_address("0.0.0.0"), 6: ip_address("::")}
_POLL_S = 0.25
# Finding that a socket is not the job's takes a look at every process.
_FOREIGN_POLL_S = 2.0


class JobPort:
    """Connects to a port if one of this worker's descendants listens on it.

    The account would not tell, since without Kerberos all containers run as the same one.
    """

    def __init__(self, port: int) -> None:
        self._port = port
        self._own: set[TcpSocket] = set()

    async def state(self) -> PortState.ValueType:
        if not (found := listeners(self._port)):
            return PortState.PORT_STATE_CLOSED
        is_own = await self._own_addresses(found)
        return PortState.PORT_STATE_OPEN if is_own else PortState.PORT_STATE_FOREIGN

    async def connect(self) -> socket.socket:
        before = listeners(self._port)
        for address in await self._own_addresses(before):
            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                family = socket.AF_INET if address.version == 4 else socket.AF_INET6
                connection = cleanup.enter_context(socket.socket(family))
                connection.setblocking(False)
                loop = asyncio.get_running_loop()
                await loop.sock_connect(connection, (str(address), self._port))
                # Another program may have taken the port since it was checked.
                if _reached(address, listeners(self._port)) == _reached(address, before):
                    cleanup.pop_all()
                    return connection
        raise ConnectionRefusedError

    async def _own_addresses(self, found: set[TcpSocket]) -> list[Address]:
        """Return the addresses at which a connection can reach no socket but the job's."""
        if not found <= self._own:
            inodes = await in_thread(procfs.sockets_below, os.getpid())
            self._own = {each for each in found if each.inode in inodes}
        named = [each.address for each in found if not each.address.is_unspecified]
        return [
            address
            for address in dict.fromkeys([*_LOOPBACKS, *named])
            if (reached := _reached(address, found)) and reached <= self._own
        ]


def _reached(address: Address, found: set[TcpSocket]) -> set[TcpSocket]:
    """Return the listeners among which the kernel chooses for a connection to the address."""
    for bound in (address, _ANY[address.version], _ANY[6]):
        if reached := {each for each in found if each.address == bound}:
            return reached
    return set()


async def serve_tunnel(call: Any, messages: Any, number: int) -> None:
    """Carry the client's connections to the port, and report its state, until the call ends."""
    port = JobPort(number)
    frames: asyncio.Queue[TunnelFrame] = asyncio.Queue()
    tunnel = Tunnel(frames.put_nowait)

    async def send() -> None:
        while True:
            response = AttachSessionResponse(frame=await frames.get())
            await call.write(SessionOutput(response=response))

    async def report() -> None:
        reported = None
        while True:
            try:
                state = await port.state()
            except OSError:
                state = PortState.PORT_STATE_UNKNOWABLE
            if reported != (reported := state):
                frames.put_nowait(TunnelFrame(port_state=state))
            is_foreign = state == PortState.PORT_STATE_FOREIGN
            await asyncio.sleep(_FOREIGN_POLL_S if is_foreign else _POLL_S)

    tasks = [asyncio.create_task(send()), asyncio.create_task(report())]
    try:
        async for message in messages:
            frame = message.frame
            if not frame.open:
                tunnel.receive(frame)
            # A connection can linger here after the client has closed it.
            elif len(tunnel) < 2 * MAX_CONNECTIONS:
                tunnel.add(frame.connection, port.connect)
            else:
                frames.put_nowait(TunnelFrame(connection=frame.connection, reset=True))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, tunnel.close(), return_exceptions=True)
