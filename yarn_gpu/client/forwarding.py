"""The client's side of `port-forward`: it keeps a tunnel open to whichever attempt is running."""

import asyncio
import contextlib
import itertools
import queue
import socket
import time
from collections.abc import Callable, Iterator

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.client.client import Client, has_ended
from yarn_gpu.client.local_port import LocalPort
from yarn_gpu.client.transport import Retry
from yarn_gpu.errors import UnreachableError, YarnGpuError
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.protocol.tunnel import MAX_CONNECTIONS, Tunnel, reset
from yarn_gpu.spec.session_terms import KEEPALIVE_S
from yarn_gpu.v1 import debug_pb2 as api
from yarn_gpu.v1.debug_pb2_grpc import DebugServiceStub
from yarn_gpu.v1.job_pb2 import JOB_STATE_RUNNING, Job

_RETRY_DELAY_S = 1.0
# A connection that comes while there is no tunnel waits this long for one.
_HOLD_S = 5.0
# After these errors, a later try can succeed.
_RETRIED_REASONS = ("WRONG_STATE", "MASTER_AWAY", "SESSION_LOST", "SESSION_NOT_FOUND")
_PORT_STATES = {
    api.PORT_STATE_OPEN: "Forwarding to {port}.",
    api.PORT_STATE_CLOSED: "Waiting for the job to listen on {port}.",
    api.PORT_STATE_FOREIGN: "Waiting: a program that is not the job's holds {port}, and it is not "
    "forwarded to. Give the job's server another port.",
}


class PortForward:
    """Forwards a local port to a port of a job's worker, until the job ends.

    A thread makes the client's blocking calls, and the event loop serves the connections.
    """

    def __init__(
        self,
        client: Client,
        request: api.OpenTunnelRequest,
        *,
        listening: Callable[[int], None],
        note: Callable[[str], None],
    ) -> None:
        """`listening` is called once, with the local port. `note` gets what the user is told."""
        self._client, self._request = client, request
        self._listening, self._note = listening, note
        self._said = ""
        self._local: LocalPort | None = None
        self._accepting: list[asyncio.Task[None]] = []
        self._tunnel: Tunnel | None = None
        self._frames: queue.SimpleQueue[api.TunnelFrame | None] = queue.SimpleQueue()
        self._has_tunnel = asyncio.Event()
        self._room = asyncio.Semaphore(MAX_CONNECTIONS)
        self._numbers = itertools.count(1)

    async def run(self, local_port: int | None) -> Job:
        """Return the job once it has ended.

        Without `local_port`, nothing listens here until the job does. The job may run on this very
        machine, and must get its port first.
        """
        self._loop = asyncio.get_running_loop()
        try:
            async with asyncio.TaskGroup() as self._tasks:
                session_id = await in_thread(self._open_first)
                if local_port is not None:
                    self._listen(LocalPort(local_port, self._note))
                while True:
                    if session_id:
                        await self._carry(session_id)
                    if has_ended(job := await in_thread(self._wait_until_running)):
                        break
                    session_id = await in_thread(self._open)
                for task in self._accepting:
                    task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            if self._local:
                self._local.close()
        return job

    def _say(self, text: str) -> None:
        if self._said != text:
            self._said = text
            self._note(text)

    def _open_first(self) -> str:
        job = self._client.get_job(self._request.job_id)
        # A name could mean another job by the time of a requeue.
        self._request.job_id = job.id
        session_id = self._open()
        if has_ended(job):
            raise YarnGpuError(
                f"Job {job.id} is {state_name(job.state)}, so it has no ports.",
                reason="WRONG_STATE",
            )
        return session_id

    def _open(self) -> str:
        """Return a new session's id, or "" if it is worth trying again."""
        method = self._client.stub(DebugServiceStub).OpenTunnel
        try:
            return self._client.unary(method, self._request, retry=Retry.AFTER_RESTART).session_id
        except YarnGpuError as error:
            if error.reason == "MASTER_AWAY":
                self._say(f"Waiting for the master of job {self._request.job_id} to answer.")
            elif error.reason not in _RETRIED_REASONS:
                raise
        time.sleep(_RETRY_DELAY_S)
        return ""

    def _wait_until_running(self) -> Job:
        for job in self._client.watch(self._request.job_id):
            if job.state == JOB_STATE_RUNNING or has_ended(job):
                break
            state = state_name(job.state)
            cause = "" if job.reason in ("", state) else f" ({job.reason})"
            self._say(f"Waiting for job {job.id} to run. It is {state}{cause}.")
        return job

    async def _carry(self, session_id: str) -> None:
        """Serve connections through one session, until that is lost."""
        self._frames = queue.SimpleQueue()
        frames = self._frames
        self._tunnel = tunnel = Tunnel(frames.put)
        self._has_tunnel.set()
        try:
            await in_thread(self._attach, session_id, frames, tunnel)
        finally:
            self._has_tunnel.clear()
            self._tunnel = None
            frames.put(None)
        self._say("The connection to the worker has ended.")
        await asyncio.gather(tunnel.close(), asyncio.sleep(_RETRY_DELAY_S))

    def _attach(
        self, session_id: str, frames: queue.SimpleQueue[api.TunnelFrame | None], tunnel: Tunnel
    ) -> None:
        method = self._client.stub(DebugServiceStub).AttachSession
        call = self._client.stream(method, _requests(session_id, frames), retry=Retry.NEVER)
        try:
            with contextlib.closing(call), contextlib.suppress(UnreachableError):
                for response in call:
                    if (frame := response.frame).port_state == api.PORT_STATE_UNKNOWABLE:
                        raise YarnGpuError(
                            "The worker's system does not say who listens on a port, so the job's "
                            "ports cannot be told from others'. That needs Linux with sock_diag.",
                            reason="SESSION_REFUSED",
                        )
                    self._loop.call_soon_threadsafe(self._receive, tunnel, frame)
        except YarnGpuError as error:
            if error.reason not in _RETRIED_REASONS:
                raise

    def _receive(self, tunnel: Tunnel, frame: api.TunnelFrame) -> None:
        if not frame.port_state:
            tunnel.receive(frame)
        elif tunnel is self._tunnel:
            self._tasks.create_task(self._port_changed(frame.port_state))

    async def _port_changed(self, state: api.PortState.ValueType) -> None:
        port = self._request.port
        worker = f"{self._request.role or 'worker'} {self._request.worker}"
        if state == api.PORT_STATE_OPEN and not self._local:
            try:
                self._listen(LocalPort(port, self._note))
            except YarnGpuError:
                self._note(f"Port {port} is not free on this machine, so another is used.")
                self._listen(LocalPort(0, self._note))
        if text := _PORT_STATES.get(state):
            self._say(text.format(port=f"port {port} of {worker}"))

    def _listen(self, local: LocalPort) -> None:
        self._local = local
        self._accepting = [
            self._tasks.create_task(self._keep_accepting(local, listener))
            for listener in local.listeners
        ]
        self._listening(local.port)

    async def _keep_accepting(self, local: LocalPort, listener: socket.socket) -> None:
        while True:
            connection = await local.accept(listener)
            await self._room.acquire()
            task = self._tasks.create_task(self._serve(connection))
            task.add_done_callback(lambda _: self._room.release())

    async def _serve(self, connection: socket.socket) -> None:
        async def connect() -> socket.socket:
            return connection

        if self._tunnel is None:
            await wait_for_event(self._has_tunnel, _HOLD_S)
        if self._tunnel is None:
            reset(connection)
            return
        number = next(self._numbers)
        self._frames.put(api.TunnelFrame(connection=number, open=True))
        await self._tunnel.add(number, connect)


def _requests(
    session_id: str, frames: queue.SimpleQueue[api.TunnelFrame | None]
) -> Iterator[api.AttachSessionRequest]:
    yield api.AttachSessionRequest(session_id=session_id)
    while True:
        try:
            if (frame := frames.get(timeout=KEEPALIVE_S)) is None:
                return
            yield api.AttachSessionRequest(frame=frame)
        except queue.Empty:
            yield api.AttachSessionRequest()
