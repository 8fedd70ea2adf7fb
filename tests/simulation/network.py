"""Hosts that can be cut apart, and gRPC between them. The stubs and the servicers are real.

As over TCP, a stream keeps its order, and what is sent into a cut arrives once that heals. A stream
that breaks loses what was on its way, or delivers it after its successor's.
"""

import asyncio
import itertools
from collections import deque

import grpc

from simulation.clock import Killed

# gRPC's keepalive finds a stream broken after this long.
_KEEPALIVE_S = 25
_END = object()


class Network:
    def __init__(self, world):
        self.world, self.clock = world, world.clock
        self.servers = {}
        self.calls = {}
        # Each is a pair of hosts, or one host that is cut from all.
        self.cuts = []
        # Hosts whose messages come twice.
        self.repeating = []
        self._ports = itertools.count(10_000)

    def reaches(self, one, other):
        if not self.cuts or one == other:
            return True
        return not any(cut in self.cuts for cut in ((one,), (other,), (one, other), (other, one)))

    def heal(self, cut):
        self.cuts.remove(cut)
        for call in list(self.calls):
            for pipe in (call.up, call.down):
                if pipe.stalled_s is not None and self.reaches(call.client.host, call.server.host):
                    # TCP backs off, so each direction comes back in its own time.
                    back_off_s = min(12, self.clock.now_s - pipe.stalled_s)
                    pipe.stalled_s = None
                    pipe.hold(self.world.rng.uniform(0, back_off_s))

    def listen(self, server, address, keys):
        server.address = f"{server.process.host}:{next(self._ports)}"
        return server.address

    def calls_of(self, process):
        return [call for call in self.calls if process in (call.client, call.server)]


class Server:
    def __init__(self, network, gate):
        self.network, self.gate, self.process = network, gate, network.clock.process
        self.address, self.handlers = "", {}

    def add_generic_rpc_handlers(self, handlers):
        pass

    def add_registered_method_handlers(self, service, handlers):
        self.handlers |= {f"/{service}/{name}": handler for name, handler in handlers.items()}

    async def start(self):
        self.network.servers[self.address] = self

    async def stop(self, grace):
        self.network.servers.pop(self.address, None)
        if tasks := [c.task for c in self.network.calls if c.server is self.process and c.task]:
            await asyncio.wait(tasks, timeout=grace)


class Channel:
    def __init__(self, network, endpoint):
        self._network, self._address = network, endpoint.address

    def stream_stream(self, method, request_serializer, response_deserializer, **_):
        def dial(metadata, wait_for_ready):
            codec = (request_serializer, response_deserializer)
            return Call(self._network, self._address, method, metadata, *codec)

        return dial

    def unary_unary(self, *args, **kwargs):
        dial = self.stream_stream(*args, **kwargs)

        async def ask(request, metadata, wait_for_ready, timeout=None):
            call = dial(metadata, wait_for_ready)
            try:
                async with asyncio.timeout(timeout):
                    await call.write(request)
                    return await anext(call)
            except TimeoutError:
                raise rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED) from None
            finally:
                call.cancel()

        return ask


def rpc_error(code, details=""):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class _Inbox:
    def __init__(self, process, decode):
        self._process, self._decode = process, decode
        self._items, self._waiter = deque(), None

    def put(self, item):
        self._items.append(item)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._items:
            self._waiter = self._process.create_future()
            await self._waiter
        item = self._items.popleft()
        if type(item) is bytes:
            return self._decode(item)
        raise StopAsyncIteration if item is _END else item


class _Pipe:
    """One direction of a stream."""

    def __init__(self, call, source, target, deliver):
        self._call, self._source, self._target, self._deliver = call, source, target, deliver
        self.queue = deque()
        self.held_until_s, self.stalled_s = 0, None
        # The last message, or none.
        self.last = ()

    def send(self, item):
        network = self._call.network
        self.queue.append(item)
        if type(item) is bytes:
            self.last = (item,)
            if network.repeating and self._source in network.repeating:
                self.queue.append(item)
        network.clock.after(0.001 + 0.02 * network.world.rng.random(), self.flush)

    def hold(self, seconds):
        clock = self._call.network.clock
        self.held_until_s = max(self.held_until_s, clock.now_s + seconds)
        clock.after(seconds, self.flush)

    def flush(self):
        network = self._call.network
        if not network.reaches(self._source, self._target):
            self.stalled_s = self.stalled_s or network.clock.now_s
            self._call.stalled()
        elif network.clock.now_s >= self.held_until_s:
            while self.queue:
                self._deliver(self.queue.popleft())


class Call(_Inbox):
    """The client's end. The server's is a `_Context`."""

    def __init__(self, network, address, method, metadata, encode, decode):
        super().__init__(network.clock.process, decode)
        self.network, self.client, self.metadata = network, network.clock.process, metadata
        self.server = self.task = self.up = self.down = self._keepalive = None
        self._address, self._method, self._encode = address, method, encode
        self._connected = asyncio.Event()
        self._open = True
        self._connect()

    def _connect(self):
        network, client = self.network, self.client
        if client.dead or not self._open:
            return
        server = network.servers.get(self._address)
        if (
            not server
            or server.process.halted
            or not network.reaches(client.host, server.process.host)
        ):
            network.clock.after(1, self._connect, process=client)
            return
        self.server, handler = server.process, server.handlers[self._method]
        self._context = _Context(self, handler)
        self.up = _Pipe(self, client.host, self.server.host, self._at_server)
        self.down = _Pipe(self, self.server.host, client.host, self._at_client)
        network.calls[self] = None
        client.on_exit.append(self.cancel)
        self.server.on_exit.append(lambda: self.down.send(rpc_error(grpc.StatusCode.UNAVAILABLE)))
        self.task = self.server.create_task(self._context.serve(server.gate, self._method))
        self._connected.set()

    async def write(self, message):
        if not self.up:
            await self._connected.wait()
        if self._open and not self.client.dead:
            self.up.send(self._encode(message))

    def cancel(self):
        if self._open and self.up:
            self.up.send(_END)
        self._open = False

    def reset(self, *, lingers=False):
        """If it `lingers`, the server has yet to notice, and still gets what was on its way."""
        self._at_client(rpc_error(grpc.StatusCode.UNAVAILABLE))
        if not lingers:
            self.up.queue.clear()
            self._at_server(_END)

    def stalled(self):
        if not self._keepalive:
            self._keepalive = self.network.clock.after(_KEEPALIVE_S, self._ping)

    def _ping(self):
        self._keepalive = None
        if not self.network.reaches(self.client.host, self.server.host):
            self.reset()

    def _at_server(self, item):
        if item is _END:
            self.network.calls.pop(self, None)
            self.server.call_soon(self.task.cancel)
        else:
            self._context.put(item)

    def _at_client(self, item):
        if self._open:
            self.put(item)
            if type(item) is not bytes:
                self.cancel()


class _Context(_Inbox):
    def __init__(self, call, handler):
        super().__init__(call.server, handler.request_deserializer)
        self._call, self._handler = call, handler

    def invocation_metadata(self):
        return self._call.metadata

    async def write(self, message):
        if not self._process.dead:
            self._call.down.send(self._handler.response_serializer(message))

    async def abort(self, code, details, trailers=()):
        raise rpc_error(code, details)

    async def serve(self, gate, method):
        status, world = _END, self._call.network.world
        try:
            if not gate(method, dict(self._call.metadata)["authorization"].partition(" ")[2]):
                raise rpc_error(grpc.StatusCode.UNAUTHENTICATED)
            if self._handler.stream_stream:
                await self._handler.stream_stream(self, self)
            else:
                await self.write(await self._handler.unary_unary(await anext(self), self))
        except grpc.aio.AioRpcError as error:
            status = error
        except Killed:
            return
        except Exception as error:
            world.crashed(method, error)
        if not self._process.dead:
            self._call.down.send(status)
