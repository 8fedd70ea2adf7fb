"""The asyncio client, which runs each of the blocking client's methods in a thread."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from yarn_gpu.base.threads import in_thread
from yarn_gpu.client.client import PAGE_SIZE, Client
from yarn_gpu.client.scopes import Scope
from yarn_gpu.client.transport import RECONNECT_S
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.v1.api_pb2 import LogLine
from yarn_gpu.v1.job_pb2 import Job

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


async def _run(call: Callable[[], Result]) -> Result:
    scope = Scope()

    def scoped() -> Result:
        with scope.entered():
            return call()

    try:
        # Each call has its own thread, because a few long waits would fill the loop's pool. The
        # copied context carries the caller's deadline.
        return await in_thread(contextvars.copy_context().run, scoped)
    except asyncio.CancelledError:
        scope.end("The task was cancelled.")
        raise


def _awaitable(
    method: Callable[Concatenate[Client, Arguments], Result],
) -> "Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]]":
    @functools.wraps(method)
    async def call(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return await _run(lambda: method(self._client, *args, **kwargs))

    return call


def _streamed(
    method: Callable[Concatenate[Client, Arguments], Iterator[Result]], batch_size: int = 1
) -> "Callable[Concatenate[AsyncClient, Arguments], AsyncGenerator[Result, None]]":
    @functools.wraps(method)
    async def stream(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> AsyncGenerator[Result, None]:
        items = method(self._client, *args, **kwargs)
        while some := await _run(lambda: list(itertools.islice(items, batch_size))):
            for item in some:
                yield item

    return stream


class AsyncClient:
    """`Client` for asyncio, with the same methods. Cancelling a task ends its call, not its job."""

    def __init__(
        self,
        endpoint: Endpoint | None = None,
        *,
        local: bool = False,
        reconnect_s: float = RECONNECT_S,
    ) -> None:
        self._client = Client(endpoint, local=local, reconnect_s=reconnect_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    close = _awaitable(Client.close)
    submit = _awaitable(Client.submit)
    get_job = _awaitable(Client.get_job)
    list_jobs = _streamed(Client.list_jobs, PAGE_SIZE)
    list_nodes = _streamed(Client.list_nodes, PAGE_SIZE)
    explain = _awaitable(Client.explain)
    watch = _streamed(Client.watch)
    wait = _awaitable(Client.wait)
    logs = _streamed(Client.logs)
    cancel = _awaitable(Client.cancel)
    suspend = _awaitable(Client.suspend)
    resume = _awaitable(Client.resume)
    update = _awaitable(Client.update)
    delete = _awaitable(Client.delete)
    list_checkpoints = _awaitable(Client.list_checkpoints)
    save_checkpoint = _awaitable(Client.save_checkpoint)
    fetch_checkpoint = _awaitable(Client.fetch_checkpoint)
    get_metrics = _awaitable(Client.get_metrics)
    list_outputs = _awaitable(Client.list_outputs)
    fetch_outputs = _awaitable(Client.fetch_outputs)
    get_sweep = _awaitable(Client.get_sweep)
    wait_for_sweep = _awaitable(Client.wait_for_sweep)
    cancel_sweep = _awaitable(Client.cancel_sweep)

    async def lines(
        self,
        job_id: str | Job,
        *,
        follow: bool = False,
        rank: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        role: str = "",
        worker: int | None = None,
    ) -> AsyncGenerator[LogLine, None]:
        """Yield the job's output, or its last `tail` lines; with `follow`, until it has ended."""
        # This reads batches, because starting a thread for each line would be slow.
        batches = self.logs(
            job_id, follow=follow, rank=rank, attempt=attempt, tail=tail, role=role, worker=worker
        )
        async with contextlib.aclosing(batches):
            async for batch in batches:
                for line in batch:
                    yield line
