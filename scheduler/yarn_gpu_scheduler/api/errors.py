"""Expected failures, as gRPC statuses."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.status import abort


@contextlib.asynccontextmanager
async def refusals(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    try:
        yield
    except YarnGpuError as error:
        await abort(context, error)
    except OSError as error:
        await abort(
            context, YarnGpuError(f"The scheduler's storage failed: {error}", reason="STORAGE")
        )
