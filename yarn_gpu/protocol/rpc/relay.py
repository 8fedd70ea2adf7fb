"""Connects a call that this process serves to a call that it makes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

# What reading or writing raises once the other side has gone.
BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


async def relay(context: Any, requests: AsyncIterator[Any], call: Any) -> None:
    """Copy messages both ways until either side ends. A slow reader slows the writer down."""

    async def pump(messages: Any, stream: Any) -> None:
        with contextlib.suppress(*BROKEN):
            async for message in messages:
                await stream.write(message)

    pumps = [asyncio.create_task(pump(*ends)) for ends in ((requests, call), (call, context))]
    try:
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
    finally:
        call.cancel()
        for task in pumps:
            task.cancel()
