"""A worker's end of a session: a user's command, rank 0 on their terminal, or a tunnel."""

import asyncio
import contextlib
from typing import Any

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.calls import BROKEN
from yarn_gpu.spec.session_terms import PTY_VARIABLE
from yarn_gpu.training._worker_link import SOCKET_VARIABLE
from yarn_gpu.v1.debug_pb2 import AttachSessionRequest, AttachSessionResponse
from yarn_gpu.v1.gang_pb2 import Errand, SessionOutput
from yarn_gpu.worker.debug.ports import serve_tunnel
from yarn_gpu.worker.generation import Generation
from yarn_gpu.worker.processes.console import Console
from yarn_gpu.worker.processes.shims import Program

_START_WAIT_S = 20.0
_POLL_S = 0.02


async def serve_session(call: Any, request: Errand, current: Generation) -> None:
    """Run a session's process. It lives no longer than `call`, which the scheduler ends."""
    try:
        with contextlib.suppress(*BROKEN):
            await call.write(SessionOutput(errand_id=request.id))
            # The scheduler answers only while the client still waits. A late request runs nothing.
            if await anext(messages := aiter(call), None) is None:
                return
            if request.port:
                await serve_tunnel(call, messages, request.port)
                return
            try:
                console = await _start(request, current)
            except (YarnGpuError, OSError) as error:
                await call.write(SessionOutput(refusal=f"The worker cannot start it: {error}"))
                async for _ in messages:
                    pass
            else:
                await _relay_console(call, messages, console)
    finally:
        call.cancel()


async def _start(request: Errand, current: Generation) -> Console:
    shims, asked = current.shims, request.session
    # The scheduler calls a job running a moment before its workers hear of that.
    for _ in range(round(_START_WAIT_S / _POLL_S)):
        if shims.ranks or shims.stopping:
            break
        await asyncio.sleep(_POLL_S)
    if shims.stopping or not (current.attempt and current.attempt.number == request.attempt):
        raise YarnGpuError(f"attempt {request.attempt} is ending.")
    if not shims.ranks:
        raise YarnGpuError("its ranks have not started. Try again.")
    first = shims.ranks[min(shims.ranks)]
    if not asked.argv and (shims.terminal.done() or not first.env.get(PTY_VARIABLE)):
        raise YarnGpuError("rank 0 is not waiting for a terminal. Give a command.")
    console = Console(asked.terminal if asked.HasField("terminal") else None)
    if not asked.argv:
        shims.terminal.set_result(console)
        return console
    # With the socket, a script that uses the training library would pass for a rank.
    env = {**first.env, SOCKET_VARIABLE: None, PTY_VARIABLE: None}
    try:
        shims.run(request.id, Program(asked.argv, env, first.cwd, console, lambda _code: None))
    except OSError:
        console.close(may_start=False)
        raise
    return console


async def _relay_console(call: Any, messages: Any, console: Console) -> None:
    # gRPC takes one write at a time.
    turn = asyncio.Lock()

    requests: asyncio.Queue[AttachSessionRequest] = asyncio.Queue()

    async def say(output: SessionOutput) -> None:
        async with turn:
            await call.write(output)

    async def send(**event: Any) -> None:
        await say(SessionOutput(response=AttachSessionResponse(**event)))

    async def copy(stream: str) -> None:
        while data := await console.read(stream):
            await send(**{stream: data})

    async def finish() -> None:
        await asyncio.gather(*copies)
        await send(exit_code=await asyncio.shield(console.exit_code))

    async def feed() -> None:
        while True:
            message = await requests.get()
            if message.HasField("resize"):
                console.resize(message.resize)
            await console.write(message.stdin)
            if message.end_of_input:
                tasks.append(asyncio.create_task(console.end_input()))
                break
            await say(SessionOutput(taken=True))
        while True:
            await say(SessionOutput(taken=True))
            await requests.get()

    copies = [asyncio.create_task(copy(stream)) for stream in console.outputs]
    tasks = [asyncio.create_task(feed()), asyncio.create_task(finish()), *copies]
    try:
        async for message in messages:
            requests.put_nowait(message)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        console.close(may_start=True)
