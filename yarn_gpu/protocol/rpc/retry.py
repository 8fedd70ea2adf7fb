"""Single calls between a scheduler, a master and a worker, all of which are safe to repeat."""

import asyncio
from typing import Any

import grpc

from yarn_gpu.protocol.rpc.endpoint import Endpoint

_AGAIN_S = 0.2


async def call_with_retry(
    method: Any, request: Any, server: Endpoint, timeout_s: float | None = None
) -> Any:
    """Make a call, and repeat it while the server is unavailable.

    gRPC's `wait_for_ready` covers a server that is not up yet, but not one that goes during the
    call.
    """
    now_s = asyncio.get_running_loop().time
    start_s = now_s()
    while True:
        left_s = None if timeout_s is None else max(0, start_s + timeout_s - now_s())
        try:
            return await method(
                request, metadata=server.metadata, wait_for_ready=True, timeout=left_s
            )
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
        await asyncio.sleep(_AGAIN_S)
