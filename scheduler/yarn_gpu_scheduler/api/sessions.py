"""One session: a client's stream, joined to one that the job's master opens for it.

Each direction holds one message, so a side that does not read slows its peer and nothing else.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.rpc.calls import BROKEN
from yarn_gpu.spec.session_terms import PIECE_BYTES, SILENCE_S
from yarn_gpu.v1.debug_pb2 import AttachSessionRequest
from yarn_gpu.v1.gang_pb2 import Errand, SessionOutput
from yarn_gpu_scheduler.api.master_connections import Answers, MasterConnections
from yarn_gpu_scheduler.core.model.events import CancelRequested
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine

_JOIN_S = 20.0
# This many requests may be on their way before the worker confirms one.
_REQUESTS_AHEAD = 16
# After the attempt ends, output that is still on its way gets this long to arrive.
_LINGER_S = 2.0
# Only a worker of 0.1.0, which has no tunnels, ever refuses one.
_NO_TUNNELS = "This attempt began under an older yarn-gpu. Try again from the job's next start."


class Session:
    """Relays one `exec`, terminal or tunnel between a client and a worker, until either ends."""

    def __init__(
        self, engine: Engine, masters: MasterConnections, job: Job, request: Errand
    ) -> None:
        self.job = job
        self.attached = False
        self._engine = engine
        self._masters = masters
        self._request = request
        self._joined: asyncio.Future[tuple[Any, AsyncIterator[SessionOutput]]] = asyncio.Future()
        self._over = asyncio.Event()
        self._window = asyncio.Semaphore(_REQUESTS_AHEAD)
        # This is set once the worker has sent an exit code or a refusal.
        self._has_result = False

    async def run(
        self, first: AttachSessionRequest, requests: AsyncIterator[Any], client: Any
    ) -> None:
        tasks: list[asyncio.Task[None]] = []
        try:
            with self._masters.debug_request(
                self.job.id, self._request, Answers(session=self._join)
            ):
                if not (await asyncio.wait([self._joined], timeout=_JOIN_S))[0]:
                    raise self._lost("did not answer")
            master, outputs = self._joined.result()
            tasks += [
                asyncio.create_task(self._to_client(outputs, client)),
                asyncio.create_task(self._to_worker(first, requests, master)),
                asyncio.create_task(self._watch_attempt()),
            ]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            self._over.set()
            if not (self._request.session.argv or self._request.port or self._has_result) and tasks:
                # Rank 0 has lost its terminal, and no other can take its place.
                self._engine.handle(CancelRequested(self.job.id))

    async def _join(self, master: Any, outputs: AsyncIterator[SessionOutput]) -> None:
        self._joined.set_result((master, outputs))
        await self._over.wait()

    async def _to_client(self, outputs: AsyncIterator[SessionOutput], client: Any) -> None:
        with contextlib.suppress(*BROKEN):
            await client.send_initial_metadata(())
            async for output in outputs:
                if output.HasField("refusal"):
                    self._has_result = True
                    refusal = _NO_TUNNELS if self._request.port else output.refusal
                    raise YarnGpuError(refusal, reason="SESSION_REFUSED")
                if output.taken:
                    self._window.release()
                    continue
                if output.ByteSize() > 2 * PIECE_BYTES:
                    break
                await client.write(output.response)
                if output.response.HasField("exit_code"):
                    self._has_result = True
                    return
        raise self._lost("has gone")

    async def _to_worker(
        self, first: AttachSessionRequest, requests: AsyncIterator[Any], master: Any
    ) -> None:
        is_tunnel = bool(self._request.port)
        keeps_alive = is_tunnel or self._request.session.HasField("terminal")
        client = "client" if is_tunnel else "terminal"
        request: AttachSessionRequest | None = first
        with contextlib.suppress(*BROKEN):
            # The worker waits for this before it runs anything.
            await master.write(AttachSessionRequest())
            while request is not None:
                if request.ByteSize() > PIECE_BYTES + 1024:
                    raise BadInputError("Send at most 64KiB of input in one message.")
                # A tunnel has flow control of its own, so its worker can always keep reading.
                if not is_tunnel:
                    await self._window.acquire()
                await master.write(request)
                try:
                    async with asyncio.timeout(SILENCE_S if keeps_alive else None):
                        request = await anext(requests, None)
                except TimeoutError:
                    message = f"The {client} was silent for {SILENCE_S:g} s, so its session ended."
                    raise YarnGpuError(message, reason="SESSION_LOST") from None
            if keeps_alive:
                raise YarnGpuError(f"The {client} hung up.", reason="SESSION_LOST")
            await master.write(AttachSessionRequest(end_of_input=True))
        # `_to_client` decides how the session ends.
        await self._over.wait()

    async def _watch_attempt(self) -> None:
        changed = asyncio.Event()
        with self._engine.watching(self.job.id, changed.set):
            while (attempt := self.job.attempt) and attempt.number == self._request.attempt:
                await changed.wait()
                changed.clear()
        await asyncio.sleep(_LINGER_S)
        raise self._lost("has ended its attempt")

    def _lost(self, what: str) -> YarnGpuError:
        return YarnGpuError(
            f"Worker {self._request.session.worker} of job {self.job.id} {what}, so the session is "
            f"over. See `yarn-gpu status {self.job.id}`.",
            reason="SESSION_LOST",
        )
