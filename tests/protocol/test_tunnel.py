"""Both ends of a tunnel, joined directly, between real sockets."""

import asyncio
import contextlib
import functools
import os
import random
import socket

import pytest

from yarn_gpu.base.sockets import is_own_connection, peer_uid
from yarn_gpu.protocol import tunnel
from yarn_gpu.protocol.tunnel import WINDOW_BYTES, Tunnel
from yarn_gpu.v1.debug_pb2 import TunnelFrame


def pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        outer = socket.create_connection(listener.getsockname(), timeout=60)
        return outer, listener.accept()[0]


class Joined:
    def __init__(self):
        self.carried, self.tasks = 0, []
        self.ends = [Tunnel(functools.partial(self._pass, to)) for to in (1, 0)]
        self.sockets = contextlib.ExitStack()

    def _pass(self, to, frame):
        self.carried += len(frame.data)
        asyncio.get_running_loop().call_soon(self.ends[to].receive, frame)

    def connect(self):
        """The browser's socket and the server's."""
        number, outers = len(self.tasks), []
        for end in self.ends:
            outer, inner = pair()
            for each in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                outer.setsockopt(socket.SOL_SOCKET, each, 1 << 17)
                inner.setsockopt(socket.SOL_SOCKET, each, 1 << 17)
            inner.setblocking(False)
            self.tasks.append(end.add(number, functools.partial(asyncio.sleep, 0, inner)))
            outers.append(self.sockets.enter_context(outer))
        return outers


def joined(test):
    """Every connection must be over, at both ends, once the test has closed its sockets."""

    async def run():
        ends = Joined()
        async with asyncio.timeout(60):
            with ends.sockets:
                await test(ends)
            await asyncio.wait(ends.tasks)
        assert not any(task.exception() for task in ends.tasks if not task.cancelled())

    def run_in_a_loop():
        asyncio.run(run())

    return run_in_a_loop


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def send_and_end(connection, data):
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


async def exchange(sender, receiver, data):
    sending = asyncio.to_thread(send_and_end, sender, data)
    assert (await asyncio.gather(sending, asyncio.to_thread(read_all, receiver)))[1] == data


async def fill(connection):
    """Write until nothing more is taken."""
    connection.setblocking(False)
    refusals = 0
    while refusals < 20:
        try:
            connection.send(bytes(1 << 16))
            refusals = 0
        except BlockingIOError:
            refusals += 1
        await asyncio.sleep(0.001 * bool(refusals))


@joined
async def test_an_answer_can_follow_a_half_close(ends):
    browser, server = ends.connect()
    data = random.Random(0).randbytes(3 * WINDOW_BYTES + 1)
    await exchange(browser, server, data)
    await exchange(server, browser, data[::-1])


@joined
async def test_a_stalled_reader_holds_up_only_its_own_writer(ends):
    _stalled, flood = ends.connect()
    await fill(flood)
    assert ends.carried < 2 * WINDOW_BYTES
    await exchange(*ends.connect(), b"still moving")


@joined
async def test_a_reset_arrives_as_a_reset_after_the_data(ends):
    browser, server = ends.connect()
    server.sendall(b"half a reply")
    tunnel.reset(server)
    assert await asyncio.to_thread(browser.recv, 100) == b"half a reply"
    with pytest.raises(ConnectionResetError):
        await asyncio.to_thread(browser.recv, 100)


@joined
async def test_a_lost_tunnel_does_not_look_like_the_end_of_a_reply(ends):
    browser, server = ends.connect()
    server.sendall(b"half")
    assert await asyncio.to_thread(browser.recv, 100) == b"half"
    await ends.ends[0].close()
    with pytest.raises(ConnectionResetError):
        browser.recv(100)


@pytest.fixture
def _short_linger(monkeypatch):
    monkeypatch.setattr(tunnel, "_LINGER_S", 0.01)


@pytest.mark.usefixtures("_short_linger")
@joined
async def test_a_connection_that_is_full_both_ways_ends_when_one_side_goes(ends):
    browser, server = ends.connect()
    await asyncio.gather(fill(browser), fill(server))
    browser.close()
    await asyncio.wait(ends.tasks)


@joined
async def test_a_peer_that_ignores_the_window_is_reset(ends):
    browser, _server = ends.connect()
    ends.ends[0].receive(TunnelFrame(connection=0, data=bytes(WINDOW_BYTES + 1)))
    with pytest.raises(ConnectionResetError):
        await asyncio.to_thread(browser.recv, 100)


def test_only_an_open_connection_has_an_account():
    outer, inner = pair()
    with inner:
        ends = outer.getsockname(), outer.getpeername()
        outer.shutdown(socket.SHUT_WR)
        assert peer_uid(inner) == os.geteuid()
        assert is_own_connection(*ends)
        outer.close()
        # The kernel shows a closed socket as root's.
        assert peer_uid(inner) is None
        assert not is_own_connection(*ends)
